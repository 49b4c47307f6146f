"""Resource variables are state, also in branches, loops and composites."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tilewright as tw
from tests.frontends.tflite_models import Net, check, follow, options


def handle(net, name, container=""):
    return net.op(
        "VAR_HANDLE", [], options("VarHandle", container=container, sharedName=name), dtype="resource", inner=True
    )


def read(net, variable, inner=True):
    return net.op("READ_VARIABLE", [variable], dtype="float32", shape=(3,), inner=inner)


def assign(net, variable, x):
    net.op("ASSIGN_VARIABLE", [variable, x], count=0)


def accumulate(net, variable, x):
    assign(net, variable, net.op("ADD", [read(net, variable), x], options("Add"), inner=True, shape=(3,)))


def initialised(*names):
    net = Net()
    first, number = net.inner()
    for name in names:
        assign(first, handle(first, *name.split()), first.op("NEG", [first.weights((3,))], inner=True, shape=(3,)))
    net.op("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=number), count=0)
    return net


def composite(net, number, inputs, **more):
    results = net.op("STABLEHLO_COMPOSITE", inputs, **more)
    node = net.graph.operators[-1]
    node.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    node.builtinOptions2 = schema.StableHLOCompositeOptionsT("test.part", number, [0] * 5000, version=2)
    return results


def test_variables_start_as_call_once_leaves_them(tmp_path):
    net = initialised("x", "x other", "weights")
    total, last, x = handle(net, "x"), handle(net, "x", "other"), net.input((3,), name="x")
    read(net, total, inner=False)
    accumulate(net, total, net.op("MUL", [read(net, last), read(net, handle(net, "weights"))], options("Mul")))
    assign(net, last, x)
    read(net, handle(net, "x"), inner=False)
    model = follow(net.save(tmp_path), tmp_path, net.random)
    assert list(model.state) == ["x#0", "other/x"]
    model.reset()
    for ours, fresh in zip(model.run(net.feeds), tw.load(tmp_path / "m.twm").run(net.feeds), strict=True):
        np.testing.assert_array_equal(ours, fresh)


def test_a_variable_that_is_assigned_before_it_is_read_needs_no_first_value(tmp_path):
    net = Net()
    assign(net, variable := handle(net, "v"), net.input((3,)))
    read(net, variable, inner=False)
    follow(net.save(tmp_path), tmp_path, net.random)


def test_a_branch_with_no_results_assigns(tmp_path):
    net = initialised("a", "b")
    (then, yes), (otherwise, no) = net.inner(), net.inner()
    accumulate(then, handle(then, "a"), then.input((3,)))
    accumulate(otherwise, handle(otherwise, "b"), otherwise.input((3,)))
    settings = options("If", thenSubgraphIndex=yes, elseSubgraphIndex=no)
    net.op("IF", [net.input((), "bool"), net.input((3,))], settings, count=0)
    for name in "ab":
        read(net, handle(net, name), inner=False)
    follow(net.save(tmp_path), tmp_path, net.random, calls=8)


def test_a_loop_is_given_a_handle_and_its_condition_assigns(tmp_path):
    net = initialised("a", "b", "step")
    (test, asks), (body, steps) = net.inner(), net.inner()
    test.op("LESS", [test.input(()), np.float32(2)], dtype="bool")
    count, step = body.input(()), read(body, handle(body, "step"))
    for each in (test, body):
        each.graph.inputs.append((variable := each.tensor((), "resource")).index)
    accumulate(test, handle(test, "b"), test.weights((3,)))
    accumulate(body, variable, step)
    body.op("ADD", [count, np.float32(1)], options("Add"))
    body.graph.outputs.append(variable.index)
    settings = options("While", condSubgraphIndex=asks, bodySubgraphIndex=steps)
    _, kept = net.op(
        "WHILE", [net.input(()), handle(net, "a")], settings, dtype=["float32", "resource"], count=2, inner=True
    )
    read(net, kept, inner=False)
    read(net, handle(net, "b"), inner=False)
    follow(net.save(tmp_path), tmp_path, net.random)


def test_composites_nest_and_may_keep_state(tmp_path):
    net = initialised("a")
    (outer, first), (nested, second) = net.inner(), net.inner()
    nested.op("TANH", [nested.input((3,))], shape=(3,))
    x, y = outer.input((3,)), outer.input((3,))
    accumulate(outer, variable := handle(outer, "a"), composite(outer, second, [x], shape=(3,)))
    outer.op("MUL", [read(outer, variable), y], options("Mul"), shape=(3,))
    results = composite(net, first, [net.input((3,)), net.weights((3,))], count=2, shape=(3,))
    composite(net, second, results[1:], shape=(3,))
    follow(net.save(tmp_path), tmp_path, net.random)


def test_a_composite_of_integers(tmp_path):
    net = Net()
    part, number = net.inner()
    part.op("MUL", [x := part.input((9,), "int8", (0.1, 3)), x], options("Mul"), q=(0.9, -100), shape=(9,))
    composite(net, number, [net.input((9,), "int8", (0.1, 3))], q=(0.9, -100), shape=(9,))
    check(net, tmp_path)


def test_what_is_wrong_with_a_variable_is_named(tmp_path):
    read(net := Net(), net.input((), "int32"), inner=False)
    with pytest.raises(tw.UnsupportedError, match=r"READ_VARIABLE.*which variable"):
        tw.compile(net.save(tmp_path))
    assign(net := initialised("a"), handle(net, "a"), net.op("NEG", [net.input((3,), "int32")]))
    with pytest.raises(tw.ModelError, match="float32, and is assigned int32"):
        tw.compile(net.save(tmp_path))
    assign(net := initialised("a"), handle(net, "a"), net.op("NEG", [net.input((4,))]))
    with pytest.raises(tw.ModelError, match="cannot take its next value"):
        tw.compile(net.save(tmp_path))
    read(net := initialised("a"), handle(net, "a"), inner=False)
    net.graph.operators.append(net.graph.operators.pop(0))
    with pytest.raises(tw.UnsupportedError, match="must precede"):
        tw.compile(net.save(tmp_path))
