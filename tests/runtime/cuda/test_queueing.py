"""Calls with PyTorch's GPU tensors go on its stream. The stand-in runs nothing until something waits for it."""

import gc

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.cuda.programs import two_layers
from tests.runtime.cuda.tensors import Tensor
from tests.small_models import X, Y, dense
from tilewright.relay_like import GraphBuilder


def looking_up():
    b = GraphBuilder()
    return b.finish({"rows": b.gather(Y, b.input("at", (3,), "int64"), axis=0)})


def chain(length):
    b = GraphBuilder()
    x = b.input("x", X.shape)
    for _ in range(length):
        x = b.add(x, x)
    return b.finish({"y": x})


def late(stand_in, torch, values):
    """A tensor that work on the current stream has yet to write."""
    tensor = Tensor(stand_in, np.zeros_like(values))
    stand_in.enqueue(torch.current, lambda: stand_in.emulator.upload(tensor.data_ptr(), values))
    return tensor


@pytest.mark.parametrize("length", [1, 5])
def test_a_call_waits_for_nothing_and_calls_on_any_streams_keep_their_order(stand_in, monkeypatch, request, length):
    model = tw.compile(chain(length), "cuda", opt_level=0)
    torch = request.getfixturevalue("fake_torch")
    model(Tensor(stand_in, X))
    stand_in.calls.clear()
    inputs, outputs = [], []
    for factor in range(4):
        torch.current = torch.streams[factor // 2]
        inputs.append(late(stand_in, torch, factor * X))
        outputs.append(model(inputs[-1]))
    assert not [name for name in stand_in.calls if "Synchronize" in name or "Memcpy" in name]
    np.testing.assert_array_equal(model(X), X * 2**length)
    for factor, output in enumerate(outputs):
        np.testing.assert_array_equal(output.on_device(), factor * X * 2**length)


def test_a_model_with_a_check_waits_and_raises(stand_in, request):
    model = tw.compile(looking_up(), "cuda")
    torch = request.getfixturevalue("fake_torch")
    model(Tensor(stand_in, np.int64([0, 0, 0])))
    with pytest.raises(tw.ExecutionError, match="out of range"):
        model(late(stand_in, torch, np.int64([0, 7, 0])))
    np.testing.assert_array_equal(model(late(stand_in, torch, np.int64([1, 0, -1]))).on_device(), Y[[1, 0, -1]])


def test_a_capture_records_the_launches_and_survives_a_finalizer(stand_in, request):
    model, other, checking = (tw.compile(x, "cuda", opt_level=0) for x in (chain(5), dense(), looking_up()))
    torch = request.getfixturevalue("fake_torch")
    x, at = Tensor(stand_in, X), Tensor(stand_in, np.int64([0, 0, 0]))
    model(x), other(x), checking(at)
    stream = stand_in.objects[torch.current]
    stream.captured = []
    del other
    gc.collect()
    with pytest.raises(tw.UnsupportedError, match="being captured"):
        checking(at)
    y = model(x)
    launches, stream.captured = stream.captured, None
    stand_in.emulator.upload(x.data_ptr(), 3 * X)
    for launch in launches:
        launch()
    np.testing.assert_array_equal(y.on_device(), 96 * X)


def test_a_model_is_freed_only_after_its_queued_work(stand_in, request):
    graph, x, expected = two_layers()
    model = tw.compile(graph, "cuda", opt_level=0)
    torch = request.getfixturevalue("fake_torch")
    model(Tensor(stand_in, x))
    y = model(late(stand_in, torch, x))
    del model
    gc.collect()
    np.testing.assert_array_equal(y.numpy(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 5])
def test_pytorch_captures_calls_and_they_return_before_they_run(torch, length):
    model, other = tw.compile(chain(length), "cuda", opt_level=0), tw.compile(dense(), "cuda")
    x = torch.tensor(X, device="cuda")
    model(x), other(x)
    torch.cuda._sleep(500_000_000)
    y = model(x)
    assert not torch.cuda.current_stream().query()
    with torch.cuda.stream(torch.cuda.Stream()):
        np.testing.assert_array_equal(model(torch.tensor(2 * X, device="cuda")).cpu(), X * 2 ** (length + 1))
    np.testing.assert_array_equal(y.cpu(), X * 2**length)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del other
        gc.collect()
        y = model(x)
    x.mul_(3)
    graph.replay()
    np.testing.assert_array_equal(y.cpu(), 3 * X * 2**length)


@pytest.mark.gpu
def test_a_model_gives_its_memory_back(torch):
    b = GraphBuilder()
    x = torch.ones(8192, device="cuda")
    model = tw.compile(b.finish({"y": b.matmul(b.input("x", (8192,)), np.ones((8192, 32768), "float32"))}), "cuda")
    assert model(x)[0] == model(x)[0] == 8192
    before = torch.cuda.mem_get_info()[0]
    del model
    gc.collect()
    torch.cuda.synchronize()
    assert torch.cuda.mem_get_info()[0] - before > 1 << 29


def growing():
    b = GraphBuilder()
    longer = b.concat(b.input("seen", ("past", 3)), b.input("x", ("new", 3)), axis=0)
    return tw.compile(
        b.finish({"sum": b.reduce_sum(longer, axes=(0,)), "longer": longer}), "cuda", state={"seen": "longer"}
    )


def test_a_model_with_dynamic_shapes_and_state_is_queued_too(stand_in, request):
    model, rows = growing(), np.arange(21, dtype="float32").reshape(7, 3)
    torch = request.getfixturevalue("fake_torch")
    model(late(stand_in, torch, rows[:4]))
    stand_in.calls.clear()
    sums = [model(late(stand_in, torch, part)) for part in (rows[4:5], rows[5:])]
    assert not [name for name in stand_in.calls if "Synchronize" in name or "Memcpy" in name]
    np.testing.assert_array_equal([x.numpy() for x in sums], [rows[:5].sum(0), rows.sum(0)])
    np.testing.assert_array_equal(model.state["seen"], rows)


@pytest.mark.gpu
def test_pytorchs_tensors_with_state_and_with_sizes_that_values_decide(torch):
    from benchmarks.gpu_cases import Applied

    model, rows = growing(), torch.arange(900.0, device="cuda").reshape(-1, 3)
    sums = [model(part) for part in rows.split(20)]
    assert torch.equal(torch.stack(sums), rows.cumsum(0)[19::20])
    selecting = tw.compile(Applied(lambda x: x[x % 7 == 0] * 2), "cuda", example_inputs=rows.cpu())
    for x in (rows, rows + 0.5, rows * 7):
        assert torch.equal(selecting(x), x[x % 7 == 0] * 2)
