"""The passes by name, and the order in which each optimisation level runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from tilewright.errors import OptionError
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.passes.assign_layouts import LayoutCosts, assign_layouts
from tilewright.relay_like.passes.eliminate_common_subexpressions import eliminate_common_subexpressions
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.passes.eliminate_reshapes import eliminate_reshapes
from tilewright.relay_like.passes.eliminate_transposes import eliminate_transposes
from tilewright.relay_like.passes.fit_integer_products import ByteProducts, fit_integer_products
from tilewright.relay_like.passes.fold_batch_norm import fold_batch_norm
from tilewright.relay_like.passes.fold_constants import fold_constants
from tilewright.relay_like.passes.fold_quantization import fold_quantization
from tilewright.relay_like.passes.fold_scales import fold_scales
from tilewright.relay_like.passes.fuse_operators import fuse_operators
from tilewright.relay_like.passes.keep_weights_packed import keep_weights_packed
from tilewright.relay_like.passes.merge_projections import merge_projections
from tilewright.relay_like.passes.recognize_composites import recognize_composites
from tilewright.relay_like.passes.share_tables import share_tables
from tilewright.relay_like.passes.simplify_algebra import simplify_algebra

_O1 = (
    "fold_quantization",  # Before weights are folded into floats.
    "keep_weights_packed",
    "fold_constants",
    "simplify_algebra",
    "eliminate_common_subexpressions",
    "recognize_composites",  # Before other passes move or fold a part of a formula.
    "eliminate_transposes",
    "eliminate_reshapes",
    "fold_batch_norm",
    "fold_scales",
    "simplify_algebra",  # Folding leaves biases of zero behind.
    "merge_projections",
    "fit_integer_products",
    "share_tables",
    "fuse_operators",
)
LEVELS = (("eliminate_dead_code",), _O1, (*_O1, "assign_layouts"))


class PassTarget(LayoutCosts, ByteProducts, Protocol):
    """All that passes know of a target."""

    @property
    def panel_width(self) -> int: ...


def passes_at(opt_level: int) -> tuple[str, ...]:
    if type(opt_level) is not int or not 0 <= opt_level < len(LEVELS):
        raise OptionError(f"opt_level is 0, 1 or 2, not {opt_level!r}")
    return LEVELS[opt_level]


def run_passes(graph: Graph, names: Sequence[str], target: PassTarget) -> Iterator[tuple[str, Graph]]:
    """Each pass's name, and the graph after it."""
    table: dict[str, Callable[[Graph], Graph]] = {
        function.__name__: function
        for function in (
            fold_constants,
            fold_quantization,
            keep_weights_packed,
            simplify_algebra,
            eliminate_common_subexpressions,
            eliminate_dead_code,
            eliminate_transposes,
            eliminate_reshapes,
            recognize_composites,
            fold_batch_norm,
            fold_scales,
            merge_projections,
            fuse_operators,
        )
    }
    table["assign_layouts"] = partial(assign_layouts, costs=target)
    table["fit_integer_products"] = partial(fit_integer_products, target=target)
    table["share_tables"] = lambda graph: share_tables(graph, target.panel_width)
    if unknown := [name for name in names if name not in table]:
        raise OptionError(f"there is no pass {unknown[0]!r}; the passes are {', '.join(table)}")
    for name in names:
        graph = table[name](graph)
        yield name, graph
