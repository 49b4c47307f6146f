"""One build for every size of a model's dynamic dimensions."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import parser

import tilewright as tw
from tilewright import te
from tilewright.relay_like import GraphBuilder
from tilewright.runtime.model import bind, first_program
from tilewright.targets.cpu.hardware import host

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype("float32")


def onnx_model(text, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, strict=True)


def saved(model, folder):
    model.save(folder / "model.twm")
    return tw.load(folder / "model.twm")


ENCODER = onnx_model(
    """
    encoder (int64[batch, length] ids, float[batch, length] bias) => (float[batch, length, 50] logits) {
        shape = Shape(ids)
        length = Slice(shape, one, two)
        places = Slice(positions, zero, length)
        words = Gather(table, ids)
        x = Add(words, places)
        heads = Concat<axis = 0>(shape, two, minus)
        projected = MatMul(x, weights)
        split = Reshape(projected, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(split)
        k = Transpose<perm = [0, 2, 3, 1]>(split)
        raw = MatMul(q, k)
        mask = Unsqueeze(bias, middle)
        scores = Add(raw, mask)
        shares = Softmax(scores)
        mixed = MatMul(shares, q)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        flat = Concat<axis = 0>(shape, minus)
        merged = Reshape(back, flat)
        logits = MatMul(merged, head)
    }""",
    table=floats(50, 96),
    positions=floats(70, 96),
    weights=floats(96, 96) / 30,
    head=floats(96, 50) / 10,
    zero=[0],
    one=[1],
    two=[2],
    minus=[-1],
    middle=[1, 2],
)


def sentences(batch, length):
    return {"ids": rng.integers(0, 50, (batch, length)), "bias": floats(batch, length)}


@pytest.fixture(scope="module")
def encoder():
    return tw.compile(ENCODER, dims={"batch": (1, 4)}, log=False, threads=2)


def test_one_file_is_right_at_every_length(encoder, tmp_path):
    model = saved(encoder, tmp_path)
    assert str(model.outputs[0]) == "logits: float32[batch, length, 50]"
    for length in range(1, 71):
        feeds = sentences(length % 4 + 1 if length > 3 else 1, length)
        assert_close(model.run(feeds), reference(ENCODER, feeds))


def test_the_file_runs_without_the_compiler(encoder, tmp_path):
    encoder.save(tmp_path / "model.twm")
    script = (
        "import sys, numpy, tilewright as tw\n"
        "model = tw.load('model.twm')\n"
        "print([model(numpy.zeros((2, n), 'int64'), numpy.zeros((2, n), 'float32')).shape for n in (3, 40)])\n"
        "assert not [name for name in sys.modules if name.startswith(('tilewright.te', 'tilewright.driver'))]"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[(2, 3, 50), (2, 40, 50)]\n" and done.returncode == 0, done.stderr


def test_variants_take_turns_and_share_their_weights(encoder):
    def kernels(batch, length):
        executable, arrays = bind(encoder, sentences(batch, length))
        return [step.kernel for step, time in zip(executable.program.steps, executable.time_steps(arrays)) if time]

    small, large = kernels(1, 1), kernels(4, 70)
    assert len(small) == len(large) < len(first_program(encoder).steps) and small != large
    stored = 4 * 96 * (50 + 70 + 96 + 50)
    padded = stored + 4 * 96 * sum(-columns % host().panel_width for columns in (96, 50))
    assert stored <= encoder.report.weight_bytes <= padded


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (sentences(5, 3), "the dimension batch is 5, outside its range of 1 to 4"),
        (sentences(2, 3) | {"bias": floats(2, 4)}, "the dimension length is 3 in input 'ids', but 4 in 'bias'"),
        (sentences(1, 71), "length is at most 70, but length is 71"),
    ],
)
def test_a_bad_size_names_its_dimension(encoder, tmp_path, feeds, message):
    for model in (encoder, saved(encoder, tmp_path)):
        with pytest.raises(tw.InputError, match=message):
            model.run(feeds)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"size": (1, 2)}, "no dynamic dimension 'size'; the model has 'batch', 'length'"),
        ({"batch": (3, 2)}, "the range of batch must rise"),
        ({"batch": (-1, 2)}, "the range of batch must rise and lie within 0 to"),
        ({"batch": "1:2"}, "a whole number or a pair"),
        ([("batch", 1)], "dims maps dimensions to ranges"),
    ],
)
def test_bad_ranges_are_refused(dims, message):
    with pytest.raises(tw.OptionError, match=message):
        tw.compile(ENCODER, dims=dims)


def test_sizes_that_break_an_assumption_run_all_the_same(tmp_path):
    source = onnx_model("m (float[n, 3] a, float[m, 3] b) => (float[?, 3] y) { y = Add(a, b) }")
    model, a, b = tw.compile(source), floats(4, 3), floats(1, 3)
    assert model.report.requirements == ('node "Add_0" needs that m is n',)
    assert_close([model(a, a), model(a, b)], [a + a, a + b])
    loaded = saved(model, tmp_path)
    assert_close([loaded(a, a), loaded(a, b), loaded(b, a), loaded(a[:0], b)], [a + a, a + b, a + b, a[:0]])
    with pytest.raises(tw.InputError, match="n is 4 and m is 2"):
        loaded(a, a[:2])


def test_one_name_may_stand_for_two_sizes(tmp_path):
    source = onnx_model("m (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Concat<axis = 0>(a, b) }")
    model, a, b = tw.compile(source), floats(4, 3), floats(1, 3)
    for each in (model, saved(model, tmp_path)):
        assert_close([each(a, a), each(a, b)], [np.concatenate([a, a]), np.concatenate([a, b])])


def test_a_node_that_needs_fixed_sizes_is_named(tmp_path):
    source = onnx_model("m (int64[n] x) => (float[?] y) { y = ConstantOfShape(x) }")
    source.graph.node[0].name = "finder"
    model = tw.compile(source)
    assert '"finder"' in model.specialised
    assert model(np.int64([1, 2])).tolist() == [[0, 0]]
    with pytest.raises(tw.OptionError, match=r'(?s)"finder".*--shape x=N'):
        model.save(tmp_path / "model.twm")


def test_graphs_and_expressions_serve_any_size_even_none(tmp_path):
    b, weights = GraphBuilder(), floats(20, 37)
    graph = b.finish(b.softmax(b.matmul(b.input("x", ("rows", 20)), weights)))
    n, m = te.var("n"), te.var("m")
    A, k = te.placeholder((n, m), name="A"), te.reduce_axis((0, m))
    gram = te.compute((n, n), lambda i, j: te.sum(A[i, k] * A[j, k], axis=k), name="gram")
    first, second = saved(tw.compile(graph), tmp_path), saved(tw.compile([A, gram]), tmp_path)
    for rows in (0, 1, 2, 7, 33, 150):
        x = floats(rows, 20)
        shares = np.exp(x @ weights)
        assert_close([first(x), second(x), second(x.T)], [shares / shares.sum(1, keepdims=True), x @ x.T, x.T @ x])


def test_a_tied_table_is_stored_once():
    table, b = floats(333, 64), GraphBuilder()
    words = b.gather(b.constant(table), b.input("ids", ("n",), "int64"))
    model = tw.compile(b.finish(b.matmul(b.relu(words), table.T.copy())))
    assert model.report.weight_bytes < 1.2 * table.nbytes
    for ids in (np.array([332]), rng.integers(-333, 333, 21)):
        assert_close([model(ids)], [np.maximum(table[ids], 0) @ table.T])


def test_tuning_covers_the_range_and_its_records_are_found_again(tmp_path):
    b, weights = GraphBuilder(), floats(48, 40)
    graph = b.finish(b.relu(b.matmul(b.input("x", ("rows", 48)), weights)))
    options = {"dims": {"rows": (1, 200)}, "log": tmp_path / "log.db", "threads": 1}
    result = tw.tune(graph, trials=9, progress=False, **options)
    assert not result.failures and result.before and len(result.decisions) == 3
    model = tw.compile(graph, require_tuned=True, **options)
    assert model.report.weight_bytes < 1.3 * weights.nbytes
    for x in map(floats, (1, 5, 14, 117, 200), [48] * 5):
        assert_close([model(x)], [np.maximum(x @ weights, 0)])
