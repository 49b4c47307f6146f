"""Weights that a call reads just once, as in decoding one token.

Packing those gains nothing, and checking that the packed copy is still true would take as long as the model itself. So
they are inputs, and are read where they lie.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch.fx import Node

from tilewright.frontends.pytorch.expectations import is_static

FEW_ROWS = 4
MIN_BYTES = 32 << 20  # Of all together. Less may stay in the cache.
_PRODUCTS = ("linear", "addmm", "mm", "matmul", "embedding")


def streamed(placeholders: Sequence[Node], weights: Collection[int]) -> set[int]:
    """Their positions, if they are most of the weights."""
    examples = {n: node.meta["example_value"] for n, node in enumerate(placeholders) if n in weights}
    found = {n for n, x in examples.items() if x.ndim == 2 and all(map(_has_few_rows, placeholders[n].users))}
    nbytes, total = (sum(examples[n].nbytes for n in positions) for positions in (found, examples))
    return found if nbytes >= max(MIN_BYTES, total // 2) else set()


def _has_few_rows(node: Node) -> bool:
    result = node.meta.get("example_value")
    is_product = getattr(node.target, "__name__", node.target) in _PRODUCTS
    return is_product and result is not None and is_static(result) and result.shape[:-1].numel() <= FEW_ROWS
