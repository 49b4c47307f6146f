"""Kernels of several heavy stages: Winograd's convolution, attention, and a convolution before a depthwise one."""

import math
import random

import numpy as np
import pytest

import tilewright as tw
from benchmarks import workloads
from tests.graphs import run_graph
from tests.kernels import RUNNABLE_TARGETS
from tests.random_graphs import assert_same_results
from tests.slices import seeds
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.passes.pipeline import passes_at, run_passes
from tilewright.relay_like.planning.kernels import extract_kernels
from tilewright.relay_like.types import Blocked
from tilewright.schedule.lowering.nests import infer_nests
from tilewright.schedule.trace import decisions
from tilewright.targets import parse_target
from tilewright.targets.cpu import CpuTarget
from tilewright.targets.cpu.stage_features import StageFeatures, trips
from tilewright.targets.lowered import default_schedule, lower_task


def weights(b, rng, *shape):
    return b.constant(rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5))


def convolutions(b, rng, pick):
    rank = pick([1, 2, 2, 2, 3])
    x = b.input("x", (pick([1, 1, 2, 3]), pick([8, 19, 32]), *(pick(range(3, 60 // rank)) for _ in range(rank))))
    for _ in range(2):
        window, filters = [pick([3, 3, 3, 1, 5]) for _ in range(rank)], pick([8, 16, 21, 48, 64, 72])
        pads = [(max(size // 2, pick([0, 1])), size // 2 + pick([0, 0, 1])) for size in window]
        strides = [pick([1, 1, 1, 1, 2]) for _ in range(rank)]
        y = b.conv(x, weights(b, rng, filters, x.shape[1], *window), pads=pads, strides=strides)
        x = b.relu(b.add(y, x) if y.shape == x.shape else b.add(y, weights(b, rng, filters, *[1] * rank)))
    return x


def expansion(b, rng, pick):
    x = b.input("x", (pick([1, 1, 2]), pick([3, 16, 24]), pick(range(5, 45)), pick(range(5, 45))))
    channels, first, window = pick([16, 20, 48, 64, 96]), pick([1, 1, 3]), pick([2, 3, 3, 5])
    x = b.relu(b.conv(x, weights(b, rng, channels, x.shape[1], first, first), pads=[(first // 2,) * 2] * 2))
    geometry = {"strides": (pick([1, 2]),) * 2, "pads": [(pick([0, window // 2]), window // 2)] * 2}
    if pick([0, 0, 1]):
        x = pick([b.max_pool, b.average_pool])(x, kernel=(window, window), **geometry)
    else:
        x = b.conv(x, weights(b, rng, channels, 1, window, window), groups=channels, **geometry)
    return b.conv(x, weights(b, rng, 8, channels, 1, 1))


def attention(b, rng, pick):
    batch, heads, depth = pick([1, 1, 2]), pick([1, 3, 4]), pick([8, 20, 32, 64])
    queries, keys = pick([1, 7, 50, 101]), pick([1, 9, 64, 131])

    def split(name, length, perm, count=heads):
        x = b.input(name, (batch, length, count * depth))
        return b.transpose(b.reshape(x, shape=(batch, length, count, depth)), perm=perm)

    shared = pick([heads, heads, 1])
    scores = b.matmul(split("q", queries, (0, 2, 1, 3)), split("k", keys, (0, 2, 3, 1), shared))
    scores = pick([lambda x: x, lambda x: b.div(x, depth**0.5), b.tanh])(scores)
    if pick([0, 1]):
        scores = b.add(scores, b.input("mask", (batch, 1, pick([1, queries]), keys)))
    shares = b.softmax(scores)
    if pick([0, 1]):
        shares = b.where(b.is_nan(shares), b.constant(np.float32(0)), shares)
    mixed = b.matmul(shares, split("v", keys, (0, 2, 1, 3), shared))
    return b.reshape(b.transpose(mixed, perm=(0, 2, 1, 3)), shape=(batch, queries, heads * depth))


@pytest.mark.parametrize("seed", seeds(8, 150))
@pytest.mark.parametrize("define", [convolutions, expansion, attention])
def test_any_shape_with_any_decisions_and_layouts(define, seed, decide_at_random, monkeypatch):
    b, rng, pick = GraphBuilder(), np.random.default_rng(seed), random.Random(seed).choice
    graph = b.finish(define(b, rng, pick))
    if seed % 2:
        decide_at_random(seed)
    if seed % 4 > 1:
        blocks = [size for size in range(2, 100) if pick([0, 1])]
        monkeypatch.setattr(
            CpuTarget,
            "layouts",
            lambda _, x: [next((Blocked(1, n) for n in blocks[::-1] if x.shape[1] % n == 0), None)],
        )
    feeds = {value.name: rng.standard_normal(value.shape, np.float32) for value in graph.inputs}
    model = tw.compile(graph, RUNNABLE_TARGETS[seed // 4 % len(RUNNABLE_TARGETS)], threads=pick([1, 2, 5]), log=False)
    assert_same_results(model.run(feeds), run_graph(graph, feeds))


def default_kernel(workload, threads=2, cpu="x86-64-v3"):
    target = parse_target(f"cpu:{cpu}", threads)
    [task] = workloads.kernel(workload[1]).tasks.values()
    return lower_task(task, default_schedule(task, target), target)


def test_attention_never_holds_the_scores_whole():
    heads, length, depth = 4, 1000, 32
    source = default_kernel(workloads.attention(heads, length, depth)).source
    packed_keys_and_values = 2 * heads * length * depth * 4
    assert source.scratch.const <= 1.1 * packed_keys_and_values
    assert source.thread_scratch.const < length * length * 4 / 10


def shared_heads(b):
    q, k, v = b.input("q", (2, 4, 300, 64)), b.input("k", (2, 1, 64, 300)), b.input("v", (2, 1, 300, 64))
    return b.reduce_sum(b.matmul(b.softmax(b.matmul(q, k)), v), axes=(0,))


def shared_scores(b):
    return b.matmul(b.softmax(b.matmul(b.input("q", (256, 32)), b.input("k", (32, 256)))), b.input("v", (12, 256, 20)))


def deep_window(b):
    x = b.conv(b.input("x", (1, 24, 16, 14, 14)), b.constant(np.ones((96, 24, 1, 1, 1), np.float32)))
    return b.reduce_sum(b.max_pool(x, kernel=(3, 3, 3)), axes=(2, 3, 4))


@pytest.mark.parametrize("define", [shared_heads, shared_scores, deep_window])
def test_a_chain_does_not_multiply_the_work(define):
    b, target = GraphBuilder(), parse_target("cpu:x86-64-v3", 2)
    *_, (_, graph) = run_passes(b.finish(define(b)), passes_at(2), target)
    for nest in infer_nests(default_schedule(extract_kernels(graph, 2).calls[0].task, target)):
        if nest.stage.op.reduction is not None:
            computed = math.prod(each.extent.const for each in (*nest.outer, *nest.region))
            assert computed <= 1.5 * trips(nest.stage.op.axis)


def test_a_large_expansion_stays_in_the_second_cache():
    kernel = default_kernel(workloads.expansion(16, 96, 112, stride=2))
    assert kernel.source.scratch == 0 and 0 < kernel.source.thread_scratch.const <= kernel.target.cpu.l2


@pytest.mark.parametrize(
    ("workload", "tiles"),
    [
        (workloads.conv(64, 64, 56, window=3), {4, 6}),
        (workloads.conv(512, 512, 7, window=3), {2}),
        (workloads.conv(64, 64, 56, window=3, stride=2), {None}),
        (workloads.conv(3, 64, 56, window=3), {None}),
    ],
)
def test_winograd_is_the_default_where_it_saves_more_than_it_fetches(workload, tiles):
    assert decisions(default_kernel(workload).schedule.trace).get("0.winograd") in tiles


def test_below_level_2_a_nan_reaches_only_the_windows_that_hold_it():
    b = GraphBuilder()
    graph = b.finish(b.conv(b.input("x", (1, 32, 26, 26)), b.constant(np.ones((32, 32, 3, 3), np.float32))))
    x = np.ones((1, 32, 26, 26), np.float32)
    x[0, 0, 7, 7] = np.nan
    exact, fast = (np.isnan(tw.compile(graph, opt_level=level, log=False)(x)[0, 0]) for level in (1, 2))
    assert np.argwhere(exact).tolist() == [[i, j] for i in (5, 6, 7) for j in (5, 6, 7)]
    assert fast[exact].all() and not fast[12:].any()


@pytest.mark.parametrize("threads", [1, 2, 3, 4, 8, 16, 32, 64])
@pytest.mark.parametrize(
    "workload",
    [
        workloads.dense(128, 384, 1536),
        workloads.dense(16, 1536, 1536),
        workloads.dense(1, 2048, 4096),
        workloads.conv(256, 64, 56),
        workloads.conv(2048, 512, 7),
        workloads.conv(3, 64, 224, window=7, stride=2),
        workloads.conv(64, 64, 56, window=3),
        workloads.conv(256, 256, 14, window=3),
        workloads.conv(512, 512, 7, window=3),
        workloads.depthwise(576, 14),
        workloads.expansion(24, 144, 56),
        workloads.attention(12, 128, 32),
        workloads.layer_norm(257, 384),
    ],
    ids=lambda workload: workload[0],
)
def test_the_work_keeps_most_threads_busy(workload, threads):
    """By playing the thread pool's part on the tasks of the stage with the most work."""
    target = parse_target("cpu:x86-64-v3", threads)
    [task] = workloads.kernel(workload[1]).tasks.values()
    stages = [stage for stage in default_schedule(task, target).stages if stage.kinds or stage.tensorized]
    main = max(stages, key=lambda stage: trips(stage.roots))
    assert StageFeatures(main, target.cpu).balance(threads) >= 0.7
