"""Other libraries' arrays on the stand-in's GPU."""

import ctypes
from types import SimpleNamespace

import numpy as np

from tilewright.runtime.cuda.driver import open_gpu

_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def place_of(capsule, versioned):
    """The device's type and number in a capsule, at the offsets that dlpack.h gives them."""
    start = _pointer(capsule, b"dltensor_versioned") + 32 if versioned else _pointer(capsule, b"dltensor")
    return (ctypes.c_int32 * 2).from_address(start + 8)


class Foreign:
    """Another library's array. Its values arrive late, and only work on a stream that was made to wait sees them."""

    def __init__(self, stand_in, values, view=lambda array: array, *, ordinal=0, old=False):
        self._stand_in, self._ordinal, self._old, self._values = stand_in, ordinal, old, values
        self.memory = SimpleNamespace(address=int(stand_in.cuMemAlloc(values.nbytes)))
        data = (self.memory.address, False)
        self._view = view(np.asarray(SimpleNamespace(__array_interface__={**values.__array_interface__, "data": data})))
        self.shape = self._view.shape

    def __dlpack_device__(self):
        return 2, self._ordinal

    def __dlpack__(self, *, stream, **options):
        if self._old and options:
            raise TypeError("unexpected keyword")
        memory, values = self.memory, self._values
        self._stand_in.enqueue(stream, lambda: self._stand_in.emulator.upload(memory.address, values))
        capsule = self._view.__dlpack__(**options)
        place_of(capsule, options)[:] = self.__dlpack_device__()
        return capsule

    def numpy(self):
        open_gpu().download(found := np.empty_like(self._values), self.memory.address)
        return found


class Tensor(Foreign):
    """As much of a CUDA tensor as the runtime uses. PyTorch's own are tested on a GPU."""

    is_cuda, device = True, "cuda:0"

    @property
    def dtype(self):
        return self._values.dtype.name

    def on_device(self):
        """What it holds now, without waiting for anything."""
        return self._view.copy()

    def cpu(self):
        return self

    def detach(self):
        return self

    resolve_neg = detach

    def contiguous(self):
        return self if self._view.flags.c_contiguous else self.clone()

    def clone(self):
        return Tensor(self._stand_in, self._values.ravel()[self._positions()])

    def data_ptr(self):
        return self._view.ctypes.data

    def new_empty(self, shape, dtype):
        return Tensor(self._stand_in, np.zeros(shape, dtype))

    def _positions(self):
        offsets = np.tensordot(self._view.strides, np.indices(self.shape), 1) + self.data_ptr() - self.memory.address
        return offsets // self._values.itemsize
