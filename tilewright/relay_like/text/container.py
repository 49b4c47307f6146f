"""What surrounds the graph in a text: the version line, the blocks of data, and the closing `end`."""

from __future__ import annotations

import binascii
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import FileError, ModelError, TilewrightError, UnsupportedError
from tilewright.relay_like.text.tokens import Line

MAGIC = "tilewright-graph"
VERSION = 2  # Version 1 has no ranges, guards or state, and is still written for a graph that needs none.
BYTES_PER_LINE = 768

_HEADER = re.compile(rf"{MAGIC}\s+([0-9]{{1,9}})\b\s*(.*)")
_DATA = re.compile(r"data\b")
_END = re.compile(r"end\s*(?:#.*)?")


def format_block(number: int, array: Array) -> str:
    """A block of data: the elements in row-major order, little-endian, in base64."""
    width = array.itemsize
    raw = array.ravel().view(f"u{width}").astype(f"<u{width}", copy=False).view(np.uint8).data
    lines = [binascii.b2a_base64(raw[at : at + BYTES_PER_LINE]) for at in range(0, len(raw), BYTES_PER_LINE)]
    return f"data {number} crc32 {zlib.crc32(raw):#010x} {{\n{b''.join(lines).decode('ascii')}}}"


def block_elements(raw: bytes, dtype: str) -> Array:
    width = dtypes.itemsize(dtype)
    if len(raw) % width:
        raise ModelError(f"its block of {len(raw)} bytes does not hold whole elements of {dtype}")
    bits = np.frombuffer(raw, f"<u{width}").astype(f"=u{width}", copy=False)
    return bits != 0 if dtype == "bool" else bits.view(dtypes.to_numpy(dtype))


@contextmanager
def located(origin: str, line_number: int) -> Iterator[None]:
    """Put the place in front of any error."""
    try:
        yield
    except TilewrightError as error:
        kind = type(error) if isinstance(error, FileError | UnsupportedError) else ModelError
        raise kind(f"{origin}:{line_number}: {error}") from None


def with_plain_newlines(text: str) -> str:
    text = text.removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


class LineReader:
    """Yields the lines that say something. It never splits the whole text, most of which may be data."""

    def __init__(self, text: str) -> None:
        self.text, self.position, self.number = with_plain_newlines(text), 0, 0

    def __iter__(self) -> Iterator[str]:
        while self.position < len(self.text):
            stop = self.text.find("\n", self.position) + 1 or len(self.text)
            line = self.text[self.position : stop].strip()
            self.position, self.number = stop, self.number + 1
            if line and not line.startswith("#"):
                yield line


@dataclass(frozen=True)
class Contents:
    version: int
    statements: list[tuple[int, str]]  # The lines of the graph, each with its number.
    blocks: dict[int, bytes]
    last_line: int


def unpack(text: str, origin: str) -> Contents:
    lines = LineReader(text)
    first = next(iter(lines), "")
    with located(origin, max(lines.number, 1)):
        version = _version(first)
    statements: list[tuple[int, str]] = []
    blocks: dict[int, bytes] = {}
    for line in lines:
        if _END.fullmatch(line):
            contents = Contents(version, statements, blocks, lines.number)
            if next(iter(lines), None):
                raise ModelError(f"{origin}:{lines.number}: only comments may follow `end`")
            return contents
        if _DATA.match(line):
            with located(origin, lines.number):
                _read_block(Line(line), lines, blocks)
        else:
            statements.append((lines.number, line))
    raise ModelError(f"{origin}:{lines.number}: the text is cut short: its last line is not `end`")


def _version(line: str) -> int:
    match = _HEADER.match(line)
    if match and int(match[1]) > VERSION:
        raise FileError(
            f"this graph is in version {match[1]} of the text form, from a newer release; "
            f"this one reads up to version {VERSION}. Upgrade Tilewright"
        )
    if not match or int(match[1]) < 1 or match[2][:1] not in ("", "#"):
        raise ModelError(f"this is not a graph in text form, which starts with `{MAGIC} 1`")
    return int(match[1])


def _read_block(head: Line, lines: LineReader, blocks: dict[int, bytes]) -> None:
    head.expect("data")
    number = head.integer("the number of the block")
    head.expect("crc32")
    checksum = int(head.take("hex", "a checksum such as 0x1a2b3c4d"), 16)
    head.expect("{")
    head.finish()
    if number in blocks:
        raise ModelError(f"there are two blocks called data {number}")
    parts = []
    for line in lines:
        if line.startswith("}"):
            Line(line[1:]).finish()
            break
        parts.append(line.partition("#")[0])
    else:
        raise ModelError(f"the text is cut short inside data {number}")
    try:
        blocks[number] = binascii.a2b_base64("".join(parts))
    except ValueError:
        raise ModelError(f"data {number} is damaged: it is not base64") from None
    if zlib.crc32(blocks[number]) != checksum:
        raise ModelError(f"data {number} is damaged: its checksum does not match")
