"""Decisions about graphs: that any of them is right, and how the tuner finds, stores and replays them."""

import importlib
import json
import random
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.autotune.jobs import FakeDevices, network, rows, tune
from tests.graphs import run_graph
from tests.slices import seeds
from tilewright.autotune import wire
from tilewright.autotune.graph_search import PROMISE
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.sampling import GraphSampler
from tilewright.runtime.model import first_program
from tilewright.targets import parse_target
from tilewright.tuning_logs import GraphDecision, TuningLog, export_jsonl, import_jsonl, merge

TARGET = parse_target("cpu", 1)


def decide_at_random(graph, log, seed):
    """Later decisions follow from earlier ones, so the log is filled in rounds. Returns the kinds that were met."""
    planner, rng, preferred = TARGET.planner(graph, 2, lambda *_: None), random.Random(seed), {}
    for _ in range(3):
        planner.plan(sampler := GraphSampler(dict(preferred)))
        preferred = {name: rng.choice(each.options) for name, each in sampler.decisions.items()} | preferred
    with TuningLog.open(log, write=True) as opened:
        opened.set_decisions(GraphDecision.of(name, TARGET.key, value) for name, value in preferred.items())
    return {name.partition("@")[0] for name in preferred}


def names(model):
    return [step.name for step in first_program(model).steps]


@pytest.mark.filterwarnings("ignore:skipped a stale decision", "error:the schedule rules failed")
@pytest.mark.parametrize("seed", seeds(2, 60))
def test_any_decisions_give_the_same_results(seed, log):
    graph, feeds = network(seed)
    assert decide_at_random(graph, log, seed) >= PROMISE.keys()
    model = tw.compile(graph, log=log, threads=1)
    assert names(model) != names(tw.compile(graph, log=False, threads=1))
    np.testing.assert_allclose(model.run(feeds)[0], run_graph(graph, feeds)[0], rtol=0, atol=1e-4, strict=True)


def gated(*widths):
    b, rng = GraphBuilder(), np.random.default_rng(len(widths))
    x = b.input("x", (8, widths[0]))
    for shape in zip(widths, widths[1:]):  # noqa: RUF007
        gate, value = (b.matmul(x, rng.standard_normal(shape, np.float32)) for _ in range(2))
        x = b.mul(b.sigmoid(gate), value)
    return b.finish({"y": x})


class MergingPays(FakeDevices):
    """A product costs the same whatever its size, and all else nothing."""

    def __init__(self, in_place=1):
        super().__init__(lambda request: self.seconds(request.workload))
        self.in_place, self.regions = in_place, 0

    def seconds(self, workload):
        return 1e-3 if "matmul" in wire.load_expressions(workload.pickled).name else 1e-9

    def time_kernels(self, kernels):
        self.regions += 1
        return [self.seconds(workload) for workload, _ in kernels]

    def time_models(self, programs, threads, seconds, calls=()):
        times = [[1e-3 if "matmul" in step.name else 1e-9 for step in program.steps] for program in programs]
        return [np.array([each] * 3) * (self.in_place if n else 1) for n, each in enumerate(times)]


@pytest.fixture
def on(monkeypatch):
    def install(devices):
        monkeypatch.setattr(importlib.import_module("tilewright.driver.tune"), "LocalDevices", lambda: devices)
        return devices

    return install


def standing(log):
    return rows(log, "topic, value", "decisions WHERE retired = 0")


def products(graph, log, **options):
    return sum("matmul" in name for name in names(tw.compile(graph, log=log, threads=1, **options)))


def test_a_decision_that_pays_is_replayed_reused_and_not_tried_again(on, log):
    on(MergingPays())
    result = tune(gated(32, 48), log, trials=40, strategy="random")
    assert standing(log) == [("merged", '"all"')] and result.after == pytest.approx(result.before / 2)
    assert set(rows(log, "task", "winners")) <= set(rows(log, "key", "(SELECT key, rowid AS id FROM tasks)"))
    [change] = result.changes
    assert change.decisions[0] == "merged: all" and change.after == pytest.approx(change.before / 2)
    assert names(result.model) == names(tw.compile(gated(32, 48), log=log, threads=1, require_tuned=True))
    assert (products(gated(32, 48, 16), log), products(gated(32, 48), log, opt_level=1)) == (3, 2)
    assert products(gated(32, 48), log, precision="int16") == 2

    tried = len(rows(log, "uid", "decisions"))
    tune(gated(32, 48), log, trials=40, strategy="random")
    values = rows(log, "subgraph, topic, value", "decisions")
    assert len(set(values)) == len(values) >= tried and standing(log) == [("merged", '"all"')]


def test_a_decision_that_loses_in_place_is_not_kept(on, log):
    on(MergingPays(in_place=3))
    result = tune(gated(32, 48), log, trials=40, strategy="random")
    assert not standing(log) and ("merged", 1) in rows(log, "topic, retired", "decisions")
    assert (result.after, result.changes) == (result.before, ())


def test_a_plan_that_computes_something_else_is_not_kept(on, log, monkeypatch):
    devices = on(MergingPays())
    monkeypatch.setattr(
        devices, "run_model", lambda program, *_: [[np.float32([len(program.kernels[program.steps[0].kernel])])]]
    )
    tune(gated(32, 48), log, trials=40, strategy="random")
    assert devices.regions and not standing(log)


def test_a_stale_decision_gives_way_to_the_default(on, log):
    on(MergingPays())
    tune(gated(32, 48), log, trials=40, strategy="random")
    with TuningLog.open(log, write=True) as opened:
        [old] = opened.decisions(TARGET.key, standing=True)
        opened.set_decisions([replace(old, value=json.dumps(["no", "option"]), uid="another")])
    with pytest.warns(UserWarning, match="stale decision about the graph: merged"):
        assert products(gated(32, 48), log) == 2


def test_decisions_and_their_retirement_travel_between_logs(on, log, tmp_path):
    on(MergingPays())
    tune(gated(32, 48), log, trials=40, strategy="random")
    export_jsonl(log, tmp_path / "log.jsonl")
    assert import_jsonl(tmp_path / "log.jsonl", copy := tmp_path / "copy.db").decisions
    assert products(gated(32, 48), copy) == 1
    with TuningLog.open(log, write=True) as opened:
        opened.set_decisions([], withdrawn=opened.decisions(TARGET.key, standing=True))
    assert merge([log], copy).decisions == 1 and merge([copy], log).decisions == 0
    assert products(gated(32, 48), copy) == 2
