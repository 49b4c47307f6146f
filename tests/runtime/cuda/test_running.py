"""What holds on every device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.cuda.programs import lookup, scale, tiled_product, two_layers
from tests.small_models import WEIGHTS, X, Y, check_state_on_a_device, dense
from tilewright import te
from tilewright.dtypes import to_numpy
from tilewright.relay_like import GraphBuilder
from tilewright.tools.doctor.resnet import IMAGE_SHAPE, forward, seeded_resnet18, to_graph
from tilewright.tools.profile.bench import measure_latency
from tilewright.tools.profile.kernels import profile


def test_numpy_in_gives_new_numpy_arrays_out(target):
    model = tw.compile(dense(), target, log=False)
    first, second = model(X), model(np.asfortranarray(2 * X))
    np.testing.assert_array_equal(first, Y, strict=True)
    np.testing.assert_array_equal(second, 2 * Y, strict=True)


def test_kernels_run_in_order_through_the_arena(target):
    graph, x, expected = two_layers()
    model = tw.compile(graph, target, log=False, opt_level=0)
    assert model.report.kernels > 2
    np.testing.assert_array_equal(model(x), expected, strict=True)


def test_a_saved_model_runs(target, tmp_path):
    graph, x, expected = two_layers()
    tw.compile(graph, target, log=False).save(tmp_path / "m.twm")
    np.testing.assert_array_equal(tw.load(tmp_path / "m.twm")(x), expected, strict=True)


def test_open_dimensions_are_compiled_for_each_call(target):
    model = tw.compile(dense("rows"), target, log=False)
    for rows in (2, 1, 0):
        np.testing.assert_array_equal(model(X[:rows]), Y[:rows], strict=True)


def test_state_stays_on_the_device_and_is_saved(target, tmp_path):
    check_state_on_a_device(target, tmp_path)


def test_an_input_that_is_an_output_is_copied(target):
    b = GraphBuilder()
    x = b.input("x", (2, 3))
    same, positive = tw.compile(b.finish({"same": x, "positive": b.relu(x)}), target, log=False)(X)
    np.testing.assert_array_equal(same, X, strict=True)
    np.testing.assert_array_equal(positive, np.maximum(X, 0), strict=True)


def test_an_index_out_of_range_is_the_error_that_the_cpu_gives(target):
    errors = []
    for model in (tw.compile(lookup(), each, log=False, opt_level=0) for each in ("cpu", target)):
        with pytest.raises(tw.ExecutionError, match=r"is out of range for axis 0 of size 3 .* 'rows'") as caught:
            model(WEIGHTS, np.int64([0, 3]))
        errors.append(str(caught.value))
        np.testing.assert_array_equal(model(WEIGHTS, np.int64([2, -3])), np.maximum(WEIGHTS[[2, 0]], 0))
    assert errors[0] == errors[1]


def test_calls_from_several_threads_do_not_mix(target):
    graph, x, expected = two_layers()
    model = tw.compile(graph, target, log=False)
    with ThreadPoolExecutor(4) as pool:
        for factor, found in enumerate(pool.map(lambda factor: model(factor * x), range(12))):
            np.testing.assert_array_equal(found, factor * expected)


def test_a_kernel_writes_its_output_whatever_the_strides(target):
    x, wide = np.arange(100, dtype="float32"), np.zeros((100, 2), "float32")
    tw.build(*scale(100), target)(x[::-1], wide[:, 1])
    np.testing.assert_array_equal(wide, np.stack([0 * x, 2 * x[::-1]], axis=1))


def test_a_kernel_checks_its_arguments(target):
    kernel, x = tw.build(*scale(100), target), np.zeros(100, "float32")
    with pytest.raises(tw.InputError, match="cannot have shape"):
        kernel(x[:99], x.copy())
    with pytest.raises(tw.InputError, match="overlaps"):
        kernel(x, x)


def test_a_kernel_may_use_more_than_48_kib_of_shared_memory(target):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype("float32") for shape in ((8, 1920), (1920, 8)))
    c = np.empty((8, 8), "float32")
    tw.build(*tiled_product(8, 1920), target)(a, b, c)
    np.testing.assert_array_equal(c, a @ b)


def test_timings_name_their_device(target):
    graph, x, _ = two_layers()
    model = tw.compile(graph, target, log=False)
    latency, parts = measure_latency(model, {"x": x}, 0, runs=3), profile(model, {"x": x}, 0, runs=3)
    assert (latency.device == "emulator") == ("emulate" in target) and parts.device == latency.device
    assert latency.runs == 3 and 0 < latency.min <= latency.median < 1
    assert len(parts.kernels) == model.report.kernels and all(0 < kernel.seconds < 1 for kernel in parts.kernels)
    assert parts.roofline is None


def test_a_kernel_that_is_timed_on_the_emulator_says_so(target, recwarn):
    x, y = np.ones((2, 100), "float32")
    assert 0 < tw.build(*scale(100), target).time(x, y, seconds=0.01) < 1
    assert any("emulator" in str(warning.message) for warning in recwarn) == ("emulate" in target)


def test_the_emulator_is_not_tuned_on(tmp_path):
    with pytest.raises(tw.TargetError, match="emulat"):
        tw.tune(dense(), "cuda:sm_80,emulate=true", trials=2, log=tmp_path / "log.db", progress=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("shape", [(333, 444, 555), (512, 256, 1024)], ids=str)
def test_products_on_a_gpu(gpu, dtype, shape):
    """Sums of small integers are exact in any order."""
    (m, n, depth), rng, wide = shape, np.random.default_rng(0), "int32" if dtype == "int8" else "float32"
    A, B, k = te.placeholder((m, depth), dtype, "A"), te.placeholder((depth, n), dtype, "B"), te.reduce_axis((0, depth))
    C = te.compute((m, n), lambda i, j: te.sum(A[i, k].astype(wide) * B[k, j].astype(wide), axis=k), name="C")
    a, b = (rng.integers(-4, 5, each.shape).astype("float32") for each in (A, B))
    found = tw.compile([A, B, C], "cuda", log=False)(*(each.astype(to_numpy(dtype)) for each in (a, b)))
    np.testing.assert_array_equal(found, (a @ b).astype(wide), strict=True)


@pytest.mark.gpu
def test_resnet18_on_a_gpu(gpu):
    rng = np.random.default_rng(0)
    network, image = seeded_resnet18(rng), rng.standard_normal(IMAGE_SHAPE, np.float32)
    expected = forward(network, image)
    found = tw.compile(to_graph(network), "cuda", log=False)(image)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_ctrl_c_while_state_is_freed_leaves_no_address_to_free_again(monkeypatch):
    b = GraphBuilder()
    total = b.add(b.input("x", (4,)), b.input("kept", (4,)))
    graph, x = b.finish({"y": b.neg(total), "next": total}), np.ones(4, np.float32)
    model = tw.compile(graph, "cuda:sm_80,emulate=true", state={"kept": "next"}, log=False)
    model(x)
    freed = []

    def interrupted_once(address):
        freed.append(address)
        if len(freed) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(model._state._home[0].kernels.device, "free", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        model.reset()
    assert [model(x)[0], model(x)[0]] == [-1, -2]
    assert len(freed) == len(set(freed))
