"""`store_at`, and the chains of stencils that use it."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal, run, whole_numbers
from tilewright import te


def blur(height, width):
    X = te.placeholder((height + 2, width + 2), name="X")
    across = te.compute((height + 2, width), lambda y, x: X[y, x] + X[y, x + 1] + X[y, x + 2], name="across")
    return X, across, te.compute((height, width), lambda y, x: across[y, x] + across[y + 1, x] + across[y + 2, x])


def blurred(x):
    return np.lib.stride_tricks.sliding_window_view(x, (3, 3)).sum((2, 3))


def test_a_window_of_three_rows_is_folded_into_four():
    X, across, out = blur(23, 19)
    s = tw.create_schedule(out.op)
    strips, row = s[out].split(out.op.axis[0], 10)
    s[out].parallel(strips)
    s[across].compute_at(s[out], row)
    s[across].store_at(s[out], strips)
    assert "across = allocate(float32[4, 19]" in str(tw.lower(s, [X, out]))
    x = whole_numbers(25, 21)
    assert_equal(run({X: x}, [out], s)[0], blurred(x))


def test_a_window_does_not_slide_across_threads():
    X, across, out = blur(23, 19)
    s = tw.create_schedule(out.op)
    s[out].parallel(out.op.axis[0])
    s[across].compute_at(s[out], out.op.axis[0])
    with pytest.raises(tw.ScheduleError, match="parallel"):
        s[across].store_root()
        tw.lower(s, [X, out])


def test_by_default_a_large_blur_keeps_only_a_few_rows():
    X, _, out = blur(1500, 700)
    model, x = tw.compile([X, out], log=False, threads=2), whole_numbers(1502, 702)
    assert_equal(model(x), blurred(x))
    assert model.report.arena_bytes < x.nbytes / 20


def test_the_steps_of_a_diffusion_reuse_their_temporaries():
    x = whole_numbers(700, 700)
    grid = X = te.placeholder(x.shape)
    expected = x
    for _ in range(16):
        grid = te.compute((grid.shape[0] - 1,) * 2, lambda y, x, g=grid: te.max(g[y + 1, x], g[y, x + 1]) - 1)
        expected = np.maximum(expected[1:, :-1], expected[:-1, 1:]) - 1
    model = tw.compile([X, grid], log=False, threads=2)
    assert_equal(model(x), expected)
    assert model.report.arena_bytes < 2.5 * x.nbytes


@pytest.mark.parametrize("offsets", [(-1, 3), (1, 2), (-3, -1)])
@pytest.mark.parametrize("height", [43, te.var("height")], ids=["fixed", "symbolic"])
def test_clamped_rows_slide_several_at_a_time(height, offsets):
    X = te.placeholder((height, 3))
    doubled = te.compute((height, 3), lambda y, x: X[y, x] * 2, name="doubled")
    out = te.compute((height, 3), lambda y, x: sum(doubled[te.min(te.max(y + d, 0), height - 1), x] for d in offsets))
    s = tw.create_schedule(out.op)
    strips, rows = s[out].split(out.op.axis[0], 16)
    s[doubled].compute_at(s[out], s[out].split(rows, 2)[0])
    s[doubled].store_at(s[out], strips)
    kernel, x, found = tw.build(s, [X, out]), whole_numbers(43, 3), np.empty((43, 3), np.float32)
    assert re.search(r"doubled = allocate\(float32\[[48], 3\]", kernel.loops)
    kernel(x, found)
    assert_equal(found, sum(2 * x[np.clip(np.arange(43) + d, 0, 42)] for d in offsets))


def test_storage_holds_all_that_is_computed():
    """Reads that move apart span no window of one size, so each row computes the whole stage."""
    X = te.placeholder((40,))
    doubled = te.compute((40,), lambda y: X[y] * 2, name="doubled")
    out = te.compute((4, 5), lambda y, x: doubled[y * 5 + x] + doubled[y * 5 + 4 - x])
    s = tw.create_schedule(out.op)
    s[doubled].compute_at(s[out], out.op.axis[1])
    s[doubled].store_at(s[out], out.op.axis[0])
    x = whole_numbers(40)
    assert_equal(run({X: x}, [out], s)[0], 2 * (x[:20].reshape(4, 5) + x[:20].reshape(4, 5)[:, ::-1]))
