"""Showing how far a long compilation is."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TypeVar, cast

from tqdm import tqdm

T = TypeVar("T")
QUIET_SECONDS = 1.0


def with_progress(kernels: Collection[T], doing: str) -> Iterable[T]:
    """Only on a terminal, and only if it takes a while. The bar is wiped at the end."""
    return cast(Iterable[T], tqdm(kernels, doing, unit="kernel", delay=QUIET_SECONDS, leave=False, disable=None))
