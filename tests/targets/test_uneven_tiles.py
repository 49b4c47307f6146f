"""Each output of a convolution depends on its own window alone, whichever algorithm the rules choose."""

import math
import random

import numpy as np
import pytest

from tests.kernels import assert_equal
from tests.slices import seeds
from tests.targets.cuda.assembled import EMULATOR
from tests.targets.test_long_sums import LEVELS, compiled
from tilewright.relay_like import GraphBuilder
from tilewright.schedule.sampling import following
from tilewright.schedule.trace import decisions
from tilewright.targets import parse_target
from tilewright.targets.cpu import CpuTarget, rules
from tilewright.targets.lowered import recorded_schedule, sample_schedule

SAME = (1, 1), (1, 1)


def convolve(x, w, pad=1):
    """In float64, tap by tap, so that a NaN stays in its windows."""
    x = np.pad(x.astype(float), [(0, 0)] * 2 + [(pad, pad)] * (x.ndim - 2))
    sizes, total = [size - taps + 1 for size, taps in zip(x.shape[2:], w.shape[2:])], 0
    for tap in np.ndindex(*w.shape[2:]):
        under = x[(..., *[slice(start, start + size) for start, size in zip(tap, sizes)])]
        with np.errstate(invalid="ignore"):
            total = total + np.einsum("nc...,fc->nf...", under, w[(..., *tap)].astype(float))
    return total


def assert_right_by_its_own_window(actual, x, w, pad=1):
    """Each error is small beside the norm of the output's own terms, so a window of zeros gives exactly zero."""
    exact, scale = convolve(x, w, pad), np.sqrt(convolve(x.astype(float) ** 2, w.astype(float) ** 2, pad))
    assert (actual.shape, actual.dtype) == (exact.shape, "float32")
    finite = np.isfinite(exact)
    assert_equal(actual[~finite], exact[~finite].astype("float32"))
    assert (np.abs(actual[finite] - exact[finite]) <= 5e-4 * scale[finite]).all()


@pytest.mark.parametrize("opt_level", LEVELS)
@pytest.mark.parametrize(("target", "channels"), [("cpu", 64), (EMULATOR, 8)])
def test_a_no_data_value_changes_nine_pixels(target, channels, opt_level):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, "float32") for shape in ((2, channels, 32, 32), (channels, channels, 3, 3)))
    x[1] = x[0]
    x[1, :, 10, 17] = 1e20
    clean, spoilt = compiled(lambda b, x: b.conv(x, w, pads=SAME), x, target=target, opt_level=opt_level)
    changed = np.abs(spoilt - clean).max(0) > 1e-5 * np.abs(clean).max()
    assert np.argwhere(changed).tolist() == [[y, x] for y in (9, 10, 11) for x in (16, 17, 18)]


@pytest.mark.parametrize("opt_level", LEVELS)
@pytest.mark.parametrize(("target", "channels"), [("cpu", 96), (EMULATOR, 8)])
def test_a_dilated_mask_is_false_where_its_window_is_empty(target, channels, opt_level):
    rng = np.random.default_rng(0)
    mask = (rng.random((1, channels, 48, 48)) < 0.05 / channels).astype("float32")
    w = rng.random((channels, channels, 3, 3), "float32") + np.float32(0.1)
    found = compiled(lambda b, x: b.less(0.0, b.conv(x, w, pads=SAME)), mask, target=target, opt_level=opt_level)
    assert_equal(found, convolve(mask, w) > 0)


@pytest.mark.parametrize("seed", seeds(12, 200))
def test_planted_values_under_random_decisions(seed, monkeypatch):
    pick, rng, tiles = random.Random(seed), np.random.default_rng(seed), []

    def schedule(target, s):
        def decide(name, options, default):
            if not name.endswith(".winograd"):
                return pick.choice(options)
            tiles.append(pick.choice(options[1:]))
            return tiles[-1]

        s._sampler = decide
        rules.apply_rules(s, target.cpu, target.threads)

    monkeypatch.setattr(CpuTarget, "schedule", schedule)
    taps, pad = pick.choice([(3, 1), (3, 1), (3, 0), (5, 2)])
    sizes = [pick.randint(20, 33), pick.randint(20, 33)] if seed % 4 else [pick.randint(200, 300)]
    channels, filters = pick.choice([64, 72, 100]), pick.choice([64, 80, 91])
    x = rng.standard_normal((pick.randint(1, 2), channels, *sizes), "float32")
    w = rng.standard_normal((filters, channels, *[taps] * len(sizes)), "float32")
    # Within its window, a value rounds as if it had its channel's usual weight. A tiny one would hide that in the norm.
    w += np.copysign(np.float32(0.25), w)
    for value in pick.sample([math.nan, math.inf, -math.inf, 1e20, -1e33, -9999, 0, 0, 1e-6], 5):
        spots = [slice(start := pick.randrange(size), start + (taps + 1 if abs(value) < 1 else 1)) for size in sizes]
        x[(-1, ... if abs(value) < 1 or pick.random() < 0.5 else pick.randrange(channels), *spots)] = value
    # Channels may have scales of their own, which the weights undo.
    scales = (10 ** rng.uniform(-2, 2, channels) if seed % 3 == 0 else np.ones(channels)).astype("float32")
    x, w = x * scales.reshape(-1, *[1] * len(sizes)), w / scales.reshape(-1, *[1] * len(sizes))
    actual = compiled(lambda b, x: b.conv(x, w, pads=[(pad, pad)] * len(sizes)), x, threads=1 + seed % 3)
    assert_right_by_its_own_window(actual, x, w, pad)
    assert tiles or len(sizes) == 1, "Winograd's method was not an option"


def two_groups(w):
    w[32:, :32] = w[:32, 32:] = 0


def some_filters_skip_a_band(w):
    w[32:, 0] = 0


def all_filters_skip_a_band(w):
    w[:, 0] = 0


def causal(w):
    w[:, :, 2] = 0


@pytest.mark.parametrize("no_data", [-9999, 1e20, 3e38])
@pytest.mark.parametrize("prune", [two_groups, some_filters_skip_a_band, all_filters_skip_a_band, causal])
def test_what_a_filter_ignores_hides_nothing_from_it(prune, no_data):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, "float32") for shape in ((1, 64, 32, 32), (64, 64, 3, 3)))
    w /= 64
    prune(w)
    x[0, 0, 5 * (prune is causal) :], x[0, 40, 10, 10] = no_data, math.sqrt(abs(no_data)) * 100
    assert_right_by_its_own_window(compiled(lambda b, x: b.conv(x, w, pads=SAME), x), x, w)


def tasks_of(define):
    b, w = GraphBuilder(), np.ones((64, 64, 3, 3), "float32")
    graph = b.finish(define(b, b.conv(b.relu(b.conv(b.input("x", (1, 64, 32, 32)), w, pads=SAME)), w, pads=SAME)))
    calls = parse_target("cpu").plan(graph, 2, lambda *_: None).calls
    return [call.task for call in calls if "conv" in call.task.name]


@pytest.mark.parametrize(
    ("define", "is_decided"),
    [
        (lambda b, y: b.equal(y, 3.0), True),
        (lambda b, y: b.floor(b.max_pool(y, kernel=(2, 2))), True),
        (lambda b, y: [y, b.sign(b.add(y, y))], True),
        (lambda b, y: b.cast(y, dtype="int32"), True),
        (lambda b, y: b.where(b.less(y, 0.0), b.mul(y, 0.1), y), False),
        (lambda b, y: b.relu(y), False),
        (lambda b, y: b.where(b.less(y, 0.0), b.mul(y, np.arange(64, dtype="float32").reshape(64, 1, 1)), y), False),
        (lambda b, y: b.where(b.less(y, 0.0), b.sub(b.exp(y), 1.0), y), False),
        (lambda b, y: b.where(b.less(6.0, y), 6.0, y), False),
        (lambda b, y: b.where(b.is_nan(y), 0.0, y), False),
        (lambda b, y: b.where(b.less(6.0, y), y, 0.0), True),
        (lambda b, y: b.where(b.equal(y, 0.0), 1.0, y), True),
        (lambda b, y: b.where(b.less(y, 0.0), b.exp(y), y), True),
        (lambda b, y: b.mod(y, 2.0), True),
    ],
)
def test_only_a_convolution_that_is_decided_on_stays_direct(define, is_decided):
    assert [task.direct for task in tasks_of(define)] == [False, is_decided]


def test_neighbours_are_counted_exactly():
    cells = (np.random.default_rng(0).random((1, 64, 32, 32)) < 0.5).astype("float32")
    w = np.ones((64, 64, 3, 3), "float32")
    assert_equal(compiled(lambda b, x: b.equal(b.conv(x, w, pads=SAME), 288.0), cells), convolve(cells, w) == 288)


def test_a_record_of_earlier_rules_keeps_its_decisions_and_gets_the_fallback():
    task, target = tasks_of(lambda b, y: y)[1], parse_target("cpu")
    wishes = {"0.winograd": 4, "0.products_at": "root"}
    steps = ",".join(f'["decided",null,["{name}",{value!r}],{{}}]' for name, value in wishes.items()).replace("'", '"')
    trace = f'{{"version":1,"steps":[{steps},["winograd",null,[{{"tensor":[3,0]}},4],{{}}]]}}'
    schedule = recorded_schedule(task, target, "cpu@2", trace)
    assert schedule.trace == sample_schedule(task, target.schedule, following(wishes)).trace
    assert decisions(schedule.trace).items() >= wishes.items()
    assert [stage.attachment is not None for stage in schedule.stages if stage.is_sparse] == [True]
