"""The text files of an export: the header, the examples and the CMake project."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from string import Template

from tilewright.driver.export.interface import STATUSES
from tilewright.runtime.program import Program

MARK = "Written by `tilewright export`, which overwrites it. Remove this line from a file that you edit."
_TEMPLATES = ("header.h", "example.c", "example.cpp", "CMakeLists.txt")


def source_files(name: str, variants: Sequence[Program]) -> dict[str, str]:
    first = variants[0]
    summary = [f"CPU: {_quoted(program.machine.name)}" for program in variants]
    for kind, ports in (("Input", first.inputs), ("Output", first.outputs)):
        for number, port in enumerate(ports):
            summary.append(f"{kind} {number}: {_quoted(port.name)}, {port.dtype}{list(port.shape or ())}")
    fields = {
        "MARK": MARK,
        "NAME": name,
        "MACRO": name.upper() if name.islower() else name,  # Names that differ only in case must stay apart.
        "SUMMARY": "\n".join(f" * {line}" for line in summary),
        "STATUSES": "\n".join(f"    {key} = {n}, /* {text} */" for n, (key, text) in enumerate(STATUSES.items())),
        "INPUTS": len(first.inputs),
        "OUTPUTS": len(first.outputs),
    }
    folder = files(__package__) / "templates"
    texts = {file: Template((folder / file).read_text(encoding="utf-8")).substitute(fields) for file in _TEMPLATES}
    return {f"{name}.h": texts.pop("header.h"), **texts}


def _quoted(text: str) -> str:
    """As a C string in which nothing can end a comment, start one, or make a trigraph."""
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\*?' else f"\\{b:03o}" for b in text.encode(errors="replace"))
    return f'"{"".join(plain)}"'
