"""The text files of an export: the header, the examples and the CMake project."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template

from tilewright.export.interface import STATUSES
from tilewright.files import seals
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program

_TEMPLATES = ("header.h", "example.c", "example.cpp", "CMakeLists.txt")
# In a template, the lines for a model of some kind, and those for any other.
_CHOICE = re.compile(r"^//if (\w+)\n(.*?)(?:^//else\n(.*?))?^//end\n", re.MULTILINE | re.DOTALL)


def source_files(
    name: str, variants: Sequence[Program], binaries: Mapping[str, Sequence[bytes | memoryview]]
) -> dict[str, bytes]:
    first = variants[0]
    inputs, outputs, (own, others) = first.callers_inputs, first.callers_outputs, first.split_dimensions()
    summary = [f"{'GPU' if first.device == 'cuda' else 'CPU'}: {_quoted(program.machine.name)}" for program in variants]
    for kind, ports in (("Input", inputs), ("Output", outputs), ("State", first.inputs[len(inputs) :])):
        summary += [f"{kind} {number}: {_described(port)}" for number, port in enumerate(ports)]
    summary += [
        f"Known after a run: the shape of output {n}" for n in sorted(first.decided_outputs) if n < len(outputs)
    ]
    for number, each in enumerate(own + others):
        kind = f"Dimension {number}" if each in own else "Read as it runs"
        summary.append(f"{kind}: {_quoted(each.name)}, from {each.least} to {each.most}")
    fields = {
        "MARK": seals.NOTICE,
        "CHECKSUMS": "\n".join(f" * {line}" for line in seals.listing(binaries)),
        "LIBRARIES": "-lm -lpthread" + " -ldl" * (first.device == "cuda"),
        "NAME": name,
        "MACRO": name.upper() if name.islower() else name,  # Names that differ only in case must stay apart.
        "SUMMARY": "\n".join(f" * {line}" for line in summary),
        "STATUSES": "\n".join(f"    {key} = {n}, /* {text} */" for n, (key, text) in enumerate(STATUSES.items())),
        "INPUTS": len(inputs),
        "OUTPUTS": len(outputs),
        "DIMENSIONS": len(own),
    }
    kinds = {"sized": first.sizing is not None, "simulated": first.is_simulated, "npu": first.device == "npu"}
    texts = {file: seals.seal(_template(file, kinds).substitute(fields)) for file in _TEMPLATES}
    return {f"{name}.h": texts.pop("header.h"), **texts}


def _template(file: str, kinds: Mapping[str, bool]) -> Template:
    text = (files(__package__) / "templates" / file).read_text(encoding="utf-8")
    return Template(_CHOICE.sub(lambda found: found[2] if kinds[found[1]] else found[3] or "", text))


def _described(port: Port) -> str:
    shape = (str(dim) if isinstance(dim, int) else _quoted(dim) for dim in port.shape or ())
    return f"{_quoted(port.name)}, {port.dtype}[{', '.join(shape)}]"


def _quoted(text: str) -> str:
    """As a C string in which nothing can end a comment, start one, or make a trigraph."""
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\*?' else f"\\{b:03o}" for b in text.encode(errors="replace"))
    return f'"{"".join(plain)}"'
