"""Cutting a group of layers into strips of lines. A strip goes through all the layers before the next starts.

Each strip computes the lines that its windows need, so neighbouring strips compute a few lines twice. A strip of an
image with its channels last is a run of bytes, so taking it from a tensor, or putting it into one, costs no copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.relay_like.graph import Node, Value
from tilewright.relay_like.passes.fuse_operators import as_one_node
from tilewright.relay_like.passes.rewrite import is_elementwise
from tilewright.relay_like.types import Blocked
from tilewright.te.index import as_index

_WINDOWS = ("byte_conv", "merged_byte_conv", "max_pool", "byte_sum_pool", "quantized_average_pool")


def height(value: Value) -> int:
    return as_index(value.shape[2]).const


def _is_image(value: Value) -> bool:
    return (
        value.type.rank == 4 and value.shape[0] == 1 and value.type.layout == Blocked(1, as_index(value.shape[1]).const)
    )


def _covered(window: Node, lines: range) -> range:
    """The lines of its input under these lines of a window's result. Those outside the image are padding."""
    attrs, taps = window.attrs, window.attrs["kernel"][0] if "kernel" in window.attrs else height(window.inputs[1])
    reach = (taps - 1) * (attrs.get("dilations") or (1,))[0] + 1
    stride, above = (attrs["strides"] or (1,))[0], (attrs["pads"] or ((0, 0),))[0][0]
    return range(lines.start * stride - above, (lines.stop - 1) * stride + reach - above)


def can_be_cut(node: Node) -> bool:
    """Whether it is at most one window on an image, and then elementwise work on images of the result's size."""
    if len(node.outputs) > 1 or not all(_is_image(x) for x in (*node.inputs, node.output) if x.data is None):
        return False
    for position, each in enumerate(node.members()):
        if position == 0 and each.op in _WINDOWS:
            margins = (each.attrs["pads"] or ((0, 0),))[0]
            fixed = all(x.data is not None for x in each.inputs[1:]) and each.inputs[0].data is None
            if each.attrs.get("ceil_mode") or max(margins) >= len(_covered(each, range(1))) or not fixed:
                return False
        elif (
            not is_elementwise(each)
            or each.output.shape != node.output.shape
            or any(
                x.shape != each.output.shape if x.data is None else x.shape[-2:-1] not in ((), (1,))
                for x in each.inputs
            )
        ):
            return False
    return True


def lines_read(node: Node, lines: range) -> list[tuple[Value, range]]:
    """The lines of each input that these lines of the result need. An input that is read in two ways comes twice."""
    found = []
    for each in node.members():
        if each.op in _WINDOWS:
            x, covered = each.inputs[0], _covered(each, lines)
            found.append((x, range(max(covered.start, 0), min(covered.stop, height(x)))))
        else:
            found += [(x, lines) for x in each.inputs if x in node.inputs and x.data is None]
    return found


def strips_of(value: Value, count: int) -> list[range]:
    size = -(-height(value) // count)
    return [range(start, min(start + size, height(value))) for start in range(0, height(value), size)]


def union(a: range | None, b: range) -> range:
    return b if a is None else range(min(a.start, b.start), max(a.stop, b.stop))


def cut_into_strips(group: Sequence[Node], count: int) -> list[tuple[Node, Node | None]]:
    """Nodes that compute the last layer's result, each with the layer that it is a strip of."""
    result, made = group[-1].output, {node.output for node in group}
    nodes: list[tuple[Node, Node | None]] = []
    ends = []
    for strip in strips_of(result, count):
        needed = {result: strip}
        for node in reversed(group):
            for x, lines in lines_read(node, needed[node.output]):
                needed[x] = union(needed.get(x), lines)
        held: dict[Value, Value] = {}

        def part(x: Value, lines: range, needed: dict[Value, range] = needed, held: dict[Value, Value] = held) -> Value:
            whole, first = (held[x], needed[x].start) if x in made else (x, 0)
            if len(lines) == height(whole):
                return whole
            window = _with_height(whole, len(lines))
            attrs = {"starts": (0, 0, lines.start - first, 0), "sizes": window.shape, "steps": None}
            nodes.append((Node("slice", (whole,), attrs, (window,)), None))
            return window

        for node in group:
            lines = needed[node.output]
            parts = [(x, part(x, read)) for x, read in lines_read(node, lines)]
            nodes.append((_strip(node, lines, parts), node))
            held[node.output] = nodes[-1][0].output
        ends.append(held[result])
    return [*nodes, (Node("concat", tuple(ends), {"axis": 2}, (result,)), None)]


def _with_height(value: Value, lines: int) -> Value:
    return Value(value.name, replace(value.type, shape=(*value.shape[:2], lines, value.shape[3])))


def _strip(node: Node, lines: range, parts: list[tuple[Value, Value]]) -> Node:
    """`parts` are what it reads, in the order of `lines_read`."""
    inner: dict[Value, Value] = {}
    members, waiting = [], iter(parts)
    for each in node.members():
        attrs = dict(each.attrs)
        if each.op in _WINDOWS:
            covered = _covered(each, lines)
            margins = max(-covered.start, 0), max(covered.stop - height(each.inputs[0]), 0)
            attrs["pads"] = margins, (attrs["pads"] or ((0, 0),) * 2)[1]
        inputs = [x if x.data is not None else inner[x] if x in inner else next(waiting)[1] for x in each.inputs]
        inner[each.output] = _with_height(each.output, len(lines))
        members.append(replace(each, inputs=tuple(inputs), attrs=attrs, outputs=(inner[each.output],)))
    return as_one_node(members)
