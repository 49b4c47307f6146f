"""Tuning, files, threads and mistakes, for a model on the NPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.small_models import check_state_on_a_device
from tests.targets.npu.chips import assert_outputs, chip, cycles, on_cpu, setting
from tests.targets.npu.networks import window_network
from tilewright import te
from tilewright.autotune.transfer import describe
from tilewright.relay_like import GraphBuilder
from tilewright.runtime.format import twm
from tilewright.runtime.model import first_program
from tilewright.targets import parse_target
from tilewright.targets.lowered import lower_task, new_schedule, sample_schedule
from tilewright.tuning_logs import Trial, TuningLog


def two_layers(rows=200, width=96):
    b, rng = GraphBuilder(), np.random.default_rng(0)
    x = b.input("x", (rows, width), "int8")
    for _ in range(2):
        x = b.cast(b.byte_matmul(x, rng.integers(-128, 128, (width, width), np.int8)), dtype="int8")
    return b.finish(x), {"x": rng.integers(-128, 128, (rows, width), np.int8)}


def tune(graph, target, log, trials=10, **options):
    return tw.tune(graph, target, log=log, trials=trials, threads=1, progress=False, **options)


def logged(path):
    with TuningLog.open(path, write=False) as log:
        return [(trial.task, trial.target, trial.trace, trial.seconds) for trial in log.trials()]


def test_tuning_is_repeatable_resumes_and_belongs_to_one_hardware_description(tmp_path):
    (graph, feeds), log, target = two_layers(), tmp_path / "a.db", "npu:cores=2"
    untuned, result = cycles(tw.compile(graph, target, log=False)), tune(graph, target, log)
    assert_outputs(result.model.run(feeds), on_cpu(graph, feeds))
    assert (result.before, result.after) == pytest.approx((untuned * 1e-9, cycles(result.model) * 1e-9))
    assert cycles(result.model) <= untuned and result.trials == 10 and not result.failures
    assert cycles(tw.compile(graph, target, log=log, require_tuned=True)) == cycles(result.model)

    first = logged(log)
    tune(graph, target, tmp_path / "b.db")
    assert logged(tmp_path / "b.db") == first

    assert cycles(tune(graph, target, log, trials=4).model) <= cycles(result.model)
    assert len({trial[:3] for trial in logged(log)}) == len(first) + 4

    assert tw.compile(graph, chip(tmp_path, 2), log=log).report.tuned == 2
    other = tw.compile(graph, chip(tmp_path, 2, dram_latency=101), log=log).report
    assert other.tuned == 0 and all("it was tuned for npu:cores=2" in why for _, why in other.misses)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
def test_tuning_never_makes_a_network_slower(seed, tmp_path):
    (model, feeds), options = window_network(3000 + seed), setting(seed, tmp_path)
    result = tw.tune(model, log=False, trials=40, seed=seed, progress=False, **options)
    assert_outputs(result.model.run(feeds), on_cpu(model, feeds))
    assert cycles(result.model) <= cycles(tw.compile(model, log=False, **options)) and not result.failures


def test_tuning_a_model_that_leaves_the_npu_nothing():
    b = GraphBuilder()
    result = tune(b.finish(b.neg(b.input("x", (4,), "float16"))), "npu", False)
    assert result.trials == 0 and result.before == result.after == pytest.approx(1e-9)


def test_tuning_a_tensor_expression_by_the_rules_and_by_a_template():
    a, b = te.placeholder((90, 64), "int8", "A"), te.placeholder((64, 40), "int8", "B")
    k = te.reduce_axis((0, 64))
    c = te.compute((90, 40), lambda i, j: te.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), k), "C")

    def template(s):
        tile, rows = s.cache_write(c, "scratchpad"), s.sample_choice([1, 8, 45], 1)
        outer, _ = s[c].split(c.op.axis[0], rows)
        for stage in (tile, *(s.cache_read(operand, "scratchpad", [tile]) for operand in (a, b))):
            s[stage].compute_at(s[c], outer)
        s[tile].tensorize(tile.op.axis[0], tw.intrinsics.array_matmul(rows, 40, 64))

    x, y = (np.random.default_rng(0).integers(-128, 128, t.shape, np.int8) for t in (a, b))
    for rule in (None, template):
        result = tune([a, b, c], "npu", False, trials=6, template=rule)
        assert_outputs([result.model(x, y)], [x.astype(np.int32) @ y])
        assert result.after <= result.before and not result.failures


def test_a_record_that_would_overwrite_a_tensor_on_chip_is_skipped(tmp_path):
    (graph, feeds), name = two_layers(400, 128), chip(tmp_path, scratchpad_bytes=98304, dram_bytes_per_cycle=4)
    target = parse_target(name, 1)
    task = target.plan(graph, 2, lambda *_: None).calls[1].task
    assert dict(task.notes)["on_chip"]
    # The same expression, told that it has the scratchpad to itself, and with the largest tiles that it may then have.
    greedy = replace(task, notes=tuple((dict(task.notes) | {"scratchpad": 98304}).items()))
    schedule = sample_schedule(greedy, target.schedule, lambda name, options, default: max(options))
    with TuningLog.open(tmp_path / "log.db", write=True) as log:
        log.add_task(describe(task))
        log.set_winner(Trial(task.key, target.key, target.rule, schedule.trace, "ok", 1e-6))
    with pytest.warns(UserWarning, match="stale tuning record.*does not fit the scratchpad"):
        model = tw.compile(graph, name, log=tmp_path / "log.db")
    assert model.report.tuned == 0
    assert_outputs(model.run(feeds), on_cpu(graph, feeds))
    with pytest.raises(tw.ScheduleError, match="does not fit the scratchpad"):
        target.simulation.cycles(lower_task(task, new_schedule(task).replay(schedule.trace), target))


def test_a_saved_model_runs_in_a_process_without_the_compiler_or_the_description(tmp_path):
    graph, feeds = two_layers()
    tw.compile(graph, chip(tmp_path, 4, array_rows=16), log=False).save(tmp_path / "m.twm")
    (tmp_path / "chip.toml").unlink()
    np.save(tmp_path / "x.npy", feeds["x"])
    script = (
        "import sys, numpy as np, tilewright as tw; folder = sys.argv[1];"
        "np.save(folder + '/y.npy', tw.load(folder + '/m.twm')(np.load(folder + '/x.npy')));"
        "assert 'tilewright.targets' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
    assert_outputs([np.load(tmp_path / "y.npy")], on_cpu(graph, feeds))


def test_threads_share_a_model():
    graph, feeds = two_layers()
    model, reference = tw.compile(graph, "npu:cores=2", log=False, opt_level=1), tw.compile(graph, log=False)
    inputs = [np.roll(feeds["x"], n) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_outputs(list(pool.map(model, inputs)), [reference(x) for x in inputs])


def test_a_damaged_instruction_stream_is_refused(tmp_path):
    program, path = first_program(tw.compile(two_layers()[0], "npu", log=False)), tmp_path / "m.twm"
    [(symbol, code)] = program.kernels.items()
    twm.write(program, path)
    path.write_bytes(path.read_bytes().replace(code[-60:], bytes(60)))
    with pytest.raises(tw.FileError, match="checksum"):
        tw.load(path)
    # Damage from before the checksum was taken.
    twm.write(replace(program, kernels={symbol: code[:-5]}), path)
    with pytest.raises(tw.TilewrightError, match=r"instruction \d+"):
        tw.load(path).run(two_layers()[1])


def test_a_float_model_is_told_how_to_quantise():
    b = GraphBuilder()
    graph = b.finish(b.matmul(b.input("x", (4, 4), "float32"), np.ones((4, 3), np.float32)))
    with pytest.raises(tw.UnsupportedError, match="tilewright quantize"):
        tw.compile(graph, "npu")


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("cores=17", "from 1 to 16"),
        ("chips=9", "from 1 to 8"),
        ("pipeline=yes", "true or false"),
        ("mac_pj=nan", "picojoules"),
        ("array_rows=1024", "one tile"),
        ("cores=two", "whole number"),
        ("cores=-1", "from 1 to 16"),
        ("cores=" + "1" * 5000, "whole number"),
        ("cores=2,cores=2", "each once"),
        ("cores", "FIELD=VALUE"),
        ("lanes=8", "Did you mean vector_lanes"),
        ("config=missing.toml", "cannot read missing.toml"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_targets(items, message):
    with pytest.raises(tw.TargetError, match=message):
        tw.compile(two_layers()[0], f"npu:{items}")


@pytest.mark.parametrize(("field", "value"), [("scratchpad_bytes", 100), ("array_rows", 0), ("colour", 1)])
def test_impossible_hardware_names_its_field(field, value, tmp_path):
    with pytest.raises(tw.TargetError, match=f"chip.toml.*{field}"):
        tw.compile(two_layers()[0], chip(tmp_path, **{field: value}))


def test_state_stays_on_the_device_and_is_saved(tmp_path):
    check_state_on_a_device("npu", tmp_path)
