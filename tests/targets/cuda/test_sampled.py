"""Sampled GPU schedules against NumPy, on the emulator, which also reports races and stray accesses."""

import math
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
from tilewright.relay_like import GraphBuilder
from tilewright.targets.cuda import CudaTarget, rules

ARCHITECTURES = 75, 80, "90a"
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


def check_layer(layer, seed):
    tf32 = seed % 4 == 1
    target = f"cuda:sm_{ARCHITECTURES[seed % 3]},emulate=true,tf32={tf32}"
    [result] = tw.compile(layer.graph, target, threads=1, log=False).run(layer.feeds)
    assert (result.shape, result.dtype.name) == (layer.expected.shape, layer.dtype)
    rounds = "tf32" if tf32 and (layer.name, layer.dtype) == ("attention", "float32") else layer.dtype
    scale = layer.largest if layer.name == "softmax" else max(layer.largest, 1)
    np.testing.assert_allclose(result.astype(float), layer.expected, rtol=0, atol=TOLERANCES.get(rounds, 0) * scale)


@pytest.mark.parametrize("seed", seeds(22, 1500))
def test_random_decisions_of_the_rules(seed, monkeypatch):
    decide_at_random(monkeypatch, seed)
    check_layer(Layer(seed), seed)


@pytest.mark.parametrize("seed", seeds(4, 150))
def test_tiles_that_only_large_products_would_choose(seed, monkeypatch):
    decide_at_random(monkeypatch, seed)
    monkeypatch.setattr(rules.contraction, "PROMISING", math.inf)
    check_layer(Layer(seed, ["matmul", "conv"]), seed)


LARGE = {
    "matmul": lambda b, x: b.matmul(x(4096, 4096), x(4096, 4096)),
    "thin matmul": lambda b, x: b.matmul(x(9, 65536), x(65536, 24)),
    "many matmuls": lambda b, x: b.matmul(x(70000, 16, 64), x(70000, 64, 16)),
    "conv": lambda b, x: b.conv(x(32, 64, 224, 224), x(128, 64, 3, 3), pads=((1, 1), (1, 1))),
    "depthwise": lambda b, x: b.conv(x(32, 96, 112, 112), x(96, 1, 7, 7), groups=96),
    "softmax": lambda b, x: b.softmax(x(70000, 50257)),
    "norm": lambda b, x: b.layer_norm(x(3, 1 << 20), x(1 << 20), x(1 << 20)),
    "columns": lambda b, x: b.reduce_sum(x(1 << 20, 70), axes=(0,)),
    "attention": lambda b, x: b.matmul(b.softmax(b.matmul(x(12, 2048, 64), x(12, 64, 2048))), x(12, 2048, 64)),
}


@pytest.mark.parametrize("seed", seeds(3, 108))
def test_large_kernels_are_within_the_limits(seed, monkeypatch):
    """They are too large to emulate. A launch over the limits on threads, blocks or shared memory would not build."""
    decide_at_random(monkeypatch, seed)
    b, dtype = GraphBuilder(), ("float16", "float32", "bfloat16", "float64")[seed % 4]
    result = [*LARGE.values()][seed % len(LARGE)](b, lambda *shape: b.input(f"x{len(b.inputs)}", shape, dtype))
    model = tw.compile(b.finish(result), f"cuda:sm_{ARCHITECTURES[seed // 36]}", threads=1, log=False)
    assert model.outputs[0].shape == result.shape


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
