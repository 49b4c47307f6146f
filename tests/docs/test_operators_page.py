"""The page of operators is what the registries say. `make docs` rewrites it."""

import inspect
import textwrap
from collections import defaultdict
from itertools import groupby

import onnx
import pytest
from onnx import helper

from tests.docs.manual import check_current
from tilewright.errors import UnsupportedError
from tilewright.frontends import pytorch
from tilewright.frontends.onnx.bodies import has_body
from tilewright.frontends.onnx.reading import Reader
from tilewright.frontends.onnx.schemas import IMPLIED_OPSETS, NEWEST_CHECKED_OPSET, OLDEST_OPSET
from tilewright.frontends.onnx.storage import ExternalData
from tilewright.frontends.onnx.table import CONVERTERS as ONNX_CONVERTERS
from tilewright.frontends.onnx.table import find_converter
from tilewright.frontends.pytorch.table import COMPLEX_CONVERTERS, PART_BY_PART
from tilewright.frontends.tflite import reading as tflite
from tilewright.relay_like.registry import OPERATORS

OPSETS = range(OLDEST_OPSET, NEWEST_CHECKED_OPSET + 1)
TEMPLATE = """\
# Operators

`make docs` generates this page from the registries of the importers and of the graph IR.
[Models](models.md#your-own-operators) says how to add an operator of your own.

## ONNX

These are the operators of the default domain. Each imports in opsets {first} to {last}, or from the opset in brackets,
and most import in [older ones](models.md) too.
A converter may still refuse a mode, such as training, or an element type. A *body* is the standard's own definition in
other operators, which is inlined.

{converter}

{body}

{refused}

These go [beyond the standard](onnx-extensions.md):

{extensions}

## PyTorch

An operator that is not listed imports if `torch.export` decomposes it into ones that are. Overloads are in brackets,
unless there is only the default.

{torch}

## TFLite

The operators are grouped by how their results on int8 and uint8 compare with LiteRT's reference kernels.
[TFLite](tflite.md#how-close-the-results-are) has the details.

{tflite}

## Graph operators

Importers translate into these, which are the methods of the [graph builder](graph-ir.md#building-a-graph). Inputs come
before the `*`, and attributes after it. Each family is a file in `tilewright/relay_like/ops/`, which defines them.

{graph}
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
    ways = defaultdict(list)
    for op in sorted({each.name for each in onnx.defs.get_all_schemas() if not each.domain}, key=str.lower):
        opsets = [opset for opset in OPSETS if onnx.defs.has(op, opset)]
        for way, group in groupby(opsets, lambda opset, op=op: how(op, opset)):
            run = list(group)
            span = str(run[0]) if run[-1] == OPSETS[-1] else f"{run[0]} to {run[-1]}"
            ways[way or "refused"].append(op if run == (list(OPSETS) if way else opsets) else f"{op} ({span})")
    heads = {"converter": "**By a converter:**", "body": "**By its body:**", "refused": "**Refused:**"}
    domains = {name: sorted({op for domain, op, _ in ONNX_CONVERTERS if domain == name}) for name in IMPLIED_OPSETS}
    extensions = "\n\n".join(paragraph(f"**{name}:**", ops) for name, ops in domains.items())
    return {"extensions": extensions, **{way: paragraph(head, ways[way]) for way, head in heads.items()}}


def torch_section():
    spaces = defaultdict(lambda: defaultdict(list))
    for name, converter in sorted(pytorch.CONVERTERS.items()):
        function = getattr(converter.function, "func", converter.function)
        if function.__module__.startswith("tilewright."):  # Other tests register their own.
            space, op, *overload = name.split(".")
            spaces[space][op] += overload

    def entry(op, overloads):
        return f"`{op}`" if overloads in ([], ["default"]) else f"`{op}` ({', '.join(overloads)})"

    on_complex = sorted({f"`{name.split('.')[1]}`" for name in (*COMPLEX_CONVERTERS, *PART_BY_PART)})
    paragraphs = [paragraph(f"**{space}:**", map(entry, ops, ops.values())) for space, ops in spaces.items()]
    return "\n\n".join([*paragraphs, paragraph("**On complex tensors:**", on_complex)])


def tflite_section():
    groups = defaultdict(list)
    for name in sorted({*tflite.CONVERTERS, *tflite.QUANTIZED_CONVERTERS}):
        plain, special = tflite.CONVERTERS.get(name), tflite.QUANTIZED_CONVERTERS.get(name)
        found = special or plain
        if special or plain.quantized in ("stored", "real"):
            groups["Exact" if found.exact else "Within a step"].append(name)
        else:
            groups["Quantised tensors are refused"].append(name)
        if special and special.quantized == "weights":
            groups["Also floats with int8 weights, as in LiteRT"].append(name)
        elif plain and plain.quantized == "weights":
            groups["Also floats with int8 weights, dequantised"].append(name)
    heads = sorted(groups, key=lambda head: (head.startswith("Also"), "refused" in head, head))
    return "\n\n".join(paragraph(f"**{head}:**", groups[head]) for head in heads)


def graph_section():
    families = defaultdict(list)
    for name, op in sorted(OPERATORS.items()):
        package, _, family = op.define.__module__.rpartition(".")
        if package == "tilewright.relay_like.ops":  # Other tests register their own.
            parameters = [each.replace(annotation=each.empty) for each in op.signature.parameters.values()]
            families[family].append(f"`{name}{inspect.Signature(parameters)}`")
    return "\n".join(f"- **{family}:** {', '.join(calls)}" for family, calls in sorted(families.items()))


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < NEWEST_CHECKED_OPSET, reason="this onnx lacks some operators")
def test_the_table_of_operators_is_current():
    sections = {"torch": torch_section(), "tflite": tflite_section(), "graph": graph_section(), **onnx_sections()}
    check_current("docs/reference/operators.md", TEMPLATE.format(first=OPSETS[0], last=OPSETS[-1], **sections))
