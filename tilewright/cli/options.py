"""The flags that several commands share, and their translation into Python options."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from tilewright.errors import OptionError

SourceFile = Annotated[
    Path,
    Argument(
        metavar="MODEL", help="An ONNX, TFLite, .pt2, StableHLO or .twir file, or a SavedModel folder.", readable=False
    ),
]
AnyModelFile = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        help="A .twm, ONNX, TFLite, .pt2, StableHLO or .twir file, or a SavedModel folder.",
        readable=False,
    ),
]
FrameworkFile = Annotated[
    Path,
    Argument(metavar="MODEL", help="An ONNX, TFLite, .pt2 or StableHLO file, or a SavedModel folder.", readable=False),
]
Target = Annotated[str, Option("--target", help="What to compile for, such as cpu, cpu:x86-64-v4 or npu:cores=4.")]
Targets = Annotated[
    list[str] | None,
    Option("--target", help="What to compile for, such as cpu, cuda or npu:cores=4. Repeat it for several CPUs."),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=1x3x224x224", help="The shape of an input with open dimensions. Repeatable."),
]
Signature = Annotated[
    str | None, Option("--signature", help="Which signature of a TFLite file or a SavedModel folder.")
]
Entry = Annotated[str | None, Option("--entry", help="Which function of a StableHLO module.")]
Threads = Annotated[int | None, Option("--threads", help="Threads to run on. By default, one for each usable core.")]
OptLevel = Annotated[int, Option("--opt-level", "-O", help="0: a kernel per operator; 1: fusion; 2: layouts too.")]
Log = Annotated[Path | None, Option("--log", help="The tuning log. By default, the user's own.")]
NoLog = Annotated[bool, Option("--no-log", help="Use no tuning records, not even those that ship with Tilewright.")]
RequireTuned = Annotated[bool, Option("--require-tuned", help="Fail if a kernel has no tuning record.")]
DumpIr = Annotated[Path | None, Option("--dump-ir", metavar="DIR", help="Write every pass's and kernel's IR here.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def parse_shapes(flags: list[str] | None) -> dict[str, tuple[int, ...]]:
    """From `--shape`. A name may hold `=`, so the last one ends it. A scalar's shape is empty."""
    shapes: dict[str, tuple[int, ...]] = {}
    for flag in flags or ():
        name, equals, dims = flag.rpartition("=")
        if not equals or not re.fullmatch(r"([0-9]{1,18}([x,][0-9]{1,18})*)?", dims):
            raise OptionError(f"--shape takes a name and whole numbers, such as x=1x3x224x224, not {flag!r}")
        if name in shapes:
            raise OptionError(f"--shape is given twice for {name!r}")
        shapes[name] = tuple(map(int, re.findall("[0-9]+", dims)))
    return shapes


def choose_log(log: Path | None, no_log: bool) -> Path | Literal[False] | None:
    if no_log and log is not None:
        raise OptionError("--log and --no-log contradict each other; give one of them")
    return False if no_log else log
