"""Reading and writing `.npy` and `.npz` files. Nothing is ever pickled or unpickled."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import FileError, OptionError, TilewrightError
from tilewright.files import PathLike, note_input, refuse_lfs_pointer, write_atomically


class StoredArray:
    """An array that stays in its file, and is read a few rows at a time, front to back."""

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


def read_arrays(path: PathLike, role: str) -> Array | dict[str, Array]:
    """The array in a `.npy` file, or those in an `.npz` file by name. `role` is what messages call the file."""

    def whole(array: StoredArray | Array) -> Array:
        return np.array(array[:] if isinstance(array, StoredArray) else array)

    with open_arrays(path, role) as found:
        return {name: whole(array) for name, array in found.items()} if isinstance(found, dict) else whole(found)


@contextmanager
def open_arrays(path: PathLike, role: str) -> Iterator[StoredArray | Array | dict[str, StoredArray | Array]]:
    """As `read_arrays`, for arrays that may not fit in memory."""
    note_input(path, role)
    with ExitStack() as stack:
        with _reading(name := os.fspath(path)):
            file = stack.enter_context(open(path, "rb"))
            found: StoredArray | Array | dict[str, StoredArray | Array]
            if (start := file.peek()).startswith(np.lib.format.MAGIC_PREFIX):
                found = _open_array(file, os.fstat(file.fileno()).st_size, name, stack)
            elif start.startswith(b"PK"):
                archive, found = stack.enter_context(zipfile.ZipFile(file)), {}
                for member in archive.infolist():
                    key, content = member.filename.removesuffix(".npy"), stack.enter_context(archive.open(member))
                    found[key] = _open_array(content, member.file_size, f"the array {key!r} in {name}", stack)
            else:
                refuse_lfs_pointer(start, ValueError)
                raise ValueError("it is not a .npy or .npz file")
        yield found


def _open_array(file: IO[bytes], size: int, where: str, stack: ExitStack) -> StoredArray | Array:
    with _reading(where):
        is_old = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError(
                "it is pickled, and loading a pickle can run code. "
                "NumPy pickles samples that differ in shape; tw.quantize takes those as a list"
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


def check_format(path: Path, count: int) -> None:
    """Refuse a file name whose format cannot hold `count` arrays."""
    if path.suffix.lower() not in (".npy", ".npz"):
        raise OptionError(f"outputs are saved as .npz, or as .npy if there is one, so not as {path}")
    if path.suffix.lower() == ".npy" and count != 1:
        raise OptionError(f"a .npy file holds one array, but there are {count} outputs; use {path.with_suffix('.npz')}")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    check_format(path, len(arrays))
    with write_atomically(path) as file:
        if path.suffix.lower() == ".npy":
            [array] = arrays.values()
            np.lib.format.write_array(file, array, allow_pickle=False)
            return
        # np.savez takes the names as keywords, and so cannot save an output that is called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
