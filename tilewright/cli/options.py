"""The arguments and flags that several commands share. Each is declared here, once."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_FRAMEWORKS = "an ONNX, TFLite, .pt2 or StableHLO file, or a SavedModel folder"


def _model(text: str) -> Any:
    return Argument(metavar="MODEL", help=text, readable=False)


def output(text: str, *aliases: str) -> Any:
    """`--output`, with the help of one command."""
    return Option("--output", "-o", *aliases, metavar="FILE", help=text, readable=False, show_default=False)


FrameworkFile = Annotated[Path, _model(f"The model: {_FRAMEWORKS}.")]
SourceFile = Annotated[Path, _model(f"The model: a .twir file, {_FRAMEWORKS}.")]
AnyModelFile = Annotated[Path, _model(f"The model: a .twm or .twir file, {_FRAMEWORKS}.")]

_TARGET = "What to compile for, such as cpu:x86-64-v4, cuda or npu:cores=4. By default, cpu."
Target = Annotated[str, Option("--target", metavar="TARGET", help=_TARGET, show_default=False)]
Targets = Annotated[
    list[str] | None, Option("--target", metavar="TARGET", help=f"{_TARGET} Repeat it for several CPUs.")
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=1x3x224x224", help="The shape of an input with dynamic dimensions. Repeatable."),
]
Dims = Annotated[
    list[str] | None,
    Option(
        "--dim", metavar="NAME=1:512", help="The range of a dynamic dimension, or one size as in NAME=8. Repeatable."
    ),
]
States = Annotated[
    list[str] | None,
    Option(
        "--state",
        metavar="INPUT=OUTPUT",
        help="An input that stays in the model, and takes an output's value. A * in both is the same text. Repeatable.",
    ),
]
RandomSeed = Annotated[
    int | None,
    Option(
        "--random-seed", metavar="N", help="Starts the generator of a model that draws random numbers. By default, 0."
    ),
]
Weights = Annotated[
    str | None,
    Option("--weights", metavar="KIND", help="Store float weights as int8, int4, or with a group size as in int4:64."),
]
ErrorBudget = Annotated[
    float | None,
    Option(
        "--error-budget",
        metavar="ERROR",
        help="Narrow the arithmetic only as far as the outputs' relative error stays within this, such as 0.02.",
    ),
]
Calibration = Annotated[
    Path | None,
    Option(metavar="FILE", help="An .npz or .npy file of inputs, stacked along the first axis.", readable=False),
]
Precision = Annotated[
    str | None,
    Option("--precision", metavar="DTYPE", help="Let float products use int16, bfloat16 or int8 where that is faster."),
]
Signature = Annotated[
    str | None, Option("--signature", metavar="NAME", help="Which signature of a TFLite file or a SavedModel folder.")
]
Entry = Annotated[str | None, Option("--entry", metavar="NAME", help="Which function of a StableHLO module.")]
Threads = Annotated[int | None, Option("--threads", help="Threads to run on. By default, one for each usable core.")]
OptLevel = Annotated[
    int | None, Option("--opt-level", "-O", help="0: a kernel per operator; 1: fusion; 2: layouts too. By default, 2.")
]
LOG_HELP = "The tuning log. By default, the user's own."
Log = Annotated[Path | None, Option("--log", metavar="FILE", help=LOG_HELP, readable=False)]
NoLog = Annotated[bool, Option("--no-log", help="Use no tuning records, not even those that ship with Tilewright.")]
RequireTuned = Annotated[bool, Option("--require-tuned", help="Fail if a kernel has no tuning record.")]
DumpIr = Annotated[
    Path | None, Option("--dump-ir", metavar="DIR", help="Write every pass's and kernel's IR here.", readable=False)
]
Schedules = Annotated[
    list[Path] | None,
    Option(
        "--schedules",
        metavar="FILE",
        help="A Python file of schedules, as kernel writes one. Repeatable.",
        readable=False,
    ),
]
Plugins = Annotated[
    list[Path] | None,
    Option(
        "--plugin",
        metavar="FILE",
        help="A Python file that registers converters, intrinsics or targets. Repeatable.",
        readable=False,
    ),
]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write a page, with plots.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="VALUE",
        help="NAME=@file.npy, file.npz or NAME=1x3x224x224xf32=0. Without NAME=, by position. Repeatable.",
    ),
]
Seed = Annotated[int, Option("--seed", help="Seeds whatever is drawn at random. By default, 0.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def seconds(text: str) -> Any:
    """`--seconds`, with the help of one command."""
    return Option("--seconds", help=text, show_default=False)


def file_or_stdout(path: Path | None) -> Path | None:
    """For a result that goes to stdout by default, where `-o -` says the same."""
    return None if path == Path("-") else path
