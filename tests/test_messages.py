"""Whichever of our objects is passed in the wrong place, the error does not show its insides."""

import inspect
import re

import pytest

import tilewright as tw
from tests.autotune.jobs import matmul
from tilewright import te
from tilewright.relay_like import GraphBuilder

INSIDES = re.compile(r" at 0x|<tilewright|\b[A-Z]\w+\(\w+=")


@pytest.fixture(scope="module")
def strangers():
    A, B, C = matmul(4, 4, 4)
    s, b, views = tw.create_schedule(C), GraphBuilder(), []
    te.extern((4,), [A], lambda builder, ins, outs: views.extend([builder, ins[0]]))
    x = b.input("x", (4,))
    graph = b.finish([b.relu(x)])
    kernels = [tw.build(s, [A, B, C]), tw.lower(s, [A, B, C]), tw.compile(graph), tw.intrinsics.outer_product(4, 8)]
    gemm = tw.create_schedule(C).implicit_gemm(C)
    return [A, A[0], C.op, s, s[C], gemm, te.sum, te.exp, *views, b, x, x.type, graph, graph.nodes[0], *kernels]


def leaks(function, good, strangers):
    """Each argument in turn is a stranger, alone or in a list. `good` makes the others."""
    found = set()
    for name in good():
        for stranger in (each for x in strangers for each in (x, [x])):
            try:
                function(**good() | {name: stranger})
            except Exception as error:
                found |= {str(error)} if INSIDES.search(str(error)) else set()
    return found


def by_position(function):
    return lambda **arguments: function(*arguments.values())


def test_te_functions(strangers):
    A, k = te.placeholder((4,)), te.reduce_axis((0, 4))
    plausible = {"shape": (4,), "dtype": "float32", "name": "x", "dom": (0, 4), "inputs": [A], "condition": A[0] > 0}
    plausible |= {"fcompute": lambda *i: A[0], "axis": k, "tag": "core", "op": te.compute((4,), lambda i: A[i])}
    for function in (getattr(te, name) for name in te.__all__ if name.islower()):
        parameters = inspect.signature(function).parameters.values()
        good = {p.name: plausible.get(p.name, A[0]) for p in parameters if p.default is p.empty or p.name in plausible}
        is_variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        assert not leaks(by_position(function) if is_variadic else function, good.copy, strangers)


def test_primitives(strangers):
    A, _, C = matmul(4, 4, 4)
    i, j = C.op.axis
    plausible = dict.fromkeys(["parent", "var", "axis", "ivar", "x_parent", "args"], i) | {"y_parent": j}
    plausible |= {"tensor": A, "scope": "local", "readers": [C], "reader": C, "tail": "peel", "options": [2]}
    for owner in (lambda: tw.create_schedule(C), lambda: tw.create_schedule(C)[C]):
        methods = inspect.getmembers(type(owner()), inspect.isfunction)
        for name in (
            name for name, x in methods if hasattr(x, "is_primitive") or re.match("sample|replay|__geti", name)
        ):
            good = {each: plausible.get(each, 2) for each in inspect.signature(getattr(owner(), name)).parameters}
            assert not leaks(
                by_position(lambda *x, owner=owner, name=name: getattr(owner(), name)(*x)), good.copy, strangers
            )


def test_the_driver_and_the_graph_builder(strangers):
    A, B, C = matmul(4, 4, 4)
    b = GraphBuilder()
    x, s = b.input("x", (4,)), tw.create_schedule(C)
    options = ["target", "shapes", "dims", "state", "weights", "threads", "opt_level", "schedules", "plugins"]
    for name in options:
        assert not leaks(lambda **given: tw.compile([A], **given), {name: None}.copy, strangers)
    assert not leaks(tw.lower, {"schedule": s, "args": [A]}.copy, strangers)
    assert not leaks(tw.create_schedule, {"ops": C}.copy, strangers)
    assert not leaks(by_position(tw.build(s, [A, B, C])), {"a": 1, "b": 1, "c": 1}.copy, strangers)
    assert not leaks(lambda x, axis: b.softmax(x, axis=axis), {"x": x, "axis": 0}.copy, strangers)
    assert not leaks(b.input, {"name": "x", "shape": (4,), "dtype": "float32"}.copy, strangers)
    assert not leaks(b.finish, {"outputs": x}.copy, strangers)
