"""TfIdfVectorizer, on integers."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import LARGEST, FoldingBuilder, shape_of
from tilewright.frontends.onnx.table import converter
from tilewright.relay_like import Value


@converter("TfIdfVectorizer")
def count_ngrams(
    b: FoldingBuilder,
    x: Value,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...] = (),
    weights: tuple[float, ...] = (),
) -> Any:
    if x.type.rank not in (1, 2) or not dtypes.is_integer(x.dtype):
        raise ModelError(f"{x.type} is not a row of integers, or a batch of rows")
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ModelError("the lengths of the n-grams must be positive and in order, and max_skip_count not negative")
    pools = _pools(pool_int64s, ngram_counts)
    total = sum(map(len, pools))
    if not total or len(ngram_indexes) != total or min(ngram_indexes) < 0 or len(weights) not in (0, total):
        raise ModelError(f"the pool has {total} n-grams, and each needs a place and, if any has one, a weight")
    if len(set(ngram_indexes)) < total or max(ngram_indexes) >= LARGEST:
        raise UnsupportedError(f"each n-gram must have a place of its own, below {LARGEST}")
    rows = b.reshape(b.convert(x, "int64"), shape=(math.prod(shape_of(x)[:-1]), 1, x.shape[-1]))
    skips = [max_skip_count + 1 if min_gram_length <= n <= max_gram_length else 0 for n in range(1, len(pools) + 1)]
    counts = b.concat(*[_count(b, rows, pool, most) for pool, most in zip(pools, skips)], axis=1)
    if mode == "IDF":
        counts = b.minimum(counts, 1)
    if mode != "TF" and weights:
        counts = b.mul(counts, b.constant(weights, "float32"))
    sources = np.full(max(ngram_indexes) + 1, total)
    sources[list(ngram_indexes)] = np.arange(total)
    placed = b.gather(b.pad(counts, pads=((0, 0), (0, 1))), b.constant(sources), axis=1)
    return b.reshape(placed, shape=(*x.shape[:-1], len(sources)))


def _pools(items: tuple[int, ...], starts: tuple[int, ...]) -> list[Array]:
    """For each length from 1 on, the n-grams as rows."""
    pools = []
    for length, (start, stop) in enumerate(pairwise((*starts, len(items))), 1):
        if not 0 <= start <= stop <= len(items) or (stop - start) % length:
            raise ModelError(f"ngram_counts {list(starts)} does not cut a pool of {len(items)} into whole n-grams")
        pools.append(np.array(items[start:stop], "int64").reshape(-1, length))
    return pools


def _count(b: FoldingBuilder, rows: Value, pool: Array, widest_step: int) -> Any:
    """How often each n-gram of the pool occurs in each row, with its items up to `widest_step` apart."""
    (batch, _, size), length = shape_of(rows), pool.shape[1]
    counts = b.zeros((batch, len(pool)), "float32")
    for step in range(1, min(widest_step, (size - 1) // (length - 1) if length > 1 else 1) + 1):
        places, found = size - (length - 1) * step, b.constant(True)
        for n in range(length):
            items = b.slice(rows, starts=(0, 0, n * step), sizes=(batch, 1, places))
            found = b.logical_and(found, b.equal(items, b.constant(pool[:, n : n + 1])))
        counts = b.add(counts, b.reduce_sum(b.convert(found, "float32"), axes=(2,)))
    return counts
