"""`tw.compile`: faults that tensor compilers have shipped, at every level; then its options and its cache."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, make_model, node, one_node, run_reference
from tests.small_models import X, Y, dense
from tilewright.files import cache_folder
from tilewright.relay_like.passes.pipeline import passes_at
from tilewright.targets.cpu import CpuTarget

f32 = np.float32


@pytest.fixture(params=range(3), ids="O{}".format)
def run(request):
    return lambda model, feeds: tw.compile(model, opt_level=request.param, log=False).run(feeds)


def chain(x, *nodes, **weights):
    return make_model(nodes, {"x": x}, weights), {"x": x}


WORKED_OUT = {
    "softmax in opset 11": (one_node("Softmax", np.zeros((2, 3, 4), f32), opset=11), np.full((2, 3, 4), f32(1 / 12))),
    "softmax in opset 13": (one_node("Softmax", np.zeros((2, 3, 4), f32), opset=13), np.full((2, 3, 4), f32(1 / 4))),
    "negative indices": (chain(np.int64([-1, -3, 0]), node("Gather", "c x"), c=f32([1, 2, 3, 4, 5])), f32([5, 3, 1])),
    "window edges": (
        one_node(
            "AveragePool",
            f32([[range(1, 10)]]),
            kernel_shape=[7],
            strides=[3],
            pads=[3, 3],
            ceil_mode=1,
            count_include_pad=1,
        ),
        f32([[[10 / 7, 4, 39 / 7, 4]]]),
    ),
    "an empty slice": (one_node("Slice", floats(10), [0], [5], [0], [-1]), f32([])),
    "cancellation": (
        one_node("LayerNormalization", f32([80000, 80001, 80002, 80003]), np.ones(4, f32)),
        f32([-1.3416, -0.4472, 0.4472, 1.3416]),
    ),
    "integer folding": (
        chain(X, node("Div", "a b"), a=[9007199254740993, -7], b=[1, 2]),
        np.int64([9007199254740993, -3]),
    ),
    "zero padding before a maximum": (
        chain(f32([[[-1, -2, -3]]]), node("Pad", "x c", "p"), node("MaxPool", "p", kernel_shape=[2]), c=[0, 0, 1] * 2),
        f32([[[0, -1, -2, 0]]]),
    ),
    "a view outlives its buffer": (
        chain(
            X,
            node("Add", "x quarter", "a"),
            node("Reshape", "a shape", "v"),
            node("Add", "x eighth", "b"),
            node("Add", "v b"),
            quarter=f32(0.25),
            eighth=f32(0.125),
            shape=[1, 2, 3],
        ),
        2 * X[None] + 0.375,
    ),
}


@pytest.mark.parametrize("name", WORKED_OUT)
def test_results_worked_out_on_paper(run, name):
    (model, feeds), expected = WORKED_OUT[name]
    assert_close(*run(model, feeds), expected, rtol=1e-4)


def test_one_channel_of_a_blocked_layout(run):
    nodes = node("Conv", "x w", "c", pads=[1] * 4), node("Slice", "c three six one three")
    case = chain(floats(1, 16, 6, 6), *nodes, w=floats(9, 16, 3, 3), three=[3], six=[6], one=[1])
    assert_close(*run(*case), *run_reference(*case), atol=1e-4)


def test_batch_norm_after_a_grouped_convolution(run):
    nodes = node("Conv", "x w", "c", group=2), node("BatchNormalization", "c scale bias mean variance")
    norm = dict(zip(("scale", "bias", "mean", "variance"), abs(floats(4, 6)) + 0.5))
    case = chain(floats(1, 4, 6, 8), *nodes, w=floats(6, 2, 3, 3), **norm)
    assert_close(*run(*case), *run_reference(*case), atol=1e-4)


def test_constants_keep_their_bits(run):
    for constant in (f32(1.23456789), np.float16(np.inf)):
        [y] = run(*one_node("Mul", np.ones(1, constant.dtype), constant))
        assert y.tobytes() == constant.tobytes()


def test_similar_names_stay_distinct(run):
    feeds = {"a.b": X, "a:b": 3 * X}
    assert_close(*run(make_model([node("Sub", "a.b a:b")], feeds), feeds), -2 * X)


@pytest.mark.parametrize(
    "options",
    [{"opt_level": 3}, {"threads": 0}, {"log": 5}, {"shapes": [(2, 3)]}, {"shapes": {"x": (-1, 3)}}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(tw.OptionError):
        tw.compile(dense("batch"), **options)


@pytest.mark.parametrize("source", [None, b"bytes", [], [X]], ids=["none", "bytes", "empty", "arrays"])
def test_what_is_no_source(source):
    with pytest.raises(tw.ModelError):
        tw.compile(source)


def test_dump_ir_writes_every_pass_and_kernel(tmp_path):
    tw.compile(dense(), dump_ir=tmp_path / "ir")
    graphs = sorted((tmp_path / "ir").glob("*.twir"))
    own = ["regroup_norms", "separate_pools", "skip_masked_keys"]
    names = [path.stem[3:] for path in graphs]
    assert names.pop(names.index("merge_projections") - 1) == "shrink_weights"
    assert names == ["imported", *passes_at(2)[:-2], *own, *passes_at(2)[-2:]]
    assert "fused(" in graphs[-1].read_text()
    kernel = {path.suffix: path.read_text() for path in (tmp_path / "ir" / "kernels").iterdir()}
    assert kernel.keys() == {".te", ".loops", ".ll", ".s"} and "ret" in kernel[".s"]


def test_a_warm_compile_generates_no_object_code(monkeypatch):
    tw.compile(dense())
    monkeypatch.setattr(CpuTarget, "compile", lambda *_: pytest.fail("the cache was missed"))
    assert_close(tw.compile(dense())(X), Y)


def test_a_damaged_code_cache_is_mended():
    tw.compile(dense())
    for damage in (lambda code: b"", lambda code: code[:-9], lambda code: code[:100] + bytes(len(code) - 100)):
        entries = list((cache_folder() / "kernels").iterdir())
        assert entries
        for entry in entries:
            entry.write_bytes(damage(entry.read_bytes()))
        assert_close(tw.compile(dense())(X), Y)


def test_a_code_cache_that_cannot_be_written():
    cache_folder().write_text("a file where the folder should be")
    assert_close(tw.compile(dense())(X), Y)


def test_symbols_that_share_a_name_are_distinct_dimensions():
    A = tw.te.placeholder((tw.te.var(), tw.te.var()), name="A")
    flat = tw.te.compute((A.shape[0] * A.shape[1],), lambda i: A[i // A.shape[1], i % A.shape[1]])
    model = tw.compile([A, flat])
    assert model.inputs[0].shape == ("n", "n_1")
    for shape in [(3, 5), (3, 0)]:
        a = np.arange(shape[0] * shape[1], dtype=np.float32).reshape(shape)
        np.testing.assert_array_equal(model(a), a.reshape(-1), strict=True)


def test_a_size_that_only_a_reduction_uses_is_refused():
    A, k = tw.te.placeholder((4,), name="A"), tw.te.reduce_axis((0, tw.te.var("steps")))
    with pytest.raises(tw.ModelError, match="steps does not follow"):
        tw.compile([A, tw.te.compute((4,), lambda i: tw.te.sum(A[i], axis=k))])


def test_a_reshape_of_one_element_after_a_product():
    b = tw.relay_like.GraphBuilder()
    x, y = b.input("x", (1, 8)), b.input("y", (1,))
    graph = b.finish(b.add(y, b.reshape(b.matmul(x, np.ones((8, 1), np.float32)), shape=(1,))))
    assert tw.compile(graph)(np.ones((1, 8), np.float32), np.ones(1, np.float32)).tolist() == [9]
