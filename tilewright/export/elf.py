"""Joining relocatable ELF objects into one, as `ld -r` does, so that an export needs no linker.

The objects are LLVM's, 64-bit and little-endian. Their sections are laid end to end by kind, and their symbols and
relocations move with them. No relocation is applied: that is left to the linker that makes the program.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")  # Offset, type, symbol and addend.

_PROGBITS, _SYMTAB, _STRTAB, _RELA, _NOBITS = 1, 2, 3, 4, 8
_WRITE, _ALLOC, _EXECUTE, _INFO_LINK = 1, 2, 4, 0x40
_GLOBAL, _SECTION_SYMBOL = 1 << 4, 3
_KINDS = {".text": _ALLOC | _EXECUTE, ".rodata": _ALLOC, ".data": _ALLOC | _WRITE}


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


@dataclass(eq=False)
class _Symbol:
    name: str
    type: int = 0
    section: int = 0  # 0 while it is undefined.
    value: int = 0
    size: int = 0


@dataclass
class _Part:
    """A section of the result."""

    data: bytearray = field(default_factory=bytearray)
    alignment: int = 1
    relocations: list[tuple[int, int, _Symbol, int]] = field(default_factory=list)

    def append(self, data: bytes, alignment: int) -> int:
        self.alignment = max(self.alignment, alignment)
        self.data += bytes(-len(self.data) % max(alignment, 1)) + data
        return len(self.data) - len(data)


def join(objects: Sequence[tuple[str, bytes]], exported: Collection[str]) -> bytes:
    """Each object comes with a prefix for the names that it defines. Only the `exported` names stay visible."""
    parts = [_Part() for _ in _KINDS]
    private: list[_Symbol] = []
    named: dict[str, _Symbol] = {}
    for prefix, code in objects:
        _add(code, prefix, parts, private, named)
    visible = [symbol for symbol in named.values() if not symbol.section or symbol.name in exported]
    private += [symbol for symbol in named.values() if symbol.section and symbol.name not in exported]
    return _write(objects[0][1], parts, private, visible)


def _add(code: bytes, prefix: str, parts: list[_Part], private: list[_Symbol], named: dict[str, _Symbol]) -> None:
    *_, table, _, _, _, _, _, count, names = _HEADER.unpack_from(code)
    sections = [_Section(*_SECTION.unpack_from(code, table + n * _SECTION.size)) for n in range(count)]

    def contents(section: _Section) -> bytes:
        return bytes(section.size) if section.type == _NOBITS else code[section.offset : section.offset + section.size]

    def text(strings: int, at: int) -> str:
        start = sections[strings].offset + at
        return code[start : code.index(0, start)].decode()

    places: dict[int, tuple[int, int]] = {}  # For each section that is kept: its part, and where it starts there.
    for number, section in enumerate(sections):
        # Kernels throw nothing, so they need no tables for unwinding.
        if section.flags & _ALLOC and text(names, section.name) != ".eh_frame":
            part = list(_KINDS.values()).index(section.flags & (_ALLOC | _WRITE | _EXECUTE))
            places[number] = part, parts[part].append(contents(section), section.alignment)

    symbols: list[_Symbol] = []
    [symbol_table] = (section for section in sections if section.type == _SYMTAB)
    for name, info, _, home, value, size in _SYMBOL.iter_unpack(contents(symbol_table)):
        name = text(symbol_table.link, name)
        if info >= _GLOBAL:
            name = prefix * (home in places) + name
            symbols.append(named.setdefault(name, _Symbol(name)))
        else:
            symbols.append(_Symbol(name))
            private += symbols[-1:] * (home in places)
        if home in places:
            # A section's own symbol becomes a label, since the section no longer starts there.
            symbol, (part, start) = symbols[-1], places[home]
            symbol.type = 0 if info & 15 == _SECTION_SYMBOL else info & 15
            symbol.section, symbol.value, symbol.size = part + 1, start + value, size

    for section in sections:
        if section.type == _RELA and section.info in places:
            part, start = places[section.info]
            for offset, kind, number, addend in _RELOCATION.iter_unpack(contents(section)):
                parts[part].relocations.append((start + offset, kind, symbols[number], addend))


def _write(like: bytes, parts: list[_Part], private: list[_Symbol], visible: list[_Symbol]) -> bytes:
    strings, file = _Part(bytearray(1)), _Part(bytearray(_HEADER.size))
    sections = [_Section(*[0] * 10)]

    def string(text: str) -> int:
        return strings.append(text.encode() + b"\0", 1)

    def add(name: int, kind: int, data: Iterable[bytes], alignment: int = 8, **fields: int) -> None:
        joined = b"".join(data)
        section = _Section(name, kind, 0, 0, file.append(joined, alignment), len(joined), 0, 0, alignment, 0)
        sections.append(section._replace(**fields))

    symbols = [_Symbol(""), *private, *visible]
    numbers, first_visible = {symbol: n for n, symbol in enumerate(symbols)}, 1 + len(private)
    for (name, flags), part in zip(_KINDS.items(), parts):
        add(string(name), _PROGBITS, [bytes(part.data)], part.alignment, flags=flags)
    symbol_table = 1 + 2 * len(parts)
    for number, (name, part) in enumerate(zip(_KINDS, parts), 1):
        entries = (_RELOCATION.pack(at, kind, numbers[to], addend) for at, kind, to, addend in part.relocations)
        fields = {"flags": _INFO_LINK, "link": symbol_table, "info": number, "entry_size": _RELOCATION.size}
        add(string(f".rela{name}"), _RELA, entries, **fields)
    entries = (
        _SYMBOL.pack(string(s.name) if n else 0, s.type | _GLOBAL * (n >= first_visible), 0, s.section, s.value, s.size)
        for n, s in enumerate(symbols)
    )
    add(string(".symtab"), _SYMTAB, entries, link=symbol_table + 2, info=first_visible, entry_size=_SYMBOL.size)
    add(string(".note.GNU-stack"), _PROGBITS, [], 1)  # Without it the program's stack would be executable.
    name_of_strings = string(".strtab")
    add(name_of_strings, _STRTAB, [bytes(strings.data)], 1)
    table = file.append(b"".join(_SECTION.pack(*section) for section in sections), 8)
    *start, _, flags, size, _, _, entry_size, _, _ = _HEADER.unpack_from(like)
    _HEADER.pack_into(file.data, 0, *start, table, flags, size, 0, 0, entry_size, len(sections), len(sections) - 1)
    return bytes(file.data)
