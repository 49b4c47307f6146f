"""Arrays in `.npy` and `.npz` files, read a few rows at a time. Nothing is ever unpickled."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import FileError, TilewrightError
from tilewright.files import PathLike, note_input


class StoredArray:
    """Stands in for an array that is sliced along its first axis, front to back."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], where: str) -> None:
        self._file, self._start, self._where = file, file.tell(), where
        self.shape, self.dtype = shape, dtype

    def __getitem__(self, rows: slice) -> Array:
        first, end, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with _reading(self._where):
            self._file.seek(self._start + first * row_bytes)
            data = self._file.read((end - first) * row_bytes)
            return np.frombuffer(data, self.dtype).reshape(end - first, *self.shape[1:])


@contextmanager
def open_arrays(path: PathLike) -> Iterator[dict[str, StoredArray | Array]]:
    """The arrays by name. That of a `.npy` file is called `arr_0`, as `np.savez` would call it."""
    name = os.fspath(path)
    note_input(path, "the calibration data")
    with ExitStack() as stack:
        with _reading(name):
            file = stack.enter_context(open(path, "rb"))
            start = file.read(len(np.lib.format.MAGIC_PREFIX))
            file.seek(0)
            if start == np.lib.format.MAGIC_PREFIX:
                arrays = {"arr_0": _open_array(file, os.fstat(file.fileno()).st_size, name, stack)}
            elif start.startswith(b"PK"):
                archive, arrays = stack.enter_context(zipfile.ZipFile(file)), {}
                for member in archive.infolist():
                    key, content = member.filename.removesuffix(".npy"), stack.enter_context(archive.open(member))
                    arrays[key] = _open_array(content, member.file_size, f"the array {key!r} in {name}", stack)
            else:
                raise ValueError("it is not a .npy or .npz file")
        yield arrays


def _open_array(file: IO[bytes], size: int, where: str, stack: ExitStack) -> StoredArray | Array:
    with _reading(where):
        is_old = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError(
                "it is pickled, and loading a pickle can run code. "
                "If its samples differ in shape, give them to tw.quantize as a list"
            )
        if min(shape, default=0) < 0 or file.tell() + math.prod(shape) * dtype.itemsize > size:
            raise ValueError(f"it is too short for its shape {shape}, and may be truncated")
        if not shape:
            return np.frombuffer(file.read(dtype.itemsize), dtype).reshape(())
        if not by_columns or not math.prod(shape):
            return StoredArray(file, shape, dtype, where)
        # In Fortran order each row is spread over the whole array, which a compressed stream cannot serve.
        spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, spool)
        spool.flush()
        return np.memmap(spool, dtype, "r", shape=shape, order="F")


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except TilewrightError:
        raise
    except Exception as error:  # Damage surfaces as whatever the ZIP, zlib or header parser raises.
        raise FileError(f"cannot read {where}: {getattr(error, 'strerror', None) or error}") from None
