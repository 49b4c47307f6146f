"""Sampled GPU schedules against NumPy, on the emulator, which also reports races and stray accesses."""

import random

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal
from tests.schedule import fuzz
from tests.schedule.random_kernels import Program
from tests.slices import seeds
from tests.targets.cuda.random_bindings import GpuScheduler
from tests.targets.cuda.random_layers import Layer
from tilewright.targets.cuda import CudaTarget, rules

ARCHITECTURES = 75, 80, 90
# Of the largest result: a few roundings of the dtype. TF32 rounds a softmax's weights as float16 does.
TOLERANCES = {"float64": 1e-12, "float32": 4e-6, "tf32": 2**-9, "float16": 2**-9, "bfloat16": 2**-6}
GROUP = 20


def decide_at_random(monkeypatch, seed):
    rng = random.Random(seed)

    def schedule(target, s):
        s._sampler = lambda name, options, default: rng.choice(options)
        rules.apply_rules(s, target.gpu, target.tf32)
        assert not np.isinf(target.features(s)).any()

    monkeypatch.setattr(CudaTarget, "schedule", schedule)


@pytest.mark.parametrize("seed", seeds(33, 1500))
def test_random_decisions_of_the_rules(seed, monkeypatch):
    decide_at_random(monkeypatch, seed)
    layer, tf32 = Layer(seed), seed % 4 == 1
    target = f"cuda:sm_{ARCHITECTURES[seed % 3]},emulate=true,tf32={tf32}"
    [result] = tw.compile(layer.graph, target, threads=1, log=False).run(layer.feeds)
    assert (result.shape, result.dtype.name) == (layer.expected.shape, layer.dtype)
    rounds = "tf32" if tf32 and (layer.name, layer.dtype) == ("attention", "float32") else layer.dtype
    largest = np.abs(layer.expected[np.isfinite(layer.expected)]).max(initial=layer.name != "softmax")
    np.testing.assert_allclose(result.astype(float), layer.expected, rtol=0, atol=TOLERANCES.get(rounds, 0) * largest)


def programs(group):
    """Those of the CPU's fuzzer whose sizes are fixed."""
    found = [Program(seed) for seed in range(group * 3 * GROUP, (group + 1) * 3 * GROUP)]
    return [program for program in found if not program.sizes[0]][:GROUP]


@pytest.mark.parametrize("group", seeds(1, 15))
def test_random_decisions_on_random_expressions(group, monkeypatch):
    for program in programs(group):
        decide_at_random(monkeypatch, program.seed)
        arrays, tensors = program.arrays({}), program.tensors()
        arguments = [tensors[name] for name in (*program.inputs, *program.outputs)]
        model = tw.compile(arguments, f"cuda:sm_{ARCHITECTURES[program.seed % 3]},emulate=true", threads=1, log=False)
        results = model.run({port.name: arrays[name] for port, name in zip(model.inputs, program.inputs)})
        for name, result in zip(program.outputs, results, strict=True):
            assert_equal(result, arrays[name], f"seed {program.seed}")


def check_hand_schedule(program):
    """False if it is refused."""
    schedule, arguments = fuzz.start(program)
    GpuScheduler(schedule, program.seed, arguments).run()
    try:
        kernel = tw.build(schedule, arguments, f"cuda:sm_{ARCHITECTURES[program.seed % 3]},emulate=true", threads=1)
    except tw.ScheduleError:
        return False
    arrays = program.arrays({})
    results = [np.full_like(arrays[name], 77) for name in program.outputs]
    kernel(*(arrays[name] for name in program.inputs), *results)
    for name, result in zip(program.outputs, results):
        assert_equal(result, arrays[name], f"seed {program.seed}")
    return True


@pytest.mark.parametrize("group", seeds(2, 40))
def test_random_hand_schedules(group):
    assert sum(map(check_hand_schedule, programs(group))) >= GROUP // 3, "so many refusals could hide faults"
