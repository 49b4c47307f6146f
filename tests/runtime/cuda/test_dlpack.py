"""Tensors that stay on the GPU."""

import gc
import weakref

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.cuda.programs import scale, two_layers
from tests.runtime.cuda.tensors import Foreign, Tensor, place_of
from tests.small_models import X, Y, dense
from tilewright.dtypes import to_numpy
from tilewright.relay_like import GraphBuilder
from tilewright.runtime.cuda.driver import open_gpu
from tilewright.runtime.device import Memory


class AsHost:
    """The stand-in's memory is the host's, so other libraries can read a capsule once it says so."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, *, max_version=None, **_):
        capsule = self.array.__dlpack__(stream=1, max_version=max_version)
        place = place_of(capsule, max_version)
        assert list(place) == [2, 0]
        place[0] = 1
        return capsule


@pytest.mark.parametrize("old", [False, True])
def test_arrays_go_in_and_come_out_with_no_copy(stand_in, old):
    graph, x, expected = two_layers()
    model = tw.compile(graph, "cuda", opt_level=0)
    model(x)
    stand_in.uploaded.clear()
    stand_in.calls.clear()
    inputs = [Foreign(stand_in, factor * x, old=old) for factor in range(3)]
    outputs = [model(each) for each in inputs]
    assert stand_in.uploaded == [] and "cuGraphInstantiate" not in stand_in.calls
    assert stand_in.calls.count("cuGraphExecKernelNodeSetParams") >= 6
    for factor, output in enumerate(outputs):
        np.testing.assert_array_equal(output.numpy(), factor * expected, strict=True)
    np.testing.assert_array_equal(model(x), expected, strict=True)


def test_an_output_feeds_another_model_beside_a_host_array(stand_in):
    b = GraphBuilder()
    add = tw.compile(b.finish({"sum": b.add(b.input("a", Y.shape), b.input("b", Y.shape))}), "cuda")
    found = add(tw.compile(dense("rows"), "cuda")(Foreign(stand_in, X)), Y)
    np.testing.assert_array_equal(found.numpy(), 2 * Y, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "uint8", "bool"])
def test_pytorch_reads_an_output_and_keeps_its_memory_alive(stand_in, dtype):
    torch = pytest.importorskip("torch")
    b = GraphBuilder()
    output = tw.compile(b.finish({"y": b.cast(b.input("x", Y.shape), dtype=dtype)}), "cuda")(Foreign(stand_in, Y))
    address, tensor = output.address, torch.from_dlpack(AsHost(output))
    memory = weakref.ref(output._owner)
    del output
    assert tensor.dtype == getattr(torch, dtype) and tensor.data_ptr() == address and address in stand_in.memory
    np.testing.assert_array_equal(tensor.float().numpy(), Y.astype(to_numpy(dtype)).astype("float32"))
    del tensor
    assert memory() is None and address in stand_in.memory, "work of PyTorch's may still read it"
    Memory(open_gpu(), 1 << 20)
    assert address not in stand_in.memory or stand_in.memory[address] == 1 << 20


def test_an_output_is_not_exported_to_another_device(stand_in):
    with pytest.raises(BufferError, match="numpy"):
        tw.compile(dense(), "cuda")(Foreign(stand_in, X)).__dlpack__(dl_device=(1, 0))


def test_an_input_is_given_back(stand_in):
    model, x = tw.compile(dense(), "cuda"), Foreign(stand_in, X)
    model(x)
    view = weakref.ref(x._view)
    del x
    gc.collect(1)
    assert view() is None


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (X.T.copy(), {"view": np.transpose}, "must be contiguous"),
        (np.zeros(7, "float32"), {"view": lambda a: a[1:].reshape(2, 3)}, "multiple of 16 bytes"),
        (X.astype("float64"), {}, "has dtype float64, but must be float32"),
        (X[:1], {}, r"has shape \(1, 3\)"),
        (X, {"ordinal": 1}, "is on GPU 1"),
    ],
)
def test_an_unfit_array_is_refused(stand_in, values, options, message):
    with pytest.raises(tw.InputError, match=f"input 'x' .*{message}"):
        tw.compile(dense(), "cuda")(Foreign(stand_in, values, **options))


def test_the_emulator_takes_no_array_from_a_gpu(stand_in):
    with pytest.raises(tw.InputError, match="is on a GPU, but this code is for the emulator"):
        tw.compile(dense(), "cuda:sm_80,emulate=true")(Foreign(stand_in, X))


def test_a_kernel_writes_in_place(stand_in):
    kernel, values = tw.build(*scale(8), "cuda"), np.arange(8, dtype="float32")
    x, y = Foreign(stand_in, values), Foreign(stand_in, 0 * values)
    kernel(x, y)
    np.testing.assert_array_equal(y.numpy(), 2 * values)
    with pytest.raises(tw.InputError, match="overlaps"):
        kernel(x, x)
    with pytest.raises(tw.InputError, match="read-only"):
        kernel(x, Foreign(stand_in, values, lambda array: np.broadcast_to(array, (8,))))


def test_tensors_in_give_tensors_out_whatever_their_layout(stand_in, request):
    models = [tw.compile(dense(), "cuda") for _ in range(3)]
    request.getfixturevalue("fake_torch")
    shifted = Tensor(stand_in, np.float32([0, *X.flat]), lambda array: array[1:].reshape(2, 3))
    for model, x in zip(models, (Tensor(stand_in, X), Tensor(stand_in, X.T.copy(), np.transpose), shifted)):
        y = model(x)
        assert isinstance(y, Tensor)
        np.testing.assert_array_equal(y.numpy(), Y, strict=True)


@pytest.mark.gpu
def test_pytorch_tensors_of_any_layout(torch):
    model, x = tw.compile(dense(), "cuda"), torch.tensor(X, device="cuda")
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(2, 3)
    for each in (x, x.T.contiguous().T, shifted, x.clone().requires_grad_()):
        torch.testing.assert_close(model(each), torch.tensor(Y, device="cuda"), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_call_waits_for_pytorchs_stream(torch):
    model, values = tw.compile(dense(), "cuda"), torch.tensor(X, device="cuda")
    model(values)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            x = torch.zeros_like(values)
            torch.cuda._sleep(200_000_000)
            x.copy_(values)
            np.testing.assert_array_equal(model(x).cpu().numpy(), Y)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_writes_a_pytorch_tensor(torch, dtype):
    x = torch.arange(100, device="cuda").to(getattr(torch, dtype))
    tw.build(*scale(100, dtype), "cuda")(x, y := torch.empty_like(x))
    torch.testing.assert_close(y, 2 * x, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries(gpu, library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arrays = pytest.importorskip(library)
    if (x := arrays.asarray(X)).__dlpack_device__()[0] != 2:
        pytest.skip(f"{library} is built without CUDA")
    found = arrays.from_dlpack(tw.compile(dense(), "cuda")(x))
    assert found.__dlpack_device__()[0] == 2 and found.tolist() == Y.tolist()
