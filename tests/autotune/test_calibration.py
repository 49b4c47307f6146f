"""Tuning on a user's samples: real inputs, shape buckets, and an error budget."""

import importlib

import numpy as np
import pytest

import tilewright as tw
from tests.autotune.jobs import FakeDevices, matmul, network, rows, tune
from tilewright.autotune.roofline import Level, Roofline
from tilewright.relay_like import GraphBuilder
from tilewright.reports.tuning import write_report
from tilewright.runtime.model import first_program
from tilewright.targets import parse_target

needs_int8 = pytest.mark.skipif("int8" not in parse_target("cpu").precisions, reason="int8 gains nothing on this CPU")
SPEEDS = {"": 1, "int16": 2, "bfloat16": 1.9, "int8": 4}


class NarrowerIsFaster(FakeDevices):
    """Times are made up, and outputs are real."""

    def __init__(self):
        super().__init__(lambda request: 1e-3)

    def time_models(self, programs, threads, seconds, calls=()):
        return [np.array([[1e-3 / SPEEDS[step.arithmetic] for step in each.steps]] * 3) for each in programs]


@pytest.fixture
def devices(monkeypatch):
    devices = NarrowerIsFaster()
    monkeypatch.setattr(importlib.import_module("tilewright.driver.tune"), "LocalDevices", lambda: devices)
    return devices


def two_layers(seed=0, rows=64):
    """The first meets an outlier in every row, which int8 suffers from and its weights ignore. The second does not."""
    b, rng = GraphBuilder(), np.random.default_rng(seed)
    first, second = (rng.standard_normal(shape, np.float32) for shape in ((256, 384), (384, 320)))
    first[::32] = 0
    return b.finish({"y": b.matmul(b.relu(b.matmul(b.input("x", (rows, 256)), first)), second)}), first, second


def samples(count, seed=1, rows=64):
    x = np.random.default_rng(seed).standard_normal((count, rows, 256), np.float32)
    x[..., ::32] = 60
    return x


def error(model, first, second):
    [x] = samples(1, seed=7)
    expected = np.maximum(x.astype(float) @ first, 0) @ second
    return np.linalg.norm(model(x) - expected) / np.linalg.norm(expected)


@needs_int8
def test_each_kernel_gets_the_fastest_arithmetic_that_the_budget_allows(devices, log, tmp_path):
    graph, *weights = two_layers()
    result = tune(graph, log, trials=6, error_budget=0.03, calibration={"x": samples(4)})
    dtypes = [dtype for _, dtype in result.model.report.arithmetic]
    assert dtypes[0] != "int8" == dtypes[1] and result.after < result.before / 2
    assert 0.003 < result.error <= 0.03 and error(result.model, *weights) == pytest.approx(result.error, 0.1)
    assert ["precision: int8" in each.decisions for each in result.changes] == [True, False]

    again = tw.compile(graph, log=log, threads=1, error_budget=0.03)
    assert again.report.error == result.error
    np.testing.assert_array_equal(again(samples(1)[0]), result.model(samples(1)[0]))
    for options in ({}, {"error_budget": result.error / 2}):
        assert error(tw.compile(graph, log=log, threads=1, **options), *weights) < 1e-5

    write_report(log, tmp_path / "report.html")
    assert "Time against error" in (tmp_path / "report.html").read_text()


@needs_int8
def test_a_choice_serves_no_other_weights_and_no_other_rules(devices, log, monkeypatch):
    tune(two_layers()[0], log, trials=2, error_budget=0.03, calibration={"x": samples(2)})
    with pytest.warns(UserWarning, match="the log has none.*stays in float32"):
        assert not tw.compile(two_layers(seed=1)[0], log=log, threads=1, error_budget=0.03).report.arithmetic
    monkeypatch.setattr(type(parse_target("cpu")), "rule", "cpu@next")
    with pytest.raises(tw.LogError, match="other schedule rules"):
        tw.compile(two_layers()[0], log=log, threads=1, error_budget=0.03, require_tuned=True)


@needs_int8
@pytest.mark.parametrize("hard", [0, 1])
def test_the_budget_holds_on_both_parts_of_the_samples(devices, log, hard):
    graph, *weights = two_layers()
    data = samples(2)
    data[1 - hard, :, ::32] = 0
    result = tune(graph, log, trials=2, error_budget=0.04, calibration={"x": data})
    assert result.error <= 0.04 and error(result.model, *weights) <= 0.04


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"error_budget": 0.1}, "needs calibration"),
        ({"error_budget": -1, "calibration": samples(2)}, "positive relative error"),
        ({"error_budget": 0.1, "calibration": samples(1)}, "at least two samples"),
        ({"error_budget": 0.1, "calibration": samples(2), "precision": "int8"}, "takes no precision"),
        ({"calibration": samples(2, rows=3)}, "has shape"),
    ],
)
def test_bad_options(devices, log, options, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tune(two_layers()[0], log, trials=2, **options)


def test_a_kernel_whose_time_depends_on_data_is_given_the_real_inputs(devices, log):
    b = GraphBuilder()
    picked = b.cast(
        b.abs(b.reduce_max(b.mul(b.input("x", (64, 256)), two_layers()[1][:, 0]), axes=(1,))), dtype="int64"
    )
    graph = b.finish(
        {"y": b.matmul(b.gather(two_layers()[2], picked), np.ones((320, 8), np.float32)), "z": b.add(picked, 1)}
    )
    tune(graph, log, trials=12, calibration=samples(1))
    given = {data for request in devices.requests for _, data in request.workload.inputs}
    assert given == {abs((samples(1)[0] * two_layers()[1][:, 0]).max(1)).astype("int64").tobytes()}


def test_the_sizes_of_the_samples_decide_the_buckets_and_where_the_trials_go(devices, log):
    b = GraphBuilder()
    graph = b.finish({"y": b.matmul(b.input("x", (1, "length", 256)), two_layers()[1])})
    lengths = [10] * 8 + [100]
    result = tune(graph, log, trials=28, strategy="random", calibration=[samples(1, rows=n) for n in lengths])
    for model in (result.model, tw.compile(graph, log=log, threads=1, require_tuned=True)):
        assert [step.name.partition("@")[2] for step in first_program(model).steps] == ["one", "10", "100"]
        np.testing.assert_allclose(model(x := samples(1, rows=33)), x @ two_layers()[1], 1e-4, 1e-3)
    busiest, *_ = rows(log, "name", "(SELECT name, -count(*) AS id FROM trials JOIN tasks ON task = key GROUP BY key)")
    assert busiest.endswith("@10")


@pytest.mark.parametrize(("gflops", "stops"), [(0.52, True), (5, False)])
def test_a_job_stops_at_the_roofline_and_says_so(devices, log, monkeypatch, gflops, stops):
    devices.is_this_machine, roofline = True, Roofline(gflops, (Level("memory", np.inf, 1e6),))
    monkeypatch.setattr(importlib.import_module("tilewright.driver.tune"), "_roofline", lambda threads: roofline)
    result = tune(matmul(), log, trials=9)
    assert (result.trials, "roofline" in result.stopped) == ((1, True) if stops else (9, False))


@pytest.mark.full
@pytest.mark.parametrize("rows", [None, "batch"])
def test_a_whole_job_in_real_workers(log, rows):
    graph, feeds = network(rows=rows)
    data = [{"image": np.random.default_rng(n).standard_normal(feeds["image"].shape, np.float32)} for n in range(4)]
    result = tune(graph, log, seconds=15, error_budget=0.02, calibration=data)
    [found], [expected] = result.model.run(feeds), tw.compile(graph, log=False).run(feeds)
    assert result.graph_trials and result.error <= 0.02 and result.after <= result.before
    assert np.linalg.norm(found - expected) <= 0.03 * np.linalg.norm(expected)
