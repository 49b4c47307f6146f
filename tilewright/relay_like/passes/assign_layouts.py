"""Choosing the layouts of all images together, by dynamic programming over what each kernel would cost.

Every kernel can read any layout and write any layout, so there are no conversion nodes. A conversion is what a kernel
pays for reading one layout and writing another, and the target's estimate includes it.

The nodes are visited in order. What the rest of the graph costs depends only on the layouts of the values that are
still to be read, so of all plans that agree on those, only the cheapest is kept.

The tuner may then give another layout to each family of images, which are those that are best laid out alike.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Protocol, TypeAlias

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.patterns import Pattern, advancing, classify, convolves, expression, is_channelwise
from tilewright.relay_like.planning.aliases import stacks
from tilewright.relay_like.sampling import DEFAULTS, GraphSampler
from tilewright.relay_like.types import Blocked, TensorType
from tilewright.te.index import ONE, product
from tilewright.te.tensor import ComputeOp, operations

MAX_PLANS = 48  # With few images alive at once the result is the optimum. With many, the dearest plans are dropped.
ESTIMATED = "estimated"

Layout: TypeAlias = Blocked | None


class Use(Enum):
    """What a kernel does with the channels of images."""

    MIXES = auto()  # Each channel of the result needs many of the operand's: a convolution.
    KEEPS = auto()  # Each needs its own: pooling, a depthwise convolution, arithmetic.
    READS = auto()  # The result is no image.


@dataclass(frozen=True)
class Operand:
    """An input of three or more dimensions. Views may come between it and the result, so its dimensions may be any."""

    type: TensorType
    with_channels: int | None  # The dimension that advances with the result's channels, if any does.
    with_rows: int | None  # And with the result's last dimension.


@dataclass(frozen=True)
class ImageKernel:
    """As much of a kernel as its layouts' costs depend on."""

    use: Use
    steps: int  # Of the sum that mixes channels, if there is one.
    taps: int  # Of the window on each channel, if there is one.
    result: TensorType
    operands: tuple[Operand, ...]  # Without the weights.
    groups: int = 1  # Channels mix only within each.
    picks_columns: bool = False  # It looks up where in a row to read, as a resize does.


class LayoutCosts(Protocol):
    def layouts(self, image: TensorType) -> Sequence[Layout]:
        """The candidates for a batch of images, whose dimensions are batch, channel and then space."""

    def layout_cost(self, kernel: ImageKernel) -> float:
        """An estimate of the kernel's time with the layouts in its types, in any one unit."""


@dataclass(frozen=True)
class _Plan:
    cost: float
    layout: Layout = None  # Of the latest image.
    before: _Plan | None = None


def assign_layouts(graph: Graph, costs: LayoutCosts, sampler: GraphSampler = DEFAULTS) -> Graph:
    uses, free = _find_images(graph)
    last_reader = {value: node for node in uses for value in node.inputs}

    @cache
    def estimator(kernel: ImageKernel) -> Callable[..., float]:
        """The cost, given the layouts of the operands and the result. Models repeat their layers, and so share it."""

        @cache
        def cost(*layouts: Layout) -> float:
            operands = [replace(x, type=replace(x.type, layout=layout)) for x, layout in zip(kernel.operands, layouts)]
            result = replace(kernel.result, layout=layouts[-1])
            return costs.layout_cost(replace(kernel, result=result, operands=tuple(operands)))

        return cost

    def cost(node: Node, estimate: Callable[..., float], layouts: list[Layout]) -> float:
        in_place = node.op == "concat" and len(set(layouts)) == 1
        return 0 if in_place and stacks(node, replace(node.output.type, layout=layouts[-1])) else estimate(*layouts)

    alive: list[Value] = []
    plans: dict[tuple[Layout, ...], _Plan] = {(): _Plan(0)}
    for node in uses:
        is_free, estimate, touched = node.output in free, estimator(uses[node]), [*_operands(node), node.output]
        options = costs.layouts(node.output.type) if is_free else [None]
        known = alive + [node.output] * is_free
        alive = [value for value in known if last_reader.get(value, node) is not node]
        extended: dict[tuple[Layout, ...], _Plan] = {}
        for layouts, plan in plans.items():
            for layout in options:
                chosen = dict(zip(known, (*layouts, layout)))
                total = plan.cost + cost(node, estimate, [chosen.get(x, x.type.layout) for x in touched])
                key = tuple([chosen[value] for value in alive])
                if key not in extended or total < extended[key].cost:
                    extended[key] = _Plan(total, layout, plan) if is_free else replace(plan, cost=total)
        plans = dict(heapq.nsmallest(MAX_PLANS, extended.items(), key=lambda entry: entry[1].cost))

    new: dict[Value, Value] = {}
    best: _Plan | None = plans[()]
    for value in reversed(free):
        assert best is not None
        new[value], best = replace(value, type=replace(value.type, layout=best.layout)), best.before
    for family in _families(uses, free) if sampler is not DEFAULTS else ():
        named = {f"blocks of {x.size}" if x else "row-major": x for x in costs.layouts(family[0].type)}
        # The one that was estimated to be best comes last, but is an option, since in another model it may not be.
        others = sorted(named, key=lambda name: all(new[x].type.layout == named[name] for x in family))
        nodes = list(dict.fromkeys(node for x in family for node in (graph.producers[x], *graph.users[x])))
        if (name := sampler.choose("layout", nodes, [ESTIMATED, *others] * (len(others) > 1), ESTIMATED)) != ESTIMATED:
            new |= {x: replace(x, type=replace(x.type, layout=named[name])) for x in family}
    return replace(graph, nodes=tuple(node.substitute(new) for node in graph.nodes))


def _families(uses: Mapping[Node, ImageKernel], free: Collection[Value]) -> list[list[Value]]:
    """A result joins the operands of its shape whose channels it keeps, such as a residual."""
    families: dict[Value, list[Value]] = {}
    for node in (node for node in uses if node.output in free):
        kept = _operands(node)[uses[node].use is Use.MIXES :]
        family = next((families[x] for x in kept if x in families and x.shape == node.output.shape), [])
        family.append(node.output)
        families[node.output] = family
    return [family for value, family in families.items() if value is family[0]]


def _find_images(graph: Graph) -> tuple[dict[Node, ImageKernel], dict[Value, None]]:
    """The nodes that touch images, and the images whose layouts are to be chosen, in order."""
    # The caller's arrays are row-major, and hand-written loops may count on that too.
    opaque = {node for node in graph.nodes if len(node.outputs) > 1 or _members(node, Pattern.OPAQUE)}
    fixed = {*graph.outputs, *(value for node in opaque for value in (*node.inputs, *node.outputs))}
    images: dict[Value, None] = {}
    found, convolved = {}, _read_by_convolutions(graph)
    for node in graph.nodes:
        if node not in opaque and node.output.type.size != 0:
            kernel = _describe(node, images)
            if kernel.use is Use.READS and node.output in convolved and not _members(node, Pattern.CONTRACTION):
                kernel = replace(kernel, use=Use.KEEPS)
            if kernel.use is not Use.READS:
                images[node.output] = None
            if any(value in images for value in (*node.inputs, node.output)):
                found[node] = kernel
    return found, {value: None for value in images if value not in fixed}


def _members(node: Node, pattern: Pattern) -> list[Node]:
    return [member for member in node.members() if classify(member) is pattern]


def _read_by_convolutions(graph: Graph) -> set[Value]:
    """These may as well be written in the layout that a convolution reads best. A concatenation may come between."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op == "concat" and node.output in found:
            found.update(node.inputs)
        for reader in filter(convolves, _members(node, Pattern.CONTRACTION)):
            found.update(x for x in node.inputs if x.type.rank >= 3 and x.shape == reader.inputs[0].shape)
    return found


def _operands(node: Node) -> list[Value]:
    return [x for x in node.inputs if x.data is None and x.type.rank >= 3]


def _describe(node: Node, images: Container[Value]) -> ImageKernel:
    result = node.output.type
    # Without a contraction, a kernel makes an image of an image as long as the channels stay where they were.
    alike = [value.shape for value in node.inputs if value in images and value.type.rank == result.rank]
    keeps = any(shape[1] == result.shape[1] or shape[2:] == result.shape[2:] for shape in alike)
    channels, rows = advancing(node, 1), advancing(node, result.rank - 1)
    operands = tuple(Operand(x.type, channels.get(x), rows.get(x)) for x in _operands(node))
    stages = [op for member in _members(node, Pattern.INJECTIVE) for op in operations([expression(member)[1][0].op])]
    reads = [read for op in stages if isinstance(op, ComputeOp) for read in op.reads if len(read.indices) >= 3]
    picks = any(read.indices[-1].opaque for read in reads)
    kernel = ImageKernel(Use.KEEPS if keeps else Use.READS, 1, 1, result, operands, picks_columns=picks)
    for member in _members(node, Pattern.CONTRACTION):
        if result.rank < 3 or not convolves(member):
            return replace(kernel, use=Use.READS)
        op = expression(member)[1][0].op
        steps = (product(axis.extent for axis in op.reduce_axis) if isinstance(op, ComputeOp) else ONE).value or 1
        if is_channelwise(member):
            kernel = replace(kernel, use=Use.MIXES if kernel.use is Use.MIXES else Use.KEEPS, taps=steps)
        else:
            kernel = replace(kernel, use=Use.MIXES, steps=steps, groups=member.attrs.get("groups", 1))
    return kernel
