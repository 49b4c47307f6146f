"""Whole models under the default schedules, on the emulator. Each of their modules also becomes PTX."""

import numpy as np
import pytest

import tilewright as tw
from benchmarks.models import CASES
from benchmarks.reference import onnxruntime_session, relative_error
from tests.frontends import test_onnx_control_flow as control_flow
from tests.frontends import test_onnx_selection as selection
from tests.frontends.onnx_models import assert_matches_reference, floats, parse
from tests.frontends.test_onnx_selection import with_inputs
from tests.graphs import run_graph
from tests.kernels import assert_equal, whole_numbers
from tests.quantized_networks import random_network
from tests.random_graphs import assert_same_results, random_graph
from tests.slices import seeds
from tests.targets.cuda.assembled import compiling_for_the_emulator
from tilewright import dtypes
from tilewright.errors import ExecutionError
from tilewright.relay_like import GraphBuilder

ARCHITECTURES = (80, 75, "90a")


@pytest.fixture(autouse=True)
def on_the_emulator():
    with compiling_for_the_emulator():
        yield


def emulator(seed):
    return f"cuda:sm_{ARCHITECTURES[seed % len(ARCHITECTURES)]},emulate=true"


@pytest.mark.parametrize("seed", seeds(4, 150))
def test_random_graphs(seed):
    graph, feeds = random_graph(seed)
    model = tw.compile(graph, target=emulator(seed), opt_level=(2, 2, 0, 2, 1)[seed % 5], log=False)
    assert_same_results(model.run(feeds), run_graph(graph, feeds))


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_quantised_networks_give_the_bits_of_the_cpu(seed):
    model, feeds = random_network(seed)
    [actual], [expected] = (tw.compile(model, target=each, log=False).run(feeds) for each in (emulator(seed), "cpu"))
    assert_equal(actual, expected)


@pytest.mark.parametrize(("shape", "k"), [((130, 40), 3), ((2, 3000), 3000)])
def test_sorting(shape, k):
    """The first has more rows than a block has threads, and the second more than a thread keeps to itself."""
    x = whole_numbers(*shape)
    values, places = selection.run(*with_inputs("TopK", x, np.int64([k]), outputs="y at"))
    assert_equal(places, np.argsort(-x, kind="stable")[:, :k])
    assert_equal(values, np.take_along_axis(x, places, 1))


def test_scattered_updates_of_one_element_all_count():
    x, updates = whole_numbers(5, 70), whole_numbers(200, 70)
    rows = np.random.default_rng(0).integers(-5, 5, updates.shape)
    [result] = selection.run(*with_inputs("ScatterElements", x, rows, updates, reduction="add"))
    np.add.at(x, (rows, np.arange(70)), updates)
    assert_equal(result, x)


@pytest.mark.parametrize("axis", [0, 2])
def test_scans(axis):
    x = whole_numbers(9, 11, 13)
    assert_equal(selection.run(*with_inputs("CumSum", x, np.int64(axis)))[0], x.cumsum(axis))


def test_pooling_regions():
    boxes, images = np.float32([[1, 2, 7, 5], [-3, 0.5, 20, 9]]), np.int64([1, 0])
    selection.check(*with_inputs("RoiAlign", whole_numbers(2, 5, 9, 8), boxes, images, output_height=2, opset=16))


def test_suppression():
    limits = np.int64([7]), np.float32([0.25]), np.float32([0.1])
    selection.check(*with_inputs("NonMaxSuppression", *selection.detections(2, 40, 50), *limits))


def test_empty_tensors():
    model = parse("""
        f (float[3, 0] a, float[0, 4] b, float[3, 2] c) => (product, total, joined, nothing) {
            product = MatMul(a, b)
            total = ReduceSum(a)
            joined = Concat<axis = 1>(a, c)
            nothing = Relu(b)
        }""")
    results = tw.compile(model, log=False)(floats(3, 0), floats(0, 4), floats(3, 2))
    expected = np.zeros((3, 4), "float32"), np.zeros((1, 1), "float32"), floats(3, 2), floats(0, 4)
    for result, wanted in zip(results, expected, strict=True):
        assert_equal(result, wanted)


def test_scalars_and_bools():
    model = parse("""
        f (float s, bool flag, float[7, 300] x, bool[300] mask) => (scalar, chosen, any, all) {
            scalar = Sin(s)
            above = Greater(x, s)
            masked = And(above, mask)
            flipped = Xor(masked, flag)
            chosen = Where(flipped, x, scalar)
            axes = Constant<value_ints = [1]>()
            any = ReduceMax(masked, axes)
            all = ReduceMin<keepdims = 0>(above)
        }""")
    arrays = {"x": floats(7, 300), "mask": floats(300) > 0}
    calls = [arrays | {"s": np.array(s, "float32"), "flag": np.array(s > 0)} for s in (2.5, -9)]
    assert_matches_reference(model, *calls)


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(each, marks=() if each == "int64" else pytest.mark.full) for each in dtypes.BITS if each != "bool"],
)
def test_products_and_reductions_of_any_dtype(dtype):
    arrays = [(whole_numbers(*shape) > 2).astype(dtypes.to_numpy(dtype)) for shape in ((37, 300), (300, 24))]
    b = GraphBuilder()
    x, y = (b.input(name, array.shape, dtype) for name, array in zip("xy", arrays))
    graph = b.finish([b.matmul(x, y), b.reduce_sum(x, axes=(1,)), b.reduce_max(y, axes=(0,))])
    x, y = (array.astype("int64") for array in arrays)
    results = tw.compile(graph, log=False)(*arrays)
    for result, wanted in zip(results, (x @ y, x.sum(1), y.max(0)), strict=True):
        assert_equal(result.astype("int64").squeeze(), wanted)


@pytest.mark.parametrize("reader", ["Relu(rows)", "Softmax(rows)", "MatMul(rows, w)"])
def test_an_index_out_of_range_is_an_error_and_leaves_the_model_usable(reader):
    """Softmax reads the rows itself, so the threads that find the fault stop before its shuffles."""
    model = parse(f"""
        f (float[5, 96] table, int64[40] at, float[96, 32] w) => (y) {{
            rows = Gather(table, at)
            y = {reader}
        }}""")
    feeds = {"table": floats(5, 96), "at": np.arange(40) % 10 - 5, "w": floats(96, 32)}
    compiled = assert_matches_reference(model, feeds)
    [expected] = compiled.run(feeds)
    for stray in (5, -6, 2**32 + 1, -(2**63)):
        with pytest.raises(ExecutionError, match="out of range"):
            compiled.run(feeds | {"at": np.where(np.arange(40) == 17, stray, feeds["at"])})
    assert_equal(compiled.run(feeds)[0], expected)


def test_branches_of_different_shapes():
    compiled = tw.compile(model := control_flow.branching(), log=False)
    for feeds in ({"x": np.abs(floats(2, 4))}, {"x": -np.abs(floats(2, 4))}):
        for found, wanted in zip(compiled.run(feeds), control_flow.run_reference(model, feeds), strict=True):
            control_flow.assert_close(found, wanted, 1e-4, 1e-5)


def test_a_saved_model_gives_the_same_results(tmp_path):
    graph, feeds = random_graph(1, steps=3)
    tw.compile(graph, log=False).save(tmp_path / "m.twm")
    assert_same_results(tw.load(tmp_path / "m.twm").run(feeds), run_graph(graph, feeds))


@pytest.mark.full
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "minilm"])
def test_real_models(name):
    path, inputs = CASES[name].path(), CASES[name].inputs()
    expected = onnxruntime_session(path, threads=2).run(None, inputs)
    error = relative_error(tw.compile(path, threads=2, log=False).run(inputs), expected)
    print(f"relative error {error:.1e}")
    assert error <= 1e-4
