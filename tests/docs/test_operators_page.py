"""docs/operators.md is what the registries say. To rewrite it, run this test with REFRESH_GOLDEN=1."""

import os
import textwrap
from collections import defaultdict
from itertools import groupby
from pathlib import Path

import onnx
import pytest
from onnx import helper

from tilewright.errors import UnsupportedError
from tilewright.frontends import pytorch
from tilewright.frontends.onnx.bodies import has_body
from tilewright.frontends.onnx.reading import Reader
from tilewright.frontends.onnx.schemas import NEWEST_CHECKED_OPSET, OLDEST_OPSET
from tilewright.frontends.onnx.storage import ExternalData
from tilewright.frontends.onnx.table import find_converter
from tilewright.frontends.tflite import reading as tflite

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
OPSETS = range(OLDEST_OPSET, NEWEST_CHECKED_OPSET + 1)
TEMPLATE = """\
# Operators

This page is generated from the importers' registries, by `REFRESH_GOLDEN=1 pytest tests/test_operator_table.py`.
[Models](models.md#your-own-operators) says how to add an operator of your own.

## ONNX

These are the operators of the default domain, in opsets {first} to {last}. A *body* is the standard's own definition in
other operators, which is inlined. A converter may still refuse a mode, such as training, or an element type.

| Operator | Opsets | Imported by |
|---|---|---|
{rows}

{refused}

## PyTorch

An operator that is not listed imports if `torch.export` decomposes it into ones that are. Overloads are in brackets,
unless there is only the default.

{torch}

## TFLite

The second column compares results on int8 and uint8 with LiteRT's reference kernels. Where it is empty, quantised
tensors are refused. [TFLite](tflite.md#how-close-the-results-are) has the details.

| Operator | Quantised | Float with int8 weights |
|---|---|---|
{tflite}
"""


def body_imports(schema, opset):
    """Whether the body of a node with the fewest operands needs no operator that is missing."""
    samples = {"INT": 1, "FLOAT": 1.0, "INTS": [1], "STRING": ""}
    attributes = {name: samples[each.type.name] for name, each in schema.attributes.items() if each.required}
    inputs, outputs = [f"x{n}" for n in range(schema.min_input)], [f"y{n}" for n in range(schema.min_output)]
    ports = ([onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, outputs))
    reader = Reader({"": opset}, ExternalData(None))
    reader.read(helper.make_graph([helper.make_node(schema.name, inputs, outputs, **attributes)], "g", *ports))
    return not reader.refusals


def how(op, opset):
    if find_converter("", op, opset):
        return "converter"
    try:
        return "body" if has_body(op, opset) and body_imports(onnx.defs.get_schema(op, opset), opset) else None
    except UnsupportedError:
        return None


def paragraph(head, items):
    return textwrap.fill(f"{head} {', '.join(items)}.", 120, break_long_words=False, break_on_hyphens=False)


def onnx_sections():
    rows, refused = [], []
    for op in sorted({each.name for each in onnx.defs.get_all_schemas() if not each.domain}, key=str.lower):
        opsets = [opset for opset in OPSETS if onnx.defs.has(op, opset)]
        for way, group in groupby(opsets, lambda opset, op=op: how(op, opset)):
            run = list(group)
            span = f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0])
            if way:
                rows.append(f"| {op} | {span} | {way} |")
            else:
                refused.append(op if run == opsets else f"{op} ({span})")
    return {"rows": "\n".join(rows), "refused": paragraph("Refused:", refused)}


def torch_section():
    spaces = defaultdict(lambda: defaultdict(list))
    for name, converter in sorted(pytorch.CONVERTERS.items()):
        function = getattr(converter.function, "func", converter.function)
        if function.__module__.startswith("tilewright."):  # Other tests register their own.
            space, op, *overload = name.split(".")
            spaces[space][op] += overload

    def entry(op, overloads):
        return f"`{op}`" if overloads in ([], ["default"]) else f"`{op}` ({', '.join(overloads)})"

    return "\n\n".join(paragraph(f"**{space}:**", map(entry, ops, ops.values())) for space, ops in spaces.items())


def tflite_rows():
    def row(name):
        plain, special = tflite.CONVERTERS.get(name), tflite.QUANTIZED_CONVERTERS.get(name)
        found = special or plain
        takes_bytes = special or plain.quantized in ("stored", "real")
        closeness = ("exact" if found.exact else "within a step") if takes_bytes else ""
        weights = ("as LiteRT" if special else "dequantised") if found.quantized == "weights" else ""
        return f"| {name} | {closeness} | {weights} |"

    return "\n".join(map(row, sorted({*tflite.CONVERTERS, *tflite.QUANTIZED_CONVERTERS})))


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < NEWEST_CHECKED_OPSET, reason="this onnx lacks some operators")
def test_the_table_of_operators_is_current():
    page = TEMPLATE.format(
        first=OPSETS[0], last=OPSETS[-1], torch=torch_section(), tflite=tflite_rows(), **onnx_sections()
    )
    if os.environ.get("REFRESH_GOLDEN"):
        PAGE.write_text(page, encoding="utf-8")
    assert PAGE.read_text(encoding="utf-8") == page
