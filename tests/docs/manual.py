"""The README and the manual, cut into fenced blocks.

A text block directly after another block is that one's output. A block that the page's test is not to run has one of
these on the line before it, which readers do not see:

    <!-- Not run: the reason. -->
    <!-- Checked by: tests/file.py::test_name -->
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PAGES = {
    path.relative_to(CHECKOUT).as_posix(): path
    for path in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]
}

_BLOCK = re.compile(
    r"^(?:<!-- (?:Not run: (?P<reason>.+)|Checked by: (?P<test>.+)) -->\n)?"
    r"```(?P<language>\w*)\n(?P<code>(?s:.*?))^```\n"
    r"(?:\n```text\n(?P<output>(?s:.*?))^```\n)?",
    re.M,
)


@dataclass(frozen=True)
class Block:
    line: int  # Of the first line of its code.
    language: str
    code: str
    output: str | None
    output_span: tuple[int, int]
    reason: str | None
    test: str | None

    @property
    def is_marked(self):
        return bool(self.reason or self.test)


def read(page):
    return PAGES[page].read_text(encoding="utf-8")


def check_current(page, text):
    """The page must be this text. `make docs` sets REFRESH_GOLDEN, which makes it so."""
    if os.environ.get("REFRESH_GOLDEN") and text != read(page):
        PAGES[page].write_text(text, encoding="utf-8")
    assert read(page) == text, f"{page} is out of date: run `make docs`, and review the diff"


def blocks(page):
    text = read(page)
    return [
        Block(line=text.count("\n", 0, found.start("code")) + 1, output_span=found.span("output"), **found.groupdict())
        for found in _BLOCK.finditer(text)
    ]


def prose(page):
    return _BLOCK.sub("", read(page))
