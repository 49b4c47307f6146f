"""The flags for compiling, which reach a command as one `CompileOptions`."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from tilewright.cli import options
from tilewright.driver.compile_options import CompileOptions
from tilewright.errors import OptionError
from tilewright.files import default_log, note_input

Command = Callable[..., None]
_NUMBER = "[0-9]{1,18}"


def _parse(
    target: options.Target = "cpu",
    shape: options.Shapes = None,
    dim: options.Dims = None,
    state: options.States = None,
    random_seed: options.RandomSeed = None,
    weights: options.Weights = None,
    precision: options.Precision = None,
    error_budget: options.ErrorBudget = None,
    signature: options.Signature = None,
    entry: options.Entry = None,
    threads: options.Threads = None,
    opt_level: options.OptLevel = None,
    log: options.Log = None,
    no_log: options.NoLog = False,
    require_tuned: options.RequireTuned = False,
    dump_ir: options.DumpIr = None,
    schedules: options.Schedules = None,
    plugin: options.Plugins = None,
) -> CompileOptions:
    """Its parameters are the flags."""
    if no_log and log is not None:
        raise OptionError("--log and --no-log contradict each other; give one of them")
    return CompileOptions(
        target=target,
        shapes=_by_name("--shape", map(_shape, shape or ())),
        dims=_by_name("--dim", map(_range, dim or ())),
        state=_by_name("--state", map(_pair, state or ())),
        random_seed=random_seed,
        weights=weights,
        precision=CompileOptions.precision if precision is None else precision,
        error_budget=error_budget,
        signature=signature,
        entry=entry,
        threads=threads,
        opt_level=CompileOptions.opt_level if opt_level is None else opt_level,
        log=False if no_log else log,
        require_tuned=require_tuned,
        dump_ir=dump_ir,
        schedules=schedules or None,
        plugins=plugin or None,
    )


FLAGS = inspect.signature(_parse).parameters


def compile_flags(*, only: Iterable[str] = FLAGS, without: Iterable[str] = ()) -> Callable[[Command], Command]:
    """Puts the flags in the place of a command's keyword parameter `flags`, which then receives their values."""
    chosen = [FLAGS[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in only if name not in without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            flags = _parse(**{each.name: values.pop(each.name) for each in chosen})
            note_input(flags.log or default_log(), "the tuning log")
            command(**values, flags=flags)

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [new for each in own for new in (chosen if each.name == "flags" else [each])]
        # Typer reads both of these.
        vars(with_flags)["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def given_flags(flags: CompileOptions) -> list[str]:
    """Those that differ from their defaults, as the user wrote them."""
    irregular = {"shapes": "shape", "dims": "dim", "plugins": "plugin", "log": "log" if flags.log else "no-log"}
    return [f"--{irregular.get(name, name.replace('_', '-'))}" for name in flags.keywords]


def _by_name(flag: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any] | None:
    found = {}
    for name, value in pairs:
        if name in found:
            raise OptionError(f"{flag} is given twice for {name!r}")
        found[name] = value
    return found or None


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    """A name may hold `=`, so the last one ends it. A scalar's shape is empty."""
    name, equals, dims = text.rpartition("=")
    if not equals or not re.fullmatch(f"({_NUMBER}([x,]{_NUMBER})*)?", dims):
        raise OptionError(f"--shape takes a name and whole numbers, such as x=1x3x224x224, not {text!r}")
    return name, tuple(map(int, re.findall(_NUMBER, dims)))


def _range(text: str) -> tuple[str, tuple[int, int]]:
    if not (found := re.fullmatch(f"(.+)=({_NUMBER})(?::({_NUMBER}))?", text, re.DOTALL)):
        raise OptionError(f"--dim takes a name and a range or a size, such as length=1:512 or batch=8, not {text!r}")
    return found[1], (int(found[2]), int(found[3] or found[2]))


def _pair(text: str) -> tuple[str, str]:
    r"""Both sides are names, so neither end shows where to cut: an `=` in a name is written `\=`."""
    names = re.split(r"(?<!\\)=", text)
    if len(names) != 2 or not all(names):
        raise OptionError(
            f"--state takes an input and an output, such as 'past.*=present.*', not {text!r}; "
            r"write an = inside a name as \="
        )
    taken, given = (name.replace(r"\=", "=") for name in names)
    return taken, given
