"""What keeps the compiling of unrolled loops linear."""

import gc
import random

import numpy as np
import pytest

import tilewright as tw
from tilewright.driver.collector import rare_full_collections
from tilewright.relay_like import GraphBuilder, TensorType, Value
from tilewright.relay_like.passes.fuse_operators import MAX_GROUP_NODES, fuse_operators
from tilewright.relay_like.planning.kernels import extract_kernels
from tilewright.relay_like.planning.memory import first_fit


@pytest.mark.parametrize("steps", [1, 8, 13, 64])
def test_first_fit_takes_the_lowest_free_offset(steps):
    rng = random.Random(steps)
    values = [Value("", TensorType((), "uint8")) for _ in range(80)]
    sizes = {x: rng.randrange(6) for x in values}
    lives = {x: range(*sorted(rng.sample(range(steps + 1), 2))) for x in values}
    taken, expected = np.zeros((steps, 300), bool), {}
    for x, size in sizes.items():
        during = taken[lives[x].start : lives[x].stop]
        offset = next(n for n in range(300) if not during[:, n : n + size].any())
        if offset + size <= 100 - lives[x][-1]:
            during[:, offset : offset + size], expected[x] = True, offset
    assert first_fit(sizes, lives, lambda step: 100 - step) == expected


def unrolled(starts, rows=1, length=64):
    """Each step adds some rows of the input to its state. The result holds all the states."""
    b = GraphBuilder()
    x, states = b.input("x", (length, 8)), [b.input("state", (rows, 8))]
    for start in starts:
        states.append(b.relu(b.add(states[-1], b.slice(x, starts=(start, 0), sizes=(rows, 8)))))
    return b.finish(b.neg(b.concat(*states[1:], axis=0)))


def test_steps_are_worked_out_once_and_write_their_results_in_place():
    steps = MAX_GROUP_NODES + 1
    *calls, last = extract_kernels(fuse_operators(unrolled(range(steps))), 2).calls
    assert len(calls) == steps
    assert len({call.task for call in calls}) == len(last.inputs) == 1


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_each_step_reads_its_own_slice(rows):
    starts = [2, 0, 3, 1, 3]
    x, state = np.random.default_rng(0).standard_normal((8, 8), np.float32), np.ones((rows, 8), np.float32)
    [actual] = tw.compile(unrolled(starts, rows, length=8), log=False).run({"x": x, "state": state})
    expected = [state := np.maximum(state + x[start : start + rows], 0) for start in starts]
    np.testing.assert_array_equal(actual, -np.concatenate(expected), strict=True)


def test_the_collector_is_left_as_it_was():
    before = gc.get_threshold()
    with pytest.raises(tw.TilewrightError), rare_full_collections():
        tw.compile([], log=False)
    assert gc.get_threshold() == before
