"""Turns what a log holds into text for people. A log may come from anyone, so none of its text is trusted."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ReadableTrace:
    decisions: dict[str, Any]  # what the sampling primitives chose, by name
    steps: list[str]  # the other primitives, as calls; or the text itself, if it has no known shape


def read_trace(text: str) -> ReadableTrace:
    """Spell out a trace, which is any JSON. Stage 2 is `s2`, its axis 4 is `s2.a4`, and its result 0 is `s2.out0`."""
    match json.loads(text):
        case {"version": 1, "steps": list(steps)}:
            decisions, calls = {}, []
            for step in steps:
                match step:
                    case ["decided", None, [str(name), value], dict()]:
                        decisions[name] = value
                    case [str(name), int() | None as stage, list(args), dict(kwargs)]:
                        shown = [*map(_argument, args), *(f"{key}={_argument(x)}" for key, x in kwargs.items())]
                        calls.append(f"s{'' if stage is None else stage}.{name}({', '.join(shown)})")
                    case _:
                        return ReadableTrace({}, [text])
            return ReadableTrace(decisions, calls)
    return ReadableTrace({}, [text])


def _argument(value: Any) -> str:
    match value:
        case {"axis": [int(stage), int(axis)]}:
            return f"s{stage}.a{axis}"
        case {"tensor": [int(stage), int(position)]}:
            return f"s{stage}.out{position}"
        case {"stage": int(stage)}:
            return f"s{stage}"
        case {"intrinsic": str(name)}:
            return name
        case list():
            return f"[{', '.join(map(_argument, value))}]"
    return repr(value)


def printable(text: str, limit: int | None = None) -> str:
    """One line that shows control characters as escapes. Beyond `limit` characters, it loses its middle."""
    if limit is not None and len(text) > limit:
        text = f"{text[: limit // 2]} ... {text[-(limit // 2) :]}"
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def printable_lines(text: str) -> list[str]:
    return [printable(line) for line in text.split("\n")]
