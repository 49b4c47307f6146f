"""Random models give the CPU target's results, on any hardware, at every level and with every schedule."""

import random

import pytest

import tilewright as tw
from tests.graphs import run_graph
from tests.quantized_networks import random_network
from tests.random_graphs import assert_same_results, random_graph
from tests.random_onnx.models import random_sample
from tests.slices import seeds
from tests.targets.npu.chips import checked, chip_name, offloaded, on_cpu, reasons, setting
from tests.targets.npu.networks import tall_network, window_network
from tilewright.frontends.onnx import OnnxModel
from tilewright.targets import npu, parse_target
from tilewright.targets.lowered import lower_task, sample_schedule
from tilewright.targets.npu import choosing, codegen, groups
from tilewright.targets.npu.rules.staging import scratchpad_bytes


@pytest.mark.parametrize("seed", seeds(1, 90))
def test_plain_networks_run_wholly_on_the_npu(seed, tmp_path):
    model, feeds = random_network(seed)
    assert not reasons(checked(model, feeds, on_cpu(model, feeds), **setting(seed, tmp_path)))


@pytest.mark.parametrize("seed", seeds(3, 300))
def test_every_kind_of_window(seed, tmp_path):
    model, feeds = window_network(seed)
    found = reasons(checked(model, feeds, on_cpu(model, feeds), **setting(seed, tmp_path)))
    # With 20 kB or less, a kernel's smallest tile may not fit, and the kernel then stays on the CPU.
    assert all("scratchpad" in reason and chip_name(seed) in ("tiny", "odd") for reason in found)


@pytest.mark.parametrize("seed", seeds(1, 200))
def test_random_schedules(seed, tmp_path, decide_at_random):
    model, feeds = window_network(1000 + seed)
    decide_at_random(seed)
    checked(model, feeds, on_cpu(model, feeds), **setting(seed, tmp_path))


@pytest.mark.parametrize("seed", seeds(1, 60))
def test_strips_of_every_kind_of_window(seed, tmp_path, monkeypatch):
    # With a reward for each strip, images that are quick to simulate get cut too.
    monkeypatch.setattr(groups, "LAYER_CYCLES", -(10**6))
    monkeypatch.setattr(groups, "STRIP_COUNTS", (1, 2, 3))
    monkeypatch.setattr(choosing._Trial, "cycles", 0)  # Of plans that tie, that of the highest level is taken.
    model, feeds = tall_network(seed)
    compiled = checked(model, feeds, on_cpu(model, feeds), f"npu:cores={(1, 2, 4)[seed % 3]}")
    assert offloaded(compiled) == 1
    assert compiled.report.kernels > tw.compile(model, "npu", log=False, opt_level=1).report.kernels


@pytest.mark.parametrize("seed", seeds(4, 200))
def test_float_graphs_alternate_between_the_vector_unit_and_the_cpu(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(npu, "check_quantized", lambda graph: None)
    graph, feeds = random_graph(seed)
    model = tw.compile(graph, log=False, threads=1, **setting(seed, tmp_path))
    assert_same_results(model.run(feeds), run_graph(graph, feeds))


@pytest.mark.parametrize("seed", seeds(1, 60))
def test_the_rules_never_underestimate_the_scratchpad(seed, tmp_path):
    model, feeds = window_network(2000 + seed)
    options, rng = setting(seed, tmp_path), random.Random(seed)
    target = parse_target(options["target"], 1)
    graph = OnnxModel.load(model).to_graph({"x": feeds["x"].shape})
    tasks = target.plan(graph, options["opt_level"], lambda *_: None).tasks.values()
    for task in (task for task in tasks if target.for_task(task) is target):
        schedule = sample_schedule(task, target.schedule, lambda name, choices, default: rng.choice(choices))
        estimate = scratchpad_bytes(schedule, target.npu)
        assert estimate <= dict(task.notes)["scratchpad"]
        codegen.generate(lower_task(task, schedule, target).function, target.npu, room=estimate)


@pytest.mark.parametrize("seed", seeds(0, 200))
def test_random_onnx_operators_and_dtypes(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(npu, "check_quantized", lambda graph: None)
    sample = random_sample(seed)
    found = tw.compile(sample.model, log=False, **setting(seed, tmp_path)).run(sample.feeds)
    for ours, theirs in zip(found, on_cpu(sample.model, sample.feeds), strict=True):
        assert_same_results([ours], [theirs], 1e-4 if theirs.dtype.kind == "f" else 0)
