"""Matching patterns in a graph."""

import pytest

from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.passes.formulas import call, plus
from tilewright.relay_like.passes.rewrite import Pattern, rewrite

DOUBLED = Pattern("sub", operands=("x", Pattern("neg", operands=("x",)))), lambda b, _, x: b.mul(x, 2.0)
ABS_OF_NEG = Pattern("abs", of="neg"), lambda b, _, inner: b.abs(inner.inputs[0])


def rewritten(rule, define):
    b = GraphBuilder()
    return [node.op for node in rewrite(b.finish(define(b, b.input("x", (4,)), b.input("y", (4,)))), [rule]).nodes]


def test_a_name_stands_for_one_value():
    assert rewritten(DOUBLED, lambda b, x, y: b.sub(x, b.neg(x))) == ["mul"]
    assert rewritten(DOUBLED, lambda b, x, y: b.sub(x, b.neg(y))) == ["neg", "sub"]


def test_an_operand_is_replaced_with_its_reader_but_a_producer_is_only_looked_at():
    assert rewritten(DOUBLED, lambda b, x, y: [inner := b.neg(x), b.sub(x, inner)]) == ["neg", "sub"]
    assert rewritten(ABS_OF_NEG, lambda b, x, y: [inner := b.neg(x), b.abs(inner)]) == ["neg", "abs"]
    assert rewritten(ABS_OF_NEG, lambda b, x, y: b.abs(b.neg(x))) == ["abs"]


@pytest.mark.parametrize(("number", "ops"), [(0.0, ["relu"]), (1e-30, ["maximum"])])
def test_a_number_stands_for_a_constant(number, ops):
    rule = call("maximum", "x", 0), lambda b, _, x: b.relu(x)
    assert rewritten(rule, lambda b, x, y: b.maximum(x, number)) == ops


def test_a_rule_that_declines_is_offered_the_next_way_to_match():
    rule = plus("left", "right"), lambda b, _, left, right: b.sub(left, right) if left.name == "y" else None
    assert rewritten(rule, lambda b, x, y: b.add(x, y)) == ["sub"]
