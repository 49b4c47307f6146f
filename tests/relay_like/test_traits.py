"""What an operator declares decides how passes treat it, wherever it is defined."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import te
from tilewright.relay_like import GraphBuilder, Trait, operator
from tilewright.relay_like.passes.eliminate_transposes import eliminate_transposes
from tilewright.relay_like.patterns import is_literal
from tilewright.relay_like.planning.decisions import decided_products
from tilewright.relay_like.registry import OPERATORS


@pytest.fixture
def declare(monkeypatch):
    monkeypatch.setitem(OPERATORS, "steps", None)  # So that the entry is removed afterwards.

    def declare(traits):
        @operator(traits=traits)
        def steps(x, *widths):
            return te.compute(x.shape, lambda *at: te.floor(x[at] / (widths[0][()] if widths else 2)))

        return GraphBuilder()

    return declare


@pytest.mark.parametrize(("traits", "count"), [(Trait.NONE, 3), (Trait.ELEMENTWISE, 1)])
def test_transposes_cancel_across_an_elementwise_operator(declare, traits, count):
    b, x = declare(traits), np.arange(6, dtype="float32").reshape(2, 3)
    graph = b.finish(b.transpose(b.steps(b.transpose(b.input("x", x.shape), perm=(1, 0))), perm=(1, 0)))
    assert len(eliminate_transposes(graph).nodes) == count
    np.testing.assert_array_equal(tw.compile(graph, log=False)(x), x // 2, strict=True)


@pytest.mark.parametrize("traits", [Trait.NONE, Trait.QUANTIZED])
def test_a_scale_is_not_written_into_the_code(declare, traits):
    b = declare(traits)
    [node] = b.finish(b.steps(b.input("x", (4,)), 0.5)).nodes
    assert is_literal(node, node.inputs[1]) == (traits is Trait.NONE)


@pytest.mark.parametrize("traits", [Trait.NONE, Trait.DISCONTINUOUS])
def test_a_product_before_a_jump_is_decided_on(declare, traits):
    b = declare(traits)
    graph = b.finish(b.steps(b.matmul(b.input("x", (4, 4)), b.input("y", (4, 4)))))
    assert bool(decided_products(graph)) == (traits is Trait.DISCONTINUOUS)


def test_traits_that_are_given_wrongly():
    for mistake in (lambda: operator(traits="elementwise"), lambda: operator(Trait.ELEMENTWISE)):
        with pytest.raises(tw.ModelError, match=r"traits=Trait\.ELEMENTWISE"):
            mistake()
