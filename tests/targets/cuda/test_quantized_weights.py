"""Products with int8 and int4 weights, which stay that small until they are in registers."""

import random

import numpy as np
import pytest

import tilewright as tw
from tests.slices import seeds
from tests.targets.cuda.assembled import also_as_ptx
from tests.targets.cuda.test_sampled import TOLERANCES, decide_at_random
from tilewright import dtypes
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.packed_matrix import pack_matrix
from tilewright.runtime.model import first_program


def check(shape, columns, bits, group, dtype, *, has_zeros=False, architecture="90a"):
    rng, depth = np.random.default_rng(0), shape[-1]
    groups = -(-depth // group) if group else 1
    steps = rng.integers(0, 1 << bits, (depth, columns)).astype(np.uint8)
    scales = rng.uniform(0.5, 2, (groups, columns)).astype(np.float32) / (1 << bits)
    zeros = rng.integers(0, 1 << bits, scales.shape) if has_zeros else np.full((1, 1), 1 << bits - 1)
    x, b = rng.standard_normal(shape).astype(dtypes.to_numpy(dtype)), GraphBuilder()
    graph = b.finish(pack_matrix(steps, scales, zeros.astype(np.uint8), group).multiply(b, b.input("x", shape, dtype)))
    with also_as_ptx() as modules:
        model = tw.compile(graph, f"cuda:sm_{architecture},emulate=true", log=False)
    scales, zeros = (np.broadcast_to(each, scales.shape).repeat(group or depth, 0)[:depth] for each in (scales, zeros))
    expected, found = x.astype(float) @ ((steps - zeros) * scales.astype(float)), model(x)
    assert (found.shape, found.dtype) == (expected.shape, x.dtype)
    np.testing.assert_allclose(found.astype(float), expected, rtol=0, atol=TOLERANCES[dtype] * abs(expected).max())
    return first_program(model).weights.nbytes / steps.size, "".join(modules)


@pytest.mark.parametrize(("bits", "group"), [(8, None), (4, 64)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("rows", [1, 48])
def test_weights_are_not_expanded(rows, dtype, bits, group):
    bytes_per_weight, code = check((rows, 256), 128, bits, group, dtype)
    assert bytes_per_weight < bits / 8 + 0.1
    assert ("nvvm.mma" in code) == (dtype == "float16")


@pytest.mark.parametrize("seed", seeds(4, 200))
def test_random_matrices_and_schedules(seed, monkeypatch):
    decide_at_random(monkeypatch, seed)
    rng = random.Random(seed)
    shape = *rng.choice([(), (1,), (1, 1), (3,), (2, 37)]), rng.choice([40, 96, 333, 512, 1024])
    form = rng.choice([8, 33, 64, 200]), rng.choice([2, 4, 8]), rng.choice([None, 16, 24, 32, 128])
    dtype, architecture = rng.choice(["float16", "bfloat16", "float32"]), rng.choice([75, 80, "90a"])
    check(shape, *form, dtype, has_zeros=rng.random() < 0.5, architecture=architecture)
