"""The three transforms of Winograd's minimal filtering, F(m, r): m outputs of r taps in m + r - 1 multiplications.

Each is the evaluation of a polynomial, or its transpose, at the points 0, some pairs +a and -a, and infinity:

    outputs = transform_products([u * v for u, v in zip(transformed taps, transform_inputs(inputs))])

Both points of a pair use the same even and odd sums. Nodes are interned, so those are computed once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from numpy.polynomial import polynomial

from tilewright.te import nodes
from tilewright.te.nodes import Node

# The positive points, by the number of multiplications. Rounding errors are least with points close to 1 and their
# reciprocals, and grow quickly with the number of points, so there are no more than eight.
PAIRS = {4: (1.0,), 6: (2 / 3, 3 / 2), 8: (1.0, 1 / 2, 2.0)}


def tap_coefficients(size: int, taps: int) -> list[list[float]]:
    """The matrix that takes `taps` weights to `size` transformed ones."""
    points = [0.0, *(sign * a for a in PAIRS[size] for sign in (1, -1))]
    rows = [[p**k / math.prod(p - q for q in points if q != p) for k in range(taps)] for p in points]
    return [*rows, [float(k == taps - 1) for k in range(taps)]]


def transform_inputs(inputs: Sequence[Node]) -> list[Node]:
    """A point's row holds the coefficients of the polynomial whose roots are all the other points."""
    pairs = PAIRS[len(inputs)]

    def with_roots(roots: Sequence[float], values: Sequence[Node]) -> Node:
        return weighted_sum(list(polynomial.polyfromroots([a * a for a in roots])), values)

    results = [with_roots(pairs, inputs[0::2])]
    for a in pairs:
        others = [b for b in pairs if b != a]
        even, odd = with_roots(others, inputs[2::2]), with_roots(others, inputs[1:-1:2])
        results += [weighted_sum([1, point], [even, odd]) for point in (a, -a)]
    return [*results, with_roots(pairs, inputs[1::2])]


def transform_products(products: Sequence[Node], count: int) -> list[Node]:
    """Output `i` weighs each point's product by the point's `i`th power."""
    at_zero, *paired, at_infinity = products
    results = []
    for i in range(count):
        folded = [weighted_sum([1, (-1) ** i], pair) for pair in zip(paired[0::2], paired[1::2])]
        powers = [a**i for a in PAIRS[len(products)]]
        results.append(weighted_sum([i == 0, *powers, i == count - 1], [at_zero, *folded, at_infinity]))
    return results


def weighted_sum(weights: Sequence[float], values: Sequence[Node]) -> Node:
    """In one instruction for each term after the first, if one of the weights is 1."""
    terms = sorted(((float(w), value) for w, value in zip(weights, values, strict=True) if w), key=lambda t: t[0] != 1)
    (weight, total), *rest = terms
    if weight != 1:
        total = nodes.call("mul", total, nodes.const(weight, total.dtype))
    for weight, value in rest:
        if abs(weight) == 1:
            total = nodes.call("add" if weight > 0 else "sub", total, value)
        else:
            total = nodes.call("fma", value, nodes.const(weight, value.dtype), total)
    return total
