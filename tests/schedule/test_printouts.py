"""Lowered loops, as users read them. To accept a change, run these tests with REFRESH_GOLDEN=1 and review the diff."""

import os
from pathlib import Path

import pytest

import tilewright as tw
from tests.schedule.examples import matmul
from tilewright import te


def plain_matmul():
    args = matmul(te.var("m"), te.var("n"), 64)
    return tw.create_schedule(args[2]), args


def packed_matmul():
    _, B, C = args = matmul(14, 40, 64)
    s = tw.create_schedule(C)
    (io, ii), (jo, ji) = s[C].split(C.op.axis[0], 6), s[C].split(C.op.axis[1], 16, tail="pad")
    s[C].reorder(jo, io, *C.op.reduce_axis, ii, ji)
    s[s.pack(B, C)].compute_at(s[C], jo)
    s[C].unroll(ii)
    s[C].vectorize(ji)
    s[C].parallel(jo)
    return s, args


def blur_in_strips():
    A = te.placeholder((32, 34), name="A")
    rows = te.compute((32, 32), lambda y, x: A[y, x] + A[y, x + 1] + A[y, x + 2], "rows")
    blur = te.compute((30, 32), lambda y, x: rows[y, x] + rows[y + 1, x] + rows[y + 2, x], "blur")
    s = tw.create_schedule(blur)
    s[rows].compute_at(s[blur], s[blur].split(blur.op.axis[0], 8)[0])
    s[rows].storage_align(rows.op.axis[0], 16, 1)
    s[blur].vectorize(blur.op.axis[1])
    return s, (A, blur)


def factored_sum():
    A, k = te.placeholder((1000,), name="A"), te.reduce_axis((0, 1000), "k")
    total = te.compute((), lambda: te.sum(A[k], axis=k), "total")
    s = tw.create_schedule(total)
    partial = s.rfactor(total, s[total].split(k, nparts=4)[0])
    s[partial].parallel(partial.op.axis[0])
    return s, (A, total)


@pytest.mark.parametrize("example", [plain_matmul, packed_matmul, blur_in_strips, factored_sum])
def test_printout(example):
    path, text = Path(__file__).with_name("golden") / f"{example.__name__}.txt", f"{tw.lower(*example())}\n"
    if os.environ.get("REFRESH_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()
