"""Control flow and shapes that depend on values, against ONNX Runtime and values worked out on paper."""

import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, make_model, node, run_reference
from tests.small_models import run_python
from tilewright.driver.graphs import apply_passes, import_graph
from tilewright.frontends import loops
from tilewright.relay_like import to_text
from tilewright.relay_like.passes.pipeline import passes_at
from tilewright.runtime import model as runtime_model
from tilewright.targets import parse_target

FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def graph(nodes, inputs, outputs):
    """Inputs and outputs map names to an element type, or to that and a shape."""

    def infos(values):
        pairs = {name: kind if isinstance(kind, tuple) else (kind, None) for name, kind in values.items()}
        return [helper.make_tensor_value_info(name, *pair) for name, pair in pairs.items()]

    return helper.make_graph(nodes, "inner", infos(inputs), infos(outputs))


def typed_model(nodes, feeds, weights, outputs, opset=20):
    model = make_model(nodes, feeds, weights, outputs=" ".join(outputs), opset=opset)
    for output, kind in zip(model.graph.output, outputs.values()):
        output.type.tensor_type.elem_type = kind
    return model


def check(model, *calls, **options):
    """It is run from its file, so nothing is compiled for a call."""
    with tempfile.TemporaryDirectory() as folder:
        tw.compile(model, threads=2, log=False, **options).save(Path(folder, "m.twm"))
        loaded = tw.load(Path(folder, "m.twm"))
    for feeds in calls:
        for found, wanted in zip(loaded.run(feeds), run_reference(model, feeds), strict=True):
            assert_close(found, wanted, 1e-4, 1e-5)
    return loaded


@pytest.fixture
def compilations(monkeypatch):
    from tilewright.driver.compile import Compiler

    cuts, build = [], Compiler.build
    monkeypatch.setattr(Compiler, "build", lambda *given, **more: cuts.append(given[2]) or build(*given, **more))
    return cuts


def reshape_by_input():
    feeds = {"x": floats(12), "shape": np.int64([3, 4])}
    return typed_model(
        [node("Reshape", "x shape", "r", name="view"), node("Softmax", "r")], feeds, {}, {"y": FLOAT}
    ), feeds


def test_values_may_decide_a_shape():
    model, feeds = reshape_by_input()
    check(model, *[feeds | {"shape": np.int64(shape)} for shape in ([3, 4], [2, -1], [-1, 1], [0, 1])])


def test_a_bad_value_names_the_node_and_leaves_the_model_usable():
    model, feeds = reshape_by_input()
    compiled = tw.compile(model, log=False)
    with pytest.raises(tw.InputError, match='"view": 12 elements cannot fill'):
        compiled.run(feeds | {"shape": np.int64([5, 5])})
    assert compiled.run(feeds)[0].shape == (3, 4)


def ranked_by_values():
    nodes = [node("Compress", "sizes x", "shape"), node("ConstantOfShape", "shape", name="fill")]
    return typed_model(nodes, {"x": np.ones(3, bool)}, {"sizes": np.int64([2, 3, 4])}, {"y": FLOAT})


def test_a_rank_that_values_decide_is_compiled_for_and_cannot_be_saved(tmp_path):
    model = tw.compile(ranked_by_values(), log=False)
    assert [model(np.array(x, bool)).shape for x in ([1, 0, 1], [0, 0, 0], [0, 1, 0])] == [(2, 4), (), (3,)]
    with pytest.raises(tw.UnsupportedError, match=r"cannot be saved\.\n.*depends on values"):
        model.save(tmp_path / "m.twm")


def test_old_specialisations_are_dropped(monkeypatch):
    monkeypatch.setattr(runtime_model, "MAX_SPECIALISATIONS", 2)
    model = tw.compile(ranked_by_values(), log=False)
    for at in (0, 1, 2, 0):
        assert model(np.arange(3) == at).shape == (at + 2,)
    assert sum(not ready.compiled.question for ready in model._programs.values()) == 2


def branching():
    then = graph([node("MatMul", "h w", "a")], {}, {"a": FLOAT})
    otherwise = graph([node("Neg", "h", "n"), node("Concat", "n x", "c", axis=0)], {}, {"c": FLOAT})
    nodes = [
        node("MatMul", "x v", "h"),
        node("Relu", "h", "later"),
        node("ReduceSum", "x", "total", keepdims=0),
        node("ReduceMax", "h", "peak", keepdims=0),
        node("Greater", "total peak", "c0"),
        node("If", "c0", "picked", then_branch=then, else_branch=otherwise),
        node("Tanh", "picked"),
    ]
    weights = {"v": floats(4, 4) / 9, "w": floats(4, 7)}
    return typed_model(nodes, {"x": floats(2, 4)}, weights, {"y": FLOAT, "later": FLOAT})


@pytest.mark.parametrize("opt_level", [0, 2])
def test_branches_may_differ_in_shape(opt_level):
    check(branching(), *[{"x": np.abs(floats(2, 4)) * sign} for sign in (1, -1, 1)], opt_level=opt_level)


def test_a_branch_does_not_compute_again_what_comes_before_it():
    compiled = check(branching(), {"x": -np.abs(floats(2, 4))})
    assert sum("matmul" in step.name for step in runtime_model.first_program(compiled).steps) == 2


def test_threads_may_take_different_branches_at_once():
    model, results = branching(), {}
    compiled, feeds = tw.compile(model, log=False), [{"x": np.abs(floats(2, 4)) * sign} for sign in (1, -1) * 3]
    threads = [threading.Thread(target=lambda n=n: results.update({n: compiled.run(feeds[n])})) for n in range(6)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    for n in range(6):
        assert_close(results[n][0], run_reference(model, feeds[n])[0], 1e-4, 1e-5)


def test_the_kernels_inside_a_branch_are_tuned(tmp_path):
    model, feeds = branching(), {"x": floats(2, 4)}
    result = tw.tune(model, trials=24, threads=1, log=tmp_path / "log.db", progress=False)
    assert not [name for name, _ in result.model.report.misses if "matmul" in name]
    assert_close(result.model.run(feeds)[0], run_reference(model, feeds)[0], 1e-4, 1e-5)


def doubling(count, condition, feeds, weights=None):
    """Doubles x, and adds w, while its sum is below the limit. Stacks each x, and the iteration's number."""
    steps = [
        node("Add", "v v", "twice"),
        node("Add", "twice w", "next"),
        node("ReduceSum", "next", "total", keepdims=0),
        node("Less", "total limit", "more") if "limit" in feeds else node("Identity", "going", "more"),
        node("Identity", "v", "row"),
        node("Identity", "i", "number"),
    ]
    outputs = {"more": (BOOL, []), "next": FLOAT, "row": (FLOAT, [3]), "number": (INT, [])}
    body = graph(steps, {"i": (INT, []), "going": (BOOL, []), "v": FLOAT}, outputs)
    nodes = [node("Loop", f"{count} {condition} x", "y rows numbers", body=body, name="loop")]
    weights = {"w": np.float32([1, 2, 3]), "true": True, **(weights or {})}
    return typed_model(nodes, feeds, weights, {"y": FLOAT, "rows": FLOAT, "numbers": INT})


X = {"x": np.float32([0.5, 1, 2])}


def test_a_loop_of_known_length_is_one_program(tmp_path):
    model = doubling("n", "true", X, {"n": np.int64(5)})
    check(model, X).save(tmp_path / "m.twm")
    assert tw.load(tmp_path / "m.twm").run(X)[2].tolist() == [0, 1, 2, 3, 4]


def test_a_count_may_be_an_input():
    calls = [X | {"n": np.array(count)} for count in (3, 0, 40, -2, 3)]
    check(doubling("n", "true", calls[0]), *calls)


@pytest.mark.parametrize("count", ["-", "n"])
def test_a_loop_ends_when_its_condition_fails(count):
    calls = [X | {"limit": np.array(limit, np.float32)} for limit in (0, 100, 1e6)]
    check(doubling(count, "true", calls[0], {"n": np.int64(9)}), *calls)


def test_without_a_condition_that_of_the_body_is_ignored():
    feeds = X | {"limit": np.array(0, np.float32)}
    assert tw.compile(doubling("n", "-", feeds, {"n": np.int64(3)}), log=False).run(feeds)[2].tolist() == [0, 1, 2]


def test_a_loop_that_cannot_end_is_refused():
    with pytest.raises(tw.ModelError, match=r'"loop".*never end'):
        tw.compile(doubling("-", "-", X), log=False)


def test_a_very_long_loop_is_not_unrolled(compilations):
    body = graph([node("Add", "v x", "next")], {"i": INT, "going": BOOL, "v": FLOAT}, {"going": BOOL, "next": FLOAT})
    nodes = [node("Loop", "n true x", body=body)]
    model = typed_model(nodes, X, {"n": np.int64(loops.MAX_UNROLLED_NODES * 2 - 1), "true": True}, {"y": FLOAT})
    assert_close(tw.compile(model, log=False)(X["x"]), X["x"] * loops.MAX_UNROLLED_NODES * 2)
    assert [node.op for node in compilations[0].graph.nodes] == ["while"]


def test_a_carried_value_may_grow_and_a_body_may_branch():
    then, otherwise = (graph([node(op, "x", "part")], {}, {"part": FLOAT}) for op in ("Neg", "Exp"))
    steps = [
        node("Less", "i two", "early"),
        node("If", "early", "piece", then_branch=then, else_branch=otherwise),
        node("Concat", "v piece", "next", axis=0),
        node("Identity", "going", "more"),
    ]
    body = graph(steps, {"i": (INT, []), "going": (BOOL, []), "v": FLOAT}, {"more": (BOOL, []), "next": FLOAT})
    feeds = X | {"n": np.array(4)}
    check(typed_model([node("Loop", "n true x", body=body)], feeds, {"two": 2, "true": True}, {"y": FLOAT}), feeds)


def scanning(length, **attributes):
    steps = [node("MatMul", "state w", "mixed"), node("Add", "mixed a", "sum"), node("Tanh", "sum", "next")]
    steps.append(node("Mul", "next b", "out"))
    body = graph(steps, dict.fromkeys(("state", "a", "b"), FLOAT), {"next": FLOAT, "out": FLOAT})
    feeds = {"h": floats(2, 5), "p": floats(length, 2, 5), "q": floats(2, length, 5)}
    nodes = [node("Scan", "h p q", "y all", body=body, num_scan_inputs=2, scan_input_axes=[0, -2], **attributes)]
    return typed_model(nodes, feeds, {"w": floats(5, 5)}, {"y": FLOAT, "all": FLOAT}), feeds


@pytest.mark.parametrize("unrolled", [True, False])
def test_scan_walks_any_axes_in_any_direction(unrolled, monkeypatch):
    if not unrolled:
        monkeypatch.setattr(loops.repeat, "__defaults__", (0, None))
    check(*scanning(4, scan_input_directions=[1, 0], scan_output_axes=[2], scan_output_directions=[1]))


def test_the_steps_of_an_unrolled_loop_share_their_kernels():
    short, long = (check(*scanning(length))._first.program for length in (30, 60))
    assert len(long.steps) > len(short.steps) and len(long.kernels) == len(short.kernels)


def test_graphs_nested_too_deeply_are_refused():
    inner = graph([node("Neg", "x", "r")], {}, {"r": FLOAT})
    for _ in range(26):
        leaf = graph([node("Abs", "x", "s")], {}, {"s": FLOAT})
        inner = graph([node("If", "true", "r", then_branch=inner, else_branch=leaf)], {}, {"r": FLOAT})
    with pytest.raises(tw.ModelError, match="nested more than 24 deep"):
        tw.compile(typed_model(list(inner.node), X, {"true": True}, {"r": FLOAT}))


def test_an_unknown_operator_in_a_branch_is_refused_before_anything_runs():
    branch = graph([helper.make_node("Warp", ["x"], ["r"], name="warp", domain="com.acme")], {}, {"r": FLOAT})
    model = typed_model(
        [node("If", "c", then_branch=branch, else_branch=branch)], X | {"c": np.array(True)}, {}, {"y": FLOAT}
    )
    with pytest.raises(tw.UnsupportedError, match=r"com\.acme\.Warp"):
        tw.compile(model)


def test_a_body_may_branch_on_values():
    then, otherwise = (graph([node(op, "v x", "r")], {}, {"r": FLOAT}) for op in ("Sub", "Add"))
    steps = [
        node("ReduceSum", "v", "total", keepdims=0),
        node("Greater", "total limit", "large"),
        node("If", "large", "next", then_branch=then, else_branch=otherwise),
        node("Identity", "going", "more"),
    ]
    body = graph(steps, {"i": (INT, []), "going": (BOOL, []), "v": FLOAT}, {"more": (BOOL, []), "next": FLOAT})
    constants = {"n": np.int64(50), "true": True, "limit": np.float32(9)}
    check(typed_model([node("Loop", "n true x", body=body)], X, constants, {"y": FLOAT}), X)


def test_what_no_trip_changes_is_computed_before_the_loop():
    steps = [node("MatMul", "x w", "fixed"), node("MatMul", "row w", "mapped"), node("Sum", "v fixed mapped", "next")]
    body = graph(steps, {"v": FLOAT, "row": FLOAT}, {"next": FLOAT})
    feeds = {"x": floats(2, 5), "rows": floats(7, 2, 5)}
    model = typed_model(
        [node("Scan", "x rows", body=body, num_scan_inputs=1)], feeds, {"w": floats(5, 5)}, {"y": FLOAT}
    )
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "length"
    check(model, feeds, feeds | {"rows": floats(1, 2, 5)})
    [loop] = [x for x in apply_passes(import_graph(model), passes_at(2), parse_target("cpu", 1)).nodes if x.regions]
    assert "matmul" not in to_text(loop.regions[0])


def test_ctrl_c_stops_a_loop_that_never_ends(tmp_path):
    body = graph([node("Neg", "v", "next")], {"i": INT, "going": BOOL, "v": FLOAT}, {"going": BOOL, "next": FLOAT})
    model = typed_model([node("Loop", "- c x", body=body)], X | {"c": np.array(True)}, {}, {"y": FLOAT})
    tw.compile(model, log=False).save(tmp_path / "m.twm")
    code = """
        import os, signal, sys, threading, numpy as np, tilewright
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model, x = tilewright.load(sys.argv[1]), np.ones(3, "float32")
        model(x, np.array(False))
        signal.alarm(20)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            model(x, np.array(True))
        except KeyboardInterrupt:
            assert (model(x, np.array(False)) == x).all()
        else:
            sys.exit(1)
    """
    run_python(code, tmp_path / "m.twm")


def test_a_tensor_past_the_limit_is_an_error_and_leaves_the_model_usable():
    feeds = {"x": floats(1, 1), "shape": np.int64([2, 3])}
    model = check(typed_model([node("Expand", "x shape", name="big")], feeds, {}, {"y": FLOAT}), feeds)
    for size in (1 << 20, (1 << 31) - 1):
        with pytest.raises(tw.TilewrightError, match=r"limit|too large"):
            model.run(feeds | {"shape": np.int64([size, size])})
    assert model.run(feeds)[0].shape == (2, 3)


@pytest.mark.parametrize("target", ["cuda:emulate=true", "npu"])
def test_branches_and_loops_on_a_device(target, tmp_path):
    looping = [X | {"limit": np.array(limit, np.float32)} for limit in (100, 0, 1e6)]
    either = [{"x": np.abs(floats(2, 4)) * sign} for sign in (1, -1)]
    steps, inputs = [node("Add", "v x", "next")], {"i": (INT, []), "going": (BOOL, []), "v": FLOAT}
    counting = graph(steps, inputs, {"going": (BOOL, []), "next": FLOAT})
    counted = [X | {"n": np.array(count)} for count in (0, 3, 500)]
    plain = typed_model([node("Loop", "n true x", body=counting)], counted[0], {"true": True}, {"y": FLOAT})
    bytes_ = [{"x": np.int8(floats(4, 64) * 20), "n": np.array(count)} for count in (2, 0)]
    steps = [node("QLinearMatMul", "v one zero w small zero one zero", "next")]
    body = graph(steps, inputs | {"v": TensorProto.INT8}, {"going": (BOOL, []), "next": TensorProto.INT8})
    weights = {"true": True, "w": np.int8(floats(64, 64) * 9), "one": np.float32(1), "small": np.float32(1 / 64)}
    product = typed_model(
        [node("Loop", "n true x", body=body)], bytes_[0], weights | {"zero": np.int8(0)}, {"y": TensorProto.INT8}
    )
    products = (product, bytes_) if target == "npu" else (branching(), either)  # The NPU multiplies no floats.
    for source, calls in ((doubling("-", "true", looping[0]), looping), products, (plain, counted)):
        model = tw.compile(source, target, log=False)
        for feeds in calls:
            for found, wanted in zip(model.run(feeds), run_reference(source, feeds), strict=True):
                assert_close(found, wanted, 1e-4, 1e-5)
    model.save(tmp_path / "m.twm")
    assert_close(tw.load(tmp_path / "m.twm").run(counted[1])[0], X["x"] * 4)
