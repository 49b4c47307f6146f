"""Einstein summation as transposes, reshapes and matrix products, which the passes then treat like any others."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from tilewright.errors import ModelError
from tilewright.frontends.converter import widened
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same
from tilewright.relay_like.types import Dim
from tilewright.te.index import as_index, product

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_FIRST_UNNAMED = 0x100  # The axes under an ellipsis get labels from this code point on, counted from the back.
MAX_COMPARED = 8  # The next product is the smallest among so many operands.


class _Term(NamedTuple):
    value: Value
    labels: str  # One character for each axis.


def einsum(b: FoldingBuilder, equation: str, operands: Sequence[Value]) -> Value:
    """As `numpy.einsum`. Axes of size 1 broadcast, and an ellipsis that the output lacks is summed over."""
    if len(found := {x.dtype for x in operands}) != 1:
        raise ModelError(f"the operands need one dtype, not {' and '.join(sorted(found)) or 'none'}")
    terms, output = _parse(equation, operands)
    sizes, dtype = _sizes(terms), operands[0].dtype
    if len(terms) > 2:
        terms = [_Term(widened(b, value), labels) for value, labels in terms]
    terms = [_without_broadcasts(b, _diagonals(b, term), sizes) for term in terms]

    def needed(*without: int) -> set[str]:
        return set(output).union(*[term.labels for n, term in enumerate(terms) if n not in without])

    def size_of_product(pair: tuple[int, int]) -> int:
        labels = needed(*pair) & {*terms[pair[0]].labels, *terms[pair[1]].labels}
        return math.prod(as_index(sizes[label]).typical for label in labels)

    terms = [_summed(b, term, needed(n)) for n, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(combinations(range(min(len(terms), MAX_COMPARED)), 2), key=size_of_product)
        terms[first] = _product(b, terms[first], terms[second], needed(first, second), output, sizes)
        del terms[second]
    return b.convert(_arranged(b, terms[0], list(output), sizes), dtype)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], str]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if not all(map(_TERM.fullmatch, [*texts, right])):
        raise ModelError(f'each term of "{equation}" must be letters, with at most one ellipsis')
    if len(texts) != len(operands):
        raise ModelError(f'"{equation}" has {len(texts)} terms for {len(operands)} operands')
    terms, widest = [], ""
    for text, x in zip(texts, operands):
        count = x.type.rank - len(text.replace("...", ""))
        if count < 0 or (count and "..." not in text):
            raise ModelError(f'the term "{text}" does not fit {x.type}')
        unnamed = "".join(chr(_FIRST_UNNAMED + n) for n in reversed(range(count)))
        terms.append(_Term(x, text.replace("...", unnamed)))
        widest = max(widest, unnamed, key=len)
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    for label in right.replace("...", ""):
        if right.count(label) > 1 or label not in left:
            raise ModelError(f'the output of "{equation}" repeats {label}, or no operand has it')
    return terms, right.replace("...", widest)


def _sizes(terms: Sequence[_Term]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for value, labels in terms:
        for label, size in zip(labels, value.shape):
            known, name = sizes.get(label, 1), label if label.isascii() else "an axis of the ellipsis"
            expected = value.shape[labels.index(label)], size if 1 in (size, known) else known
            check_same((size, size), expected, f"{name} has size {known} in one place, and {size} in {value.type}")
            sizes[label] = size if known == 1 else known
    return sizes


def _diagonals(b: FoldingBuilder, term: _Term) -> _Term:
    """With two axes of size n merged, their diagonal is every element number n + 1."""
    x, labels = term
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        pair = [labels.index(twice), labels.rindex(twice)]
        others = [axis for axis in range(len(labels)) if axis not in pair]
        outer, size = [shape_of(x)[axis] for axis in others], shape_of(x)[pair[0]]
        x = b.reshape(b.transpose(x, perm=others + pair), shape=(*outer, size * size))
        x = b.slice(x, starts=(0,) * x.type.rank, sizes=(*outer, size), steps=(*[1] * len(outer), size + 1))
        labels = "".join(labels[axis] for axis in others) + twice
    return _Term(x, labels)


def _without_broadcasts(b: FoldingBuilder, term: _Term, sizes: Mapping[str, Dim]) -> _Term:
    labels = "".join(label for label, size in zip(term.labels, term.value.shape) if size == sizes[label])
    return _Term(b.reshaped(term.value, [sizes[label] for label in labels]), labels)


def _summed(b: FoldingBuilder, term: _Term, needed: Collection[str]) -> _Term:
    if not (axes := [axis for axis, label in enumerate(term.labels) if label not in needed]):
        return term
    return _Term(b.reduce_sum(term.value, axes=axes), _among(term.labels, needed))


def _product(
    b: FoldingBuilder, left: _Term, right: _Term, needed: Collection[str], output: str, sizes: Mapping[str, Dim]
) -> _Term:
    kept = _among("".join(dict.fromkeys(output + left.labels + right.labels)), set(left.labels + right.labels))
    kept = _among(kept, needed)
    depth = _among(left.labels, set(left.labels).difference(needed))
    if not depth:
        factors = [_arranged(b, term, [_among(label, term.labels) for label in kept], sizes) for term in (left, right)]
        return _Term(b.mul(*factors), kept)
    # Weights belong on the right, and otherwise the operand that has the result's last axis.
    weights = [b.is_constant(term.value) for term in (left, right)]
    if weights[0] if weights[0] != weights[1] else kept[-1:] in left.labels and kept[-1:] not in right.labels:
        left, right = right, left
    batch = _among(_among(kept, left.labels), right.labels)
    rows, columns = (_among(_among(kept, term.labels), set(kept).difference(batch)) for term in (left, right))
    # Several axes of rows stay apart: the right operand broadcasts over all but the last.
    a = _arranged(b, left, [*batch, *(rows or [""]), depth], sizes)
    c = _arranged(b, right, [*batch, *[""] * (len(rows) - 1 if batch else 0), depth, columns], sizes)
    labels = batch + rows + columns
    return _Term(b.reshaped(b.matmul(a, c), [sizes[label] for label in labels]), labels)


def _arranged(b: FoldingBuilder, term: _Term, groups: Sequence[str], sizes: Mapping[str, Dim]) -> Value:
    """The term with one axis for each group of labels. An empty group is an axis of size 1."""
    perm = [term.labels.index(label) for group in groups for label in group]
    x = b.transposed(term.value, perm)
    return b.reshaped(x, [product(as_index(sizes[label]) for label in group) for group in groups])


def _among(labels: str, allowed: Collection[str]) -> str:
    return "".join(label for label in labels if label in allowed)
