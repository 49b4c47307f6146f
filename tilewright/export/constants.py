"""Constants for a module of LLVM IR. A user's text goes in byte by byte, and so can never be taken for code."""

from __future__ import annotations

from collections.abc import Iterable


class Constants:
    """Each method returns the name of a constant. Those that are given none share it with their equals."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}

    def value(self, typed: str, name: str = "") -> str:
        if not name and typed in self._names:
            return self._names[typed]
        self._names[typed] = name = name or f"@table{len(self.lines)}"
        self.lines.append(f"{name} = private constant {typed}")
        return name

    def array(self, element: str, values: Iterable[object], name: str = "") -> str:
        items = [f"{element} {value}" for value in values]
        return self.value(f"[{len(items)} x {element}] [{', '.join(items)}]", name)

    def string(self, text: str, name: str = "") -> str:
        return self.data(text.encode(errors="replace") + b"\0", name)

    def data(self, data: bytes, name: str = "") -> str:
        return self.value(f"[{len(data)} x i8] c{_quoted(data)}", name)

    def function(self, symbol: str) -> str:
        name = "@" + _quoted(symbol.encode(errors="replace"))
        self.lines.append(f"declare hidden void {name}()")
        return name


def record(*fields: str | int) -> str:
    """A number is an `i64`, and a string the name of a constant."""
    typed = (f"{'ptr' if isinstance(field, str) else 'i64'} {field}" for field in fields)
    return f"{{ {', '.join(typed)} }}"


def _quoted(data: bytes) -> str:
    return '"' + "\\" + data.hex("\\") + '"'
