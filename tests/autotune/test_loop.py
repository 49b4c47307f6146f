"""The tuner's decisions, on made-up times."""

import json
import statistics
from collections import Counter
from dataclasses import replace

import pytest

import tilewright as tw
from tests.autotune.jobs import BEST, assert_multiplies, bowl, layers, matmul, rows, tiling, tune, winners
from tilewright.autotune import tuner
from tilewright.autotune.devices import Outcome
from tilewright.autotune.transfer import Neighbours
from tilewright.errors import LogError, OptionError
from tilewright.schedule.trace import decisions
from tilewright.tuning_logs import TaskInfo, TuningLog, merge


def tune_tiles(log, tensors=None, sizes=(2, 4, 32), **options):
    tensors = tensors or matmul()
    return tune(tensors, log, template=tiling(tensors[2], sizes), **{"trials": 100, **options})


def copy_winner(source, destination, **changes):
    with TuningLog.open(source, write=False) as old, TuningLog.open(destination, write=True) as new:
        new.add_all(old.tasks())
        return new.set_winner(replace(old.standing_winners()[0], **changes))


def test_equal_kernels_are_one_task(fake, log):
    fake(lambda request: 1e-3)
    result = tune(layers(32, 32, 32, 32), log, trials=4, opt_level=0)
    assert len(set(rows(log, "task"))) == 1
    assert (result.model.report.kernels, result.model.report.tuned) == (3, 3)


@pytest.mark.parametrize("trials", [1, 2, 13])
def test_the_trials_are_those_of_the_whole_job_and_each_is_a_row(fake, log, trials):
    fake(lambda request: 1e-3 + len(request.trace) % 7 * 1e-4)
    assert tune(layers(16, 32, 48, 64), log, trials=trials).trials == len(rows(log)) == trials


@pytest.mark.parametrize("strategy", ["guided", "random"])
def test_a_resumed_job_repeats_nothing_and_ends_with_its_space(fake, log, strategy):
    fake()
    counts = [tune_tiles(log, trials=trials, strategy=strategy).trials for trials in (10, 100, 100)]
    assert counts == [10, 3**3 + 1 - 10, 0]  # The rules' own schedule is the one beyond the template's.
    assert len(set(rows(log))) == len(rows(log))
    assert list(map(decisions, winners(log))) == [BEST]


def test_guided_search_beats_random_search(fake, tmp_path):
    def best(strategy, seed):
        log, tensors = tmp_path / f"{strategy}{seed}.db", matmul()
        tune(tensors, log, template=tiling(tensors[2]), trials=48, strategy=strategy, seed=seed)
        return min(rows(log, "seconds"))

    fake()
    guided, random = (statistics.mean(best(name, seed) for seed in range(4)) for name in ("guided", "random"))
    assert guided < random


def test_time_goes_to_the_task_with_most_to_gain(fake, log):
    def cost(request):
        return times.setdefault(request.workload.key, 1e-5 if times else 1e-2)

    times = {}
    fake(cost)
    tune(layers(64, 96, 48), log, trials=34, strategy="random")
    assert sorted((times[task], n) for task, n in Counter(rows(log, "task")).items()) == [(1e-5, 1), (1e-2, 33)]


def test_a_task_that_gains_nothing_stops(fake, log, monkeypatch):
    monkeypatch.setattr(tuner, "PATIENCE", 9)
    fake(lambda request: 1e-3)
    assert tune_tiles(log).trials == 9


@pytest.mark.parametrize("chip", [{}, {"target": "cpu:another-chip"}], ids=["this chip", "another chip"])
def test_a_new_task_starts_from_its_neighbours_winner(fake, log, tmp_path, chip):
    fake()
    tune_tiles(tmp_path / "old.db")
    copy_winner(tmp_path / "old.db", log, **chip)
    tune_tiles(log, matmul(64, 64, 65), sizes=(1, 2, 4, 8, 16, 32, 64), trials=3, transfer=True)
    assert BEST in map(decisions, rows(log))


def test_tasks_without_winners_do_not_crowd_out_a_neighbour(fake, log):
    fake()
    tune_tiles(log)
    with TuningLog.open(log, write=False) as opened:
        won = opened.standing_winners()
    tasks = [TaskInfo(f"{n:064x}", "task", "", 1, (float(n),)) for n in range(50)]
    known = [(task, list) for task in tasks[:-1]] + [(tasks[-1], lambda: won)]
    assert Neighbours(known).decisions(tasks[0]) == [BEST]


@pytest.mark.filterwarnings("error:.*stale")
def test_another_chips_faster_record_is_not_used(fake, log, tmp_path):
    fake()
    tune_tiles(log)
    other = tmp_path / "other.db"
    copy_winner(log, other, target="cpu:another-chip", trace='[["unusable"]]', seconds=1e-9)
    merge([other], log)
    assert len(winners(log)) == 2
    # Replaying the other chip's trace would warn.
    model = tw.compile(matmul(), log=log, threads=1, require_tuned=True)
    assert_multiplies(model, matmul())
    with pytest.raises(LogError, match="tuned for cpu:another-chip, not for"):
        tw.compile(matmul(), log=other, threads=1, require_tuned=True)


def test_a_stale_record_is_skipped_and_then_replaced(fake, log):
    fake()
    tune_tiles(log)
    [good] = winners(log)
    with TuningLog.open(log, write=True) as opened:
        opened.set_winner(replace(opened.standing_winners()[0], trace=json.dumps([["no_such_primitive"]])))
    with pytest.warns(UserWarning, match="stale"):
        model = tw.compile(matmul(), log=log, threads=1)
    assert "no longer fits" in model.report.misses[0][1]
    assert_multiplies(model, matmul())
    with pytest.warns(UserWarning, match="stale"):
        tune_tiles(log)
    assert winners(log) == [good]


def test_compile_applies_the_log_and_explains_misses(fake, log):
    fake()
    tune_tiles(log, trials=3)
    assert tw.compile(matmul(), log=log, threads=1, require_tuned=True).report.tuned == 1
    for source, options, reason in [
        (matmul(3, 5, 7), {"log": log, "threads": 1}, "no trials of it"),
        (matmul(), {"log": log, "threads": 2}, "it was tuned for"),
        (matmul(), {"log": False}, "switched off"),
    ]:
        assert reason in tw.compile(source, **options).report.misses[0][1]
        with pytest.raises(LogError, match=reason):
            tw.compile(source, require_tuned=True, **options)


def test_a_wrong_candidate_never_wins(fake, log):
    def cost(request):
        return Outcome("wrong") if request.thorough and decisions(request.trace) == BEST else bowl(request)

    fake(cost, in_model=lambda build: 1 / (1 + build))
    tune_tiles(log)
    assert BEST in map(decisions, rows(log))
    assert winners(log) and BEST not in map(decisions, rows(log, table="winners"))


@pytest.mark.parametrize(("in_model", "kept"), [(0.5, True), (2.0, False)])
def test_a_winner_stays_only_if_it_is_faster_in_the_model(fake, log, in_model, kept):
    devices = fake(in_model=lambda build: in_model if build else 1.0)
    result = tune_tiles(log)
    [winner] = winners(log)
    assert decisions(winner) == BEST if kept else winner == devices.requests[0].workload.default_trace
    assert (result.before, result.after) == (1, min(in_model, 1))


def test_the_end_to_end_timing_withdraws_winners_that_slow_the_model(fake, log):
    def in_model(build):
        races.extend([None] * (build == 0))
        return 1.0 if build == 0 else 0.5 if len(races) == 1 else 2.0

    races = []
    devices = fake(in_model=in_model)
    result = tune_tiles(log)
    assert winners(log) == [devices.requests[0].workload.default_trace]
    assert result.after == result.before


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("seconds", value) for value in (0, -1, float("nan"), float("inf"), "5")],
        *[("trials", value) for value in (0, 2.5, "5")],
        *[("cluster", value) for value in ("", 8786)],
        ("seed", None),
        ("strategy", "best"),
        ("template", "tiles"),
        ("log", 3),
    ],
)
def test_bad_options_are_named(log, option, value):
    with pytest.raises(OptionError, match=option):
        tw.tune(matmul(), **{"log": log, option: value})


def test_a_graph_takes_no_template(log):
    with pytest.raises(OptionError, match="list of tensor expressions"):
        tune(layers(8, 8), log, template=lambda s: None)
