"""What holds for every simplification pass."""

from dataclasses import replace

import numpy as np
import pytest

from tests.graphs import run_graph
from tests.random_graphs import assert_same_results, random_graph
from tilewright.relay_like import GraphBuilder, from_text, to_text
from tilewright.relay_like.passes.eliminate_common_subexpressions import eliminate_common_subexpressions
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.passes.eliminate_reshapes import eliminate_reshapes
from tilewright.relay_like.passes.eliminate_transposes import eliminate_transposes
from tilewright.relay_like.passes.fold_batch_norm import fold_batch_norm
from tilewright.relay_like.passes.fold_constants import fold_constants
from tilewright.relay_like.passes.fold_scales import fold_scales
from tilewright.relay_like.passes.merge_projections import merge_projections
from tilewright.relay_like.passes.recognize_composites import recognize_composites
from tilewright.relay_like.passes.simplify_algebra import simplify_algebra

PASSES = [
    fold_constants,
    simplify_algebra,
    eliminate_common_subexpressions,
    recognize_composites,
    eliminate_transposes,
    eliminate_reshapes,
    fold_batch_norm,
    fold_scales,
    merge_projections,
    eliminate_dead_code,
]


def in_turn(graph):
    for simplify in PASSES:
        graph = simplify(graph)
    return graph


@pytest.mark.parametrize("seed", [*range(40), *[pytest.param(n, marks=pytest.mark.full) for n in range(40, 600)]])
def test_passes_and_the_text_form_keep_results(seed):
    graph, feeds = random_graph(seed)
    original, expected = to_text(graph), run_graph(graph, feeds)
    assert all(np.isfinite(array).all() for array in expected)
    texts = {original}
    for result in [*(simplify(graph) for simplify in PASSES), in_turn(graph)]:
        assert (result.inputs, result.output_names) == (graph.inputs, graph.output_names)
        assert all(node.sources for node in result.nodes)
        texts.add(to_text(result))
    assert to_text(graph) == original, "a pass changed the graph that it was given"
    for text in texts:
        parsed = from_text(text)
        assert to_text(parsed) == text
        assert_same_results(run_graph(parsed, feeds), expected, tolerance=0 if text == original else 2e-5)


@pytest.mark.parametrize("simplify", PASSES)
def test_fused_nodes_and_layouts_pass_through(simplify):
    graph = from_text("""
        tilewright-graph 1
        input %x: float32[1, 8]
        const %one: float32[] = 1
        %a: float32[1, 8]{1:4} = mul(%x, %one)
        %b: float32[1, 8]{1:4} = mul(%x, %one)
        %c = neg(%a)
        %d = neg(%c)
        %e: float32[1, 8]{1:4} = reshape(%b, shape=[1, 8])
        %f = transpose(%e, perm=[0, 1])
        %g = fused(%one) from "g" {
          input %y: float32[]
          %n = neg(%y)
          %m = neg(%n)
          output "m" = %m
        }
        output "d" = %d
        output "f" = %f
        output "g" = %g
        end
    """)
    assert to_text(simplify(graph)) == to_text(graph)


@pytest.mark.parametrize("simplify", PASSES)
def test_symbolic_sizes_are_kept(simplify):
    b = GraphBuilder()
    x = b.input("x", ("n", "t", 4))
    n, t, _ = x.shape
    y = b.reshape(b.matmul(b.reshape(x, shape=(n * t, 4)), b.constant(np.eye(4), "float32")), shape=x.shape)
    y = b.mul(b.add(y, np.float32([1, 2, 3, 4])), b.broadcast_to(b.constant(2, "float32"), shape=x.shape))
    graph = b.finish(b.transpose(b.relu(b.transpose(y, perm=(1, 0, 2))), perm=(1, 0, 2)))
    assert from_text(to_text(simplify(graph))).outputs[0].type.dtype == "float32"
    assert simplify(graph).outputs[0].type == graph.outputs[0].type
    assert [node.op for node in in_turn(graph).nodes] == ["reshape", "matmul", "add", "relu", "reshape"]


def test_a_long_chain_collapses_and_remembers_its_sources():
    b = GraphBuilder()
    x = b.input("x", (2, 3))
    for number in range(10_000):
        b.sources = (f"node{number}",)
        x = b.transpose(x, perm=(1, 0)) if number in (0, 9_999) else b.relu(x)
    graph = b.finish(x)
    assert len(from_text(to_text(graph)).nodes) == 10_000
    assert len(eliminate_transposes(graph).nodes) == 9_998
    [node] = in_turn(graph).nodes
    assert node.sources == tuple(f"node{number}" for number in range(10_000))
    assert in_turn(replace(graph, outputs=graph.inputs)).nodes == ()
