"""Decision trees."""

from __future__ import annotations

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_dtypes
from tilewright.relay_like.ops.looping import Variable, sharing, written_whole
from tilewright.relay_like.registry import operator
from tilewright.te.builder import View
from tilewright.te.index import ceil_div

WALKS = 8  # That go down together, so that the loads of one hide the latency of the others'.
GROUPS = 32  # Of walks, that a thread takes at once.


@operator
def walk_trees(x: te.Tensor, links: te.Tensor, bars: te.Tensor, roots: te.Tensor, depths: te.Tensor) -> te.Tensor:
    """The node at which each row of `x` ends in each tree: int32[trees, rows].

    `links` has a row for each node: a column of `x`, the next node if that is at most the node's bar, and the next node
    otherwise. A leaf leads to itself. `depths` says after how many steps all walks are at one, and must not rise.
    No step branches, since where it goes cannot be predicted.
    """
    check_dtypes("floats", x, bars)
    check_dtypes("integers", links, roots, depths)
    if (x.ndim, roots.ndim, bars.ndim) != (2, 1, 1) or links.dims != (*bars.dims, 3) or depths.dims != roots.dims:
        raise ModelError("it takes a matrix, three links and a bar for each node, and a root and a depth for each tree")
    (rows, _), [trees] = x.dims, roots.dims
    count = trees * rows

    def walk(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        if count == 0:
            return
        (x, links, bars, roots, depths), [result] = ins, outs
        with builder.for_range(0, ceil_div(count, WALKS * GROUPS), "part", sharing(count * WALKS)) as part:
            start = builder.let(part * (WALKS * GROUPS), "start")
            tree, row = Variable(builder, builder.let(start // rows), "tree"), Variable(builder, start % rows, "row")
            with builder.for_range(0, te.min((-start + (count + WALKS - 1)) // WALKS, GROUPS), "group"):
                steps, walks = builder.let(depths[tree.now], "steps"), []
                for _ in range(WALKS):
                    at = builder.let(tree.now), builder.let(row.now)
                    walks.append((at, Variable(builder, roots[at[0]].astype("uint32"), "node")))
                    # Behind the end, the last walk is made again.
                    wraps = builder.let((at[1] + 1 == rows) & (at[0] + 1 < trees))
                    tree.set(te.select(wraps, at[0] + 1, at[0]))
                    row.set(te.select(wraps, 0, te.min(at[1] + 1, rows - 1)))
                with builder.for_range(0, steps, "step"):
                    for at, node in walks:
                        # With a name for each index, checking it is one comparison.
                        here = builder.let(node.now)
                        passes = builder.let(x[at[1], builder.let(links[here, 0])] <= bars[here])
                        node.set(links[here, 2 - passes.astype("int64")].astype("uint32"))
                for at, node in walks:
                    result[at] = node.now.astype("int32")

    return written_whole("walk_trees", [x, links, bars, roots, depths], [((trees, rows), "int32")], walk)[0]
