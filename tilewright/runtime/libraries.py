"""The libraries that a kernel may call, if its target has `libs=`. Code that needs one holds its marker."""

from __future__ import annotations

import ctypes
import ctypes.util
import importlib
from collections.abc import Iterable
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from tilewright.errors import TargetError

T = TypeVar("T")

MARKERS = {"blas": "tw_blas_sgemm", "cublas": "tw_cublas_gemm"}


class MatrixProduct(NamedTuple, Generic[T]):
    """A batch of them, with the result in row-major order. Strides are in elements."""

    batch: T
    rows: T
    columns: T
    steps: T
    result_line: T
    result_matrix: T
    left_is_transposed: T
    left_line: T
    left_matrix: T
    right_is_transposed: T
    right_line: T
    right_matrix: T


def needed_by(codes: Iterable[bytes]) -> list[str]:
    return sorted({name for code in codes for name, marker in MARKERS.items() if marker.encode() in code})


@cache
def blas_sgemm() -> int:
    """The address of `cblas_sgemm`, from the package that OpenBLAS publishes or else from the system's."""
    try:
        package = importlib.import_module("scipy_openblas32")
        function = ctypes.CDLL(f"{package.get_lib_dir()}/{package.get_library(fullname=True)}").scipy_cblas_sgemm
    except ImportError:
        if (name := ctypes.util.find_library("openblas")) is None:
            from tilewright.extras import install_command

            raise TargetError(f"libs=blas needs OpenBLAS, which is not installed: {install_command('blas')}") from None
        function = ctypes.CDLL(name).cblas_sgemm
    return ctypes.cast(function, ctypes.c_void_p).value or 0
