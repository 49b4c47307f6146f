"""Calibration: the ways that data may be given, the ranges that it yields, and the memory that it takes."""

import tracemalloc

import numpy as np
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.frontends.onnx_models import floats, make_model, node, parse
from tilewright.autotune.calibration import Calibration
from tilewright.runtime.ports import Port

X = floats(10, 6)
IMAGE, TOKENS = Port("x", ("n", 6), "float32"), Port("ids", ("n", "length"), "int64")


def batches(data, *ports):
    return list(Calibration(data, ports).first())


def input_range(data, **options):
    model = make_model([node("Conv", "x w")], {"x": data[:50, None]}, {"w": floats(2, 1, 1)})
    graph = tw.quantize(model, data[:, None], progress=False, **options).model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    [(scale, zero)] = [[constants[name].item() for name in each.input[1:]] for each in graph.node if "x" in each.input]
    return (-128 - zero) * scale, (127 - zero) * scale


def skewed(seed):
    rng = np.random.default_rng(seed)
    return (rng.laplace(size=(2000, 100)) + rng.exponential(size=(2000, 100)) ** 2 / 4).astype("float32")


@pytest.mark.parametrize(
    "data", [skewed(0), np.abs(skewed(0)) + 5, -np.abs(skewed(0))], ids=["mixed", "above", "below"]
)
def test_minmax_spans_the_data_and_zero(data):
    low, high = min(data.min().item(), 0), max(data.max().item(), 0)
    assert input_range(data) == pytest.approx((low, high), abs=(high - low) / 255 / 2)


@pytest.mark.parametrize(
    "percentile", [pytest.param(90, marks=pytest.mark.full), pytest.param(99.9, marks=pytest.mark.full), None, 100]
)
def test_percentiles_are_numpys_even_with_a_late_and_huge_outlier(percentile):
    data = skewed(1)
    data[-1, -1] = 1e9
    low, high = np.percentile(data, [100 - (percentile or 99.99), percentile or 99.99])
    found = input_range(data, method="percentile", percentile=percentile)
    assert found == pytest.approx((low, high), abs=(high - low) / 128)


def test_a_percentile_does_not_wipe_out_a_sparse_tensor():
    data = np.zeros((50, 100), "float32")
    data[0, 0] = 7
    assert input_range(data, method="percentile", percentile=99) == pytest.approx((0, 7))


@pytest.mark.parametrize("floor", [-np.inf, 0])
def test_mse_is_as_good_as_a_search_over_the_data_itself(floor):
    data = np.maximum(np.random.default_rng(2).laplace(size=(2000, 100)), floor).astype("float32")

    def error(low, high):
        step = (high - low) / 255
        return np.mean((np.rint(data / step).clip(round(low / step), round(low / step) + 255) * step - data) ** 2)

    shares = np.linspace(0.5, 1, 11)
    best = min(error(data.min() * a, data.max() * b) for a in shares for b in shares)
    assert error(*input_range(data, method="mse")) < 1.01 * best < error(data.min(), data.max())


def saved(save, name, **arrays):
    def write(folder):
        save(folder / name, **arrays)
        return folder / name

    return write


def refilled_buffer(folder):
    buffer = np.empty(6, "float32")
    for row in X:
        buffer[:] = row
        yield buffer


FORMS = {
    "array": lambda _: X,
    "dict with labels": lambda _: {"labels": np.arange(10), "x": X},
    "another name": lambda _: {"images": X},
    "float64": lambda _: X.astype("float64"),
    "whole batches": lambda _: X[:, None],
    "list of samples": lambda _: list(X),
    "list of dicts": lambda _: [{"x": X[:3]}, {"x": X[3:]}],
    "list of tuples": lambda _: [(X[:3],), (X[3:],)],
    "generator": refilled_buffer,
    "npy": saved(np.save, "d.npy", arr=X),
    "npz": saved(np.savez, "d.npz", arr_0=X),
    "compressed": saved(np.savez_compressed, "d.npz", x=X.astype(">f8")),
    "fortran": saved(np.savez_compressed, "d.npz", x=np.asfortranarray(X)),
    "list of files": lambda to: [saved(np.save, f"{n}.npy", arr=X[n : n + 5])(to) for n in (0, 5)],
}


@pytest.mark.parametrize("first", [1, "n"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_samples_twice(form, first, tmp_path):
    data = Calibration(FORMS[form](tmp_path), [Port("x", (first, 6), "float32")])
    np.testing.assert_array_equal(np.concatenate([batch["x"].copy() for batch in data.first()]), X, strict=True)
    again = np.concatenate([batch["x"] for batch in data.again()])
    assert sorted(again.tolist()) == sorted(X.tolist())


def test_a_fixed_batch_is_filled_up_with_repeats():
    found = np.stack([batch["x"] for batch in batches(X, Port("x", (4, 6), "float32"))])
    np.testing.assert_array_equal(found, X[[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 8, 9]]])


def test_inputs_go_by_position_and_may_be_scalars(tmp_path):
    np.savez(tmp_path / "d.npz", X, np.arange(10, dtype="uint8"))
    last = batches(tmp_path / "d.npz", IMAGE, Port("step", (), "int64"))[-1]
    np.testing.assert_array_equal(last["step"], np.int64(9), strict=True)
    np.testing.assert_array_equal(last["x"], X[9:])


def test_a_data_loader_is_an_iterable_of_batches():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.from_numpy(X)), batch_size=4)
    assert [batch["x"].shape for batch in batches(loader, IMAGE)] == [(4, 6), (4, 6), (2, 6)]


def test_sequences_may_differ_in_length():
    model = parse("""g (int64[1, T] ids) => (float[1, T, 1] y, int64[1, 1, 1] best)
        <float[3, 2] table = {1, 2, -3, 4, 5, 0}, float[2, 1] w = {1, 0.5}> {
            rows = Gather (table, ids)
            y = MatMul (rows, w)
            best = ArgMax <axis = 1> (y)
        }""")
    result = tw.quantize(model, (np.int32(ids) for ids in ([0, 1], [2, 1, 0])), progress=False)
    assert result.batches == 2 and result.output_errors["best"] == 0 < result.output_errors["y"] < 0.01


def spoilt(value):
    data = X.astype("float64")
    data[7, 2] = value
    return data


@pytest.mark.parametrize(
    ("data", "ports", "message"),
    [
        ([], [IMAGE], "data is empty; the model takes x"),
        (X[:0], [IMAGE], "input 'x' is empty"),
        (np.zeros((3, 0), "int64"), [TOKENS], "every sample of 'ids' is empty"),
        ({}, [IMAGE], "input 'x' is missing"),
        (None, [IMAGE], "not a NoneType"),
        (X.T, [IMAGE], r"input 'x' has shape \(6, 10\), but the model takes x: float32\[n, 6\]"),
        (X[None, None], [IMAGE], r"input 'x' has shape \(1, 1, 10, 6\)"),
        (X.astype("uint8"), [IMAGE], "input 'x' has dtype uint8"),
        (X.astype(object), [IMAGE], "input 'x' has dtype object"),
        (X, [TOKENS], "input 'ids' has dtype float32"),
        (np.full((2, 2), 2**63, "uint64"), [TOKENS], "input 'ids' has a number beyond int64 in row 0"),
        *[(spoilt(value), [IMAGE], "input 'x' has NaN.* in row 7") for value in (np.nan, -np.inf, 1e300)],
        ([X, X.T], [IMAGE], "item 1 of the calibration data: input 'x'"),
        ({"x": X.tolist()}, [IMAGE], "input 'x' must be an array, not a list"),
        ([(X, X)], [IMAGE], "it has 2 arrays, but the model takes x"),
        ({"x": X, "idz": X}, [IMAGE, TOKENS], "no input 'idz', and input 'ids' is missing"),
        ({"x": X, "ids": np.ones((9, 4), "int64")}, [IMAGE, TOKENS], "10 for 'x', 9 for 'ids'"),
    ],
)
def test_bad_data_is_refused_by_name(data, ports, message):
    with pytest.raises(tw.InputError, match=message):
        batches(data, *ports)


def test_bad_files_are_refused(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=X.astype(object))
    np.save(tmp_path / "short.npy", X)
    (tmp_path / "short.npy").write_bytes((tmp_path / "short.npy").read_bytes()[:-1])
    np.savez(tmp_path / "flipped.npz", x=floats(2000, 6))
    content = bytearray((tmp_path / "flipped.npz").read_bytes())
    (tmp_path / "cut.npz").write_bytes(content[:1000])
    content[len(content) // 2 // 4 * 4 + 1] ^= 1
    (tmp_path / "flipped.npz").write_bytes(content)
    (tmp_path / "text.npz").write_text("1, 2, 3")
    (tmp_path / "pointer.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, message in {
        "pointer.npz": "git lfs pull",
        "pickled.npz": "array 'x'.*pickled",
        "short.npy": "truncated",
        "flipped.npz": "array 'x'.*CRC",
        "cut.npz": "cut.npz",
        "text.npz": "not a .npy or .npz file",
        "absent.npz": "No such file",
    }.items():
        with pytest.raises(tw.FileError, match=message):
            batches(tmp_path / name, IMAGE)


@pytest.mark.parametrize("form", ["npz", pytest.param("generator", marks=pytest.mark.full)])
def test_memory_does_not_grow_with_the_data(form, tmp_path):
    sample = floats(1, 4096)
    model = make_model([node("MatMul", "x w")], {"x": sample}, {"w": floats(4096, 2)})

    def peak(count):
        data = (sample * n for n in range(count))
        if form == "npz":
            np.savez(data := tmp_path / "d.npz", x=sample.repeat(count, 0))
        tracemalloc.start()
        try:
            assert tw.quantize(model, data, method="percentile", progress=False).batches == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    tw.quantize(model, sample, progress=False)  # Imports are not to count.
    small, large = peak(40), peak(800)
    assert large - small < 0.03 * 760 * sample.nbytes
