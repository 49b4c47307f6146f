import json
import re
from dataclasses import replace

import pytest

from tests.pages import Page
from tilewright.reports import series
from tilewright.reports import tuning as report
from tilewright.tuning_logs.summary import summarise


@pytest.fixture
def page(log, path, tmp_path):
    def make():
        report.write_report(path, tmp_path / "report.html")
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return make


def test_the_curve_counts_every_trial_but_only_measured_ones_improve_it(log, trial):
    outcomes = [("crash", None), ("ok", 3), ("ok", 4), ("cut", 1), ("ok", 2), ("ok", 2)]
    log.add_all(reversed([trial(status=status, seconds=seconds) for status, seconds in outcomes]))
    [summary] = summarise(log)
    assert series.convergence(log, summary, 100) == series.Convergence(
        measured=[(2, 3), (3, 4), (5, 2), (6, 2)], improvements=[(2, 3), (5, 2)]
    )


def test_thinning_keeps_the_record_and_samples_tasks_that_take_turns(log, trial):
    log.add_all(trial(task="ab"[n % 2], seconds=1000 - n, predicted=1 + n % 2) for n in range(1000))
    curve = series.convergence(log, summarise(log)[1], 10)
    assert (len(curve.improvements), curve.improvements[0], curve.improvements[-1]) == (10, (1, 999), (500, 1))
    total, points = series.predictions(log, 100)
    assert total == 1000 and 90 <= len(points) <= 100
    assert 40 <= sum(predicted == 1 for _, predicted in points) <= 60


def test_the_page_has_every_part_and_needs_nothing_else(log, task, trial, page):
    trace = json.dumps({"version": 1, "steps": [["decided", None, ["width", 8], {}], ["unroll", 1, [3], {}]]})
    log.add_all([task, trial(seconds=0.004, predicted=0.006), trial(status="crash", seconds=None, error="SIGBUS")])
    log.set_winner(trial(seconds=0.002, trace=trace))
    made = page()
    for expected in ("matmul", task.expression, "2 ms", "82.1 GFLOP/s", "1.50", "SIGBUS", "width", "s1.unroll(3)"):
        assert expected in made.text
    assert made.tags.count("svg") == 2
    assert not re.search(r'<script|<link|src=|url\(|@import|https?:|href="[^#]', made.source)


def test_hostile_text_stays_text(log, task, trial, page):
    evil = "<x-evil onload='a'>\"></pre></title><!--&lt;\x1b"
    steps = [["decided", None, [evil, evil], {}], [evil, 0, [evil, {"intrinsic": evil}], {evil: 1}]]
    hostile = {"task": evil, "target": evil, "rule": evil, "job": evil}
    log.add_all(
        [
            replace(task, key=evil, name=evil, expression=evil),
            trial(**hostile, trace=json.dumps({"version": 1, "steps": steps})),
            trial(**hostile, status="wrong", error=evil),
            trial(trace=json.dumps(evil)),
        ]
    )
    made = page()
    assert "x-evil" not in made.tags and "onload" not in made.attributes
    assert "<x-evil" not in made.source and "\x1b" not in made.source
    assert evil.replace("\x1b", r"\x1b") in made.text


@pytest.mark.parametrize("times", [[], [0], [1], [0.00087], [5e-324, 1.7e308], [1e-12, 1e6], [None]])
def test_awkward_times_are_drawn_or_left_out(log, task, trial, page, times):
    log.add_all([task, *(trial(status="crash" if x is None else "ok", seconds=x, predicted=x) for x in times)])
    assert not re.search(r"\b(nan|inf)\b", page().source)


def test_the_page_stops_growing(log, trial, page, monkeypatch):
    for limit in ("MAX_ROWS", "MAX_SECTIONS", "MAX_CURVE_POINTS", "MAX_PREDICTIONS"):
        monkeypatch.setattr(report, limit, 5)
    sizes = []
    for tasks, trials in ((6, 10), (30, 100)):
        log.add_all(trial(task=f"{n % tasks}", seconds=1 + n % 7, predicted=2) for n in range(tasks * trials))
        sizes.append(len(page().source))
    assert sizes[1] < 1.1 * sizes[0]
    assert "The 5 of 30 with the most trials" in page().text
