"""The arithmetic of a profile, on timings and roofs that are made up."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from tilewright.autotune.roofline import Level, Roofline
from tilewright.driver.roofline import Bandwidth, RooflineMeter
from tilewright.runtime.program import Step
from tilewright.tools.profile.kernels import summarise

ROOFLINE = Roofline(100, (Level("L2", 1000, 200), Level("L3", 10_000, 50), Level("memory", math.inf, 10)))


def program(*counts, stored=10**6):
    steps = [Step("k", (), "kernel", (), *each) for each in counts]
    return SimpleNamespace(steps=steps, weights=np.empty(stored, np.uint8))


def in_a_microsecond_each(model):
    return summarise(model, [1], [np.full(len(model.steps), 1e-6)], ROOFLINE).kernels


def test_rows_add_up_when_a_delay_strikes_another_kernel_in_every_run():
    runs = [1 + 4 * np.eye(4)[n] for n in range(4)] + [np.full(4, 0.5)] * 2 + [np.full(4, 900.0)] * 2
    result = summarise(program(*[()] * 4), [1, 2, 9, 10, 10, 11, 500, 700], runs, ROOFLINE)
    assert [(kernel.seconds, kernel.share) for kernel in result.kernels] == [(2, 0.2)] * 4
    assert (result.latency, result.kernel_seconds, result.overhead, result.runs) == (10, 8, 2, 8)


@pytest.mark.parametrize(
    ("counts", "share", "bound"),
    [
        ((50_000, 1000, 0), 0.5, "compute"),
        ((10, 1000, 0), 0.005, "L2"),
        ((10, 5000, 0), 0.1, "L3"),
        ((10, 11_000, 0), 1.1, "memory"),
        ((10, 6000, 5000), 0.105, "L3"),
    ],
)
def test_the_lowest_roof_bounds_a_kernel(counts, share, bound):
    [kernel] = in_a_microsecond_each(program(counts))
    assert (kernel.gflops, kernel.gbps) == pytest.approx((counts[0] / 1000, counts[1] / 1000))
    assert (kernel.roofline_share, kernel.bound) == (pytest.approx(share), bound)


def test_the_working_set_of_weights_is_all_that_the_model_reads():
    counts = [(0, 1000, 1000)] * 11
    assert in_a_microsecond_each(program(*counts))[0].bound == "memory"
    assert in_a_microsecond_each(program(*counts, stored=1000))[0].bound == "L2"


def test_a_kernel_too_short_for_the_clock_has_no_rates():
    [kernel] = summarise(program((1, 8, 0)), [1], [np.zeros(1)], ROOFLINE).kernels
    assert (kernel.gflops, kernel.gbps, kernel.roofline_share) == (None, None, None)


def test_the_measured_levels_are_in_order():
    roofline = RooflineMeter(2).measure()
    l2, l3, memory = roofline.levels
    assert 0 < l2.capacity < l3.capacity < memory.capacity == math.inf
    assert math.inf > l2.gbps >= l3.gbps >= memory.gbps > 0 and 0 < roofline.gflops < math.inf


@pytest.mark.parametrize("nbytes", [100_000, 40_000_000])
def test_the_bandwidth_kernel_reads_every_byte_that_it_is_credited_with(nbytes):
    probe = Bandwidth(2, nbytes)
    probe.gbps(0.001)
    assert 4 * probe._sums.sum(dtype="float64") == probe._nbytes
