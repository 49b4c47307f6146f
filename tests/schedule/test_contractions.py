"""The factors of a contraction, and the roles of its axes."""

import pytest

import tilewright as tw
from tilewright import te
from tilewright.schedule.contractions import find_contraction, find_plain_contraction
from tilewright.schedule.convolutions import find_convolution
from tilewright.schedule.gemm import find_gemm


def names(*groups):
    return ["".join(axis.name for axis in group) for group in groups]


def dot(term, dtype="float32", reducer=te.sum):
    """`term(A, B, i, j, k)`, reduced over k."""
    A, B, k = te.placeholder((4, 6), dtype, "A"), te.placeholder((6, 5), dtype, "B"), te.reduce_axis((0, 6), "k")
    return te.compute((4, 5), lambda i, j: reducer(term(A, B, i, j, k), axis=k)).op


def test_the_last_axis_is_a_column_however_the_product_is_written():
    A, B, k = te.placeholder((2, 4, 6), name="A"), te.placeholder((2, 6, 5), name="B"), te.reduce_axis((0, 6), "k")
    C = te.compute((2, 4, 5), lambda b, i, j: te.sum(B[b, k, j] * A[b, i, k], axis=k) + 1)
    written = find_plain_contraction(C.op)
    assert written.left.source is B and names(*written.roles) == ["b", "j", "i", "k"]
    assert written.oriented().left.source is A and names(*written.oriented().roles) == ["b", "i", "j", "k"]


def test_an_axis_that_neither_factor_moves_with_is_a_row_but_a_batch_of_the_implicit_gemm():
    A, B, k = te.placeholder((4, 6)), te.placeholder((6, 5)), te.reduce_axis((0, 6), "k")
    C = te.compute((3, 4, 5), lambda n, i, j: te.sum(A[i, k] * B[k, j], axis=k))
    assert names(*find_contraction(C.op).roles) == ["", "ni", "j", "k"]
    assert names(*find_gemm(tw.create_schedule(C)[C])[1]) == ["n", "i", "j", "k"]


def test_only_a_sum_of_products_is_a_contraction():
    assert find_contraction(dot(lambda A, B, i, j, k: A[i, k] + B[k, j])) is None
    assert find_contraction(dot(lambda A, B, i, j, k: A[i, k] * B[k, j], reducer=te.max)) is None


@pytest.mark.parametrize(
    ("dtype", "term", "is_plain"),
    [
        ("int8", lambda A, B, i, j, k: A[i, k].astype("int32") * B[k, j].astype("int32"), True),
        ("int8", lambda A, B, i, j, k: A[i, k].astype("float32") * B[k, j].astype("float32"), False),
        ("float32", lambda A, B, i, j, k: A[i, k].astype("int32") * B[k, j].astype("int32"), False),
        ("float32", lambda A, B, i, j, k: te.exp(A[i, k]) * B[k, j], False),
        ("int8", lambda A, B, i, j, k: A[i, k].astype("int32") * B[A[i, k], j].astype("int32"), False),
    ],
)
def test_plain_factors_are_reads_that_at_most_widen_integers(dtype, term, is_plain):
    op = dot(term, dtype)
    assert find_contraction(op) is not None
    assert (find_plain_contraction(op) is not None) == is_plain


def test_a_convolution_has_its_image_on_either_side_and_no_groups():
    X, W = te.placeholder((2, 4, 10)), te.placeholder((4, 4, 3))
    c, t = te.reduce_axis((0, 4), "c"), te.reduce_axis((0, 3), "t")
    dense = te.compute((2, 4, 8), lambda n, f, x: te.sum(W[f, c, t] * X[n, c, x + t], axis=[c, t]))
    conv = find_convolution(dense.op)
    assert conv.image.source is X
    assert names(*conv.windows, conv.channels, conv.filters, conv.batch) == ["xt", "c", "f", "n"]
    depthwise = te.compute((2, 4, 8), lambda n, f, x: te.sum(X[n, f, x + t] * W[f, 0, t], axis=t))
    assert find_convolution(depthwise.op) is None
