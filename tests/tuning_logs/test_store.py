from dataclasses import replace

import numpy as np
import pytest

from tilewright.errors import LogError, OptionError
from tilewright.tuning_logs import TuningLog, store


def test_records_come_back_exactly(path, task, trial):
    awkward = "'); DROP TABLE trials; -- ?1 :uid \0 \u2028 é"
    trials = [
        trial(seconds=0.1 + 0.2, predicted=1e-300, trace='{"a":  1.10}'),
        trial(status="crash", seconds=None, error=awkward, job=awkward, target=awkward),
        trial(seconds=np.float32(0.5), uid="007"),
    ]
    with TuningLog.open(path, write=True) as log:
        log.add_task(task)
        log.add_task(replace(task, name="another name"))
        for each in trials + trials:
            log.add(each)
    with TuningLog.open(path, write=False) as log:
        assert log.tasks() == [task]
        assert list(log.trials()) == trials
        assert list(log.trials(target=awkward)) == [trials[1]]
        assert log.count() == 3


def test_filters_and_limit_go_by_age_not_by_insertion(log, task, trial, monkeypatch):
    monkeypatch.setattr(store, "BATCH", 2)
    trials = [trial(task=key, target=target) for _ in range(3) for key in (task.key, "b") for target in "xy"]
    log.add_all([task, replace(task, key="c"), *reversed(trials)])
    assert list(log.trials()) == trials
    assert list(log.trials(limit=5)) == trials[-5:]
    assert list(log.trials(limit=0)) == []
    assert list(log.trials(task="b", target="y", limit=2)) == [trials[7], trials[11]]
    assert list(log.trials(target="x")) == trials[::2]
    assert (log.targets("b"), log.targets("c")) == (["x", "y"], [])
    assert (log.tasks("x"), log.tasks("z"), len(log.tasks())) == ([task], [], 2)
    with pytest.raises(OptionError, match="limit"):
        log.trials(limit=-1)


def test_only_this_targets_winners_are_offered_fastest_first(log, task, trial):
    slow, fast = trial(seconds=3, winner=True), trial(seconds=2, winner=True)
    log.add_all([slow, fast, trial(seconds=1), trial(seconds=1, winner=True, target="other chip")])
    assert log.winners(task.key, "zen3") == [fast, slow]


def test_a_new_winner_retires_even_a_winner_that_once_timed_faster(log, task, trial):
    lucky, elsewhere = log.set_winner(trial(seconds=1)), log.set_winner(trial(target="other chip"))
    successor = log.set_winner(trial(seconds=2))
    assert log.winners(task.key, "zen3") == [successor]
    assert log.select("winners", "retired") == [replace(lucky, retired=True)]
    assert (log.standing_winners(), log.standing_winners("zen3")) == ([elsewhere, successor], [successor])


def test_a_winner_is_not_a_trial_but_its_task_and_target_are_known(log, task, trial):
    log.add_all([task, trial(target="arm")])
    log.set_winner(trial(predicted=2.0))
    assert (log.count(), [each.target for each in log.trials()]) == (1, ["arm"])
    assert (log.targets(task.key), log.tasks("zen3"), log.tasks("arm")) == (["arm", "zen3"], [task], [task])


def test_setting_a_logged_trial_or_the_incumbent_as_winner_makes_a_new_row(log, task, trial):
    candidate = trial()
    log.add(candidate)
    first = log.set_winner(replace(candidate, seconds=2))
    second = log.set_winner(first)
    assert log.winners(task.key, "zen3") == [second]
    assert (second.seconds, log.count()) == (2, 1)


def test_a_failure_to_set_the_winner_keeps_the_incumbent(log, path, task, trial, edit):
    incumbent = log.set_winner(trial())
    edit(path, "CREATE TRIGGER refuse BEFORE INSERT ON winners BEGIN SELECT raise(ABORT, 'no room'); END")
    with pytest.raises(LogError, match="no room"):
        log.set_winner(trial())
    assert log.winners(task.key, "zen3") == [incumbent]


def test_a_different_trial_under_a_known_uid_is_not_dropped_silently(log, trial):
    log.add(trial(uid="same"))
    with pytest.raises(LogError, match="different trial with the uid same"):
        log.add(trial(uid="same"))


def test_look_ups_take_as_many_steps_in_a_large_log_as_in_a_small_one(log, task, trial):
    def steps():
        ticks = []
        log._db.set_progress_handler(lambda: ticks.append(1), 1)
        log.winners(task.key, "zen3")
        log.targets(task.key)
        log.tasks("zen3")
        list(log.trials(task.key, "zen3", limit=2))
        log.set_winner(trial())
        log._db.set_progress_handler(None, 1)
        return len(ticks)

    log.add_all([task, trial(winner=True), trial(), trial()])
    small = steps()
    log.add_all(trial() for _ in range(2000))
    assert steps() <= 1.5 * small


@pytest.mark.parametrize(
    "fields",
    [
        {"status": "fine"},
        {"seconds": None},
        {"seconds": -1},
        {"seconds": float("nan")},
        {"seconds": 10**400},
        {"seconds": True},
        {"predicted": np.float32("inf")},
        {"trace": "[1,"},
        {"trace": "[NaN]"},
        {"trace": "[" * 65 + "]" * 65},
        {"trace": "[" * 100_000},
        {"target": ""},
        {"target": "\ud800"},
        {"winner": "yes"},
        {"winner": True, "status": "cut"},
        {"retired": True},
    ],
)
def test_a_senseless_trial_cannot_be_made(trial, fields):
    with pytest.raises(LogError, match=next(iter(fields))):
        trial(**fields)


def test_a_garbled_or_endless_error_message_is_mended(log, trial):
    crash = trial(status="crash", seconds=None, error="start \udcff" + "x" * 50_000 + "end")
    log.add(crash)
    assert list(log.trials()) == [crash]
    assert crash.error.startswith("start \\udcff") and crash.error.endswith("end") and len(crash.error) == 10_000


@pytest.mark.parametrize(
    "change",
    [
        "trials SET seconds = 'fast'",
        "trials SET seconds = NULL",
        "trials SET seconds = 1e999",
        "trials SET trace = x'00ff'",
        "trials SET trace = '{'",
        "trials SET status = 3",
        "trials SET created = 'today'",
        "winners SET seconds = 'fast'",
        "winners SET trace = '{'",
        "winners SET target = x'41'",
        "trials SET target = x'41'",
        "trials SET rule = CAST(x'ff' AS TEXT)",
        "tasks SET flops = 1.5",
        "tasks SET descriptor = '7'",
        "tasks SET descriptor = '[null]'",
        "tasks SET descriptor = x'ff'",
    ],
)
def test_a_row_edited_into_nonsense_is_a_log_error(log, path, task, trial, edit, change):
    log.add_all([task, trial(), trial(winner=True)])
    edit(path, f"UPDATE {change}")
    with pytest.raises(LogError, match=r"tuning\.db.*(is damaged|decode)"):
        log.tasks(), list(log.trials()), log.winners(task.key, "zen3"), log.targets(task.key)


def test_misuse_is_a_log_error(log, path, trial):
    with TuningLog.open(path, write=False) as reader, pytest.raises(LogError, match="reading only"):
        reader.add(trial())
    log.close()
    for call in (log.count, lambda: log.add(trial())):
        with pytest.raises(LogError, match="closed"):
            call()
