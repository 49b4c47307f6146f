"""Results go to stdout and all else to stderr, as plain text."""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from rich.cells import cell_len

from tilewright.reports.units import milliseconds
from tilewright.runtime.ports import Port
from tilewright.tuning_logs.readable import printable

LISTED_NAMES = 3
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, end: str = "\n") -> None:
    print(_printable(text), end=end, flush=True)


def show_json(result: Any) -> None:
    """`result` is a mapping or a dataclass."""
    print(json.dumps(_plain(result), indent=2, allow_nan=False), flush=True)


def show_result(message: str, as_json: bool, **fields: object) -> None:
    if as_json:
        show_json(fields)
    else:
        show(message)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become strings."""
    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case os.PathLike():
            return os.fspath(value)
        case Port():
            described = {"name": value.name, "shape": value.shape, "dtype": value.dtype}
            return _plain(described | ({"labels": value.labels.names} if value.labels else {}))
        case Mapping():
            return {key: _plain(each) for key, each in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
    return _plain(vars(value)) if is_dataclass(value) else value


def tell(text: str) -> None:
    print(_printable(text), file=sys.stderr, flush=True)


def warn(message: Warning | str, *where: Any, **more: Any) -> None:
    """It also takes the place of `warnings.showwarning`, whose source lines mean nothing to the user of a command."""
    tell(f"warning: {message}")


def warn_of_no_effect(flags: Sequence[str], reason: str) -> None:
    if flags:
        warn(f"{reason}, so {', '.join(flags)} {'have' if len(flags) > 1 else 'has'} no effect")


def spelled_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:LISTED_NAMES]) + f" and {len(names) - LISTED_NAMES} more" * (len(names) > LISTED_NAMES)


def latency_change(before: float | None, after: float | None) -> str:
    if not before or not after:
        return "latency: the whole model could not be timed"
    return f"latency: {milliseconds(before)} before tuning, {milliseconds(after)} after ({before / after:.2f}x)"


def by_reason(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """From pairs of a name and a reason."""
    groups: dict[str, list[str]] = {}
    for name, reason in dict.fromkeys(pairs):
        groups.setdefault(reason, []).append(name)
    return groups


def show_reasons(what: str, pairs: Iterable[tuple[str, str]]) -> None:
    for reason, names in by_reason(pairs).items():
        show(f"  {what}, because {reason}:\n    {first_few(names)}")


def show_on_cpu(pairs: Sequence[tuple[str, str]]) -> None:
    """From pairs of a node and why an accelerator did not take it."""
    if pairs:
        show(f"nodes that stay on the CPU: {len({node for node, _ in pairs})}")
        show_reasons("on the CPU", pairs)


def table(rows: Iterable[Sequence[str]], numbers: Sequence[int] = ()) -> list[str]:
    """Lines of aligned plain text, never wrapped or cut, so that they suit a pipe. `numbers` align to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return space + cell if column in numbers else cell + space

    return ["  ".join(padded(column, cell) for column, cell in enumerate(row)).rstrip() for row in cells]


def _printable(text: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
