"""Keeping Python's garbage collector from walking a large graph again and again while it is compiled."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Of collections of the younger objects to one of all. That is some ten million objects, where Python waits for 70,000.
RARELY = 1000


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """Also a decorator. Nearly all that outlives a young collection is the graph, and stays in use to the end.

    The thresholds belong to the process. Of calls that overlap, the one that has raised them puts them back.
    """
    young, middle, old = gc.get_threshold()
    if old >= RARELY:
        yield
        return
    gc.set_threshold(young, middle, RARELY)
    try:
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], old)
