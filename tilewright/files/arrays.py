"""Reading and writing `.npy` and `.npz` files. Nothing is ever pickled or unpickled."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import FileError, OptionError
from tilewright.files import note_input, write_atomically

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK"


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array in a `.npy` file, or those in an `.npz` file by name."""
    note_input(path, "an input")
    try:
        with open(path, "rb") as file:
            start = file.read(len(_NPY_MAGIC))
            file.seek(0)
            if start == _NPY_MAGIC:
                return np.lib.format.read_array(file, allow_pickle=False)
            if start.startswith(_ZIP_MAGIC):
                with zipfile.ZipFile(file) as archive:
                    return {
                        member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member), allow_pickle=False)
                        for member in archive.namelist()
                    }
    except Exception as error:  # Damage surfaces as whatever the ZIP, zlib or header parser raises.
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    raise FileError(f"cannot read {path}: it is not a .npy or .npz file")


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
