"""The words of the text form: how names and strings are spelled, and how a line is cut into tokens."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from tilewright.errors import ModelError

T = TypeVar("T")

MAX_NESTING = 32  # Of brackets in a line, and of fused nodes.
RESERVED = frozenset({"none", "true", "false", "inf", "nan", "min", "max"})

_STRING = r'"(?:[^"\\]|\\.)*+"'
_WORD = r"[^\W\d]\w*"
_BARE_VALUE = r"[^\W\d][\w./]*"
_COPY = r"(?:~[0-9]{1,9})?"
_TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<end>\#.*|$)
      | (?P<value>%(?:[0-9]{{1,9}}|(?:{_BARE_VALUE}|{_STRING}){_COPY}))
      | (?P<word>(?:{_WORD}|\${_STRING}){_COPY})
      | (?P<string>{_STRING})
      | (?P<hex>0x[0-9a-fA-F]+)
      | (?P<float>(?:[0-9]++\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]++[eE][-+]?[0-9]+)
      | (?P<integer>[0-9]+)
      | (?P<mark>//|[<>]=|[-+*%=,:(){{}}\[\]])
      | (?P<stray>.)
    )""",
    re.VERBOSE,
)
# A line of a graph starts with a value or a keyword, and has values elsewhere only after these marks.
_BEFORE_VALUE = frozenset({"(", ",", "="})
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_UNESCAPES = {escape: character for character, escape in _ESCAPES.items()}


def quote(text: str) -> str:
    return '"' + "".join(_ESCAPES.get(c) or (c if c.isprintable() else f"\\u{{{ord(c):x}}}") for c in text) + '"'


def unquote(quoted: str) -> str:
    def unescape(match: re.Match[str]) -> str:
        if match[0] in _UNESCAPES:
            return _UNESCAPES[match[0]]
        if match[1] and int(match[1], 16) <= sys.maxunicode:
            return chr(int(match[1], 16))
        raise ModelError(f"{match[0]} is not an escape; there are {', '.join(_UNESCAPES)} and \\u{{hex}}")

    return re.sub(r"\\(?:u\{([0-9a-fA-F]{1,6})\}|.)", unescape, quoted[1:-1])


class Label(NamedTuple):
    """How the text refers to a value or symbolic integer. `copy` tells apart those of one name, and those of none."""

    name: str | None
    copy: int = 0

    @staticmethod
    def read(spelling: str) -> Label:
        body = spelling.lstrip("%$")
        if body.isascii() and body.isdigit():
            return Label(None, int(body))
        name, copy = body.rsplit("~", 1) if "~" in body and not body.endswith('"') else (body, "0")
        return Label(unquote(name) if name.startswith('"') else name, int(copy))

    def as_value(self) -> str:
        if self.name is None:
            return f"%{self.copy}"
        return "%" + self._numbered(self.name if _is_bare(self.name, _BARE_VALUE) else quote(self.name))

    def as_size(self) -> str:
        name = self.name or ""
        return self._numbered(name if _is_bare(name, _WORD) and name not in RESERVED else "$" + quote(name))

    def _numbered(self, name: str) -> str:
        return f"{name}~{self.copy}" if self.copy else name


def _is_bare(name: str, pattern: str) -> bool:
    # Which other characters count as letters changes with the version of Unicode, and a file must not depend on it.
    return name.isascii() and re.fullmatch(pattern, name) is not None


class Token(NamedTuple):
    kind: str  # A group of `_TOKEN`.
    text: str


class Line:
    """The tokens of one line, taken from left to right. They are cut on demand, so a bad line fails at once."""

    def __init__(self, text: str) -> None:
        self._text, self._position, self._depth = text, 0, 0
        self.next = Token("start", "")
        self.advance()

    def advance(self) -> str:
        """Move on, and return the text of the token that was next."""
        passed, match = self.next, _TOKEN.match(self._text, self._position)
        assert match and match.lastgroup, "every character is a token, if only a stray one"
        self.next, self._position = Token(match.lastgroup, match[match.lastgroup]), match.end()
        if self.next.kind == "value" and self._depth and passed.text not in _BEFORE_VALUE:
            # In `n%2` the sign is a remainder.
            self.next, self._position = Token("mark", "%"), match.start("value") + 1
        return passed.text

    def accept(self, text: str) -> bool:
        """Take the next token if it is this mark or word."""
        if self.next.text != text:
            return False
        self.advance()
        return True

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(f"`{text}`")

    def take(self, kind: str, what: str) -> str:
        if self.next.kind != kind:
            raise self.unexpected(what)
        return self.advance()

    def integer(self, what: str) -> int:
        digits = self.take("integer", what)
        if len(digits) > 20:
            raise ModelError(f"{digits[:20]}... has more digits than any 64-bit integer")
        return int(digits)

    def string(self, what: str) -> str:
        return unquote(self.take("string", f"{what} in double quotes"))

    def value(self) -> Label:
        return Label.read(self.take("value", "a value such as %x"))

    def separated(self, item: Callable[[], T]) -> list[T]:
        """One or more items with commas between them."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """Any number of items between two `brackets`."""
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ModelError(f"brackets nest deeper than {MAX_NESTING}")
        self.expect(brackets[0])
        items = []
        while self.next.text != brackets[1]:
            items.append(item())
            if self.next.text != brackets[1] and not self.accept(","):
                raise self.unexpected(f"`,` or `{brackets[1]}`")
        self._depth -= 1
        self.advance()
        return items

    def finish(self) -> None:
        if self.next.kind != "end":
            raise self.unexpected("the end of the line")

    def unexpected(self, wanted: str) -> ModelError:
        kind, text = self.next
        shown = f"`{text[:40]}`" if text.isprintable() else quote(text[:40])
        found = "the end of the line" if kind == "end" else "a string that is not closed" if text == '"' else shown
        return ModelError(f"expected {wanted}, found {found}")
