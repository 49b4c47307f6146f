import itertools
import json
import shutil
from dataclasses import replace

import pytest

from tilewright.errors import LogError, OptionError
from tilewright.tuning_logs import Changes, TuningLog, export_jsonl, import_jsonl, merge, prune
from tilewright.tuning_logs.exchange import MAX_LINE_BYTES
from tilewright.tuning_logs.records import MAX_LONG_TEXT, MAX_SHORT_TEXT


def contents(path):
    with TuningLog.open(path, write=False) as log:
        return log.tasks(), list(log.trials()), log.select("winners", "true ORDER BY uid")


@pytest.fixture
def exported(log, path, tmp_path, task, trial):
    """A JSON Lines file of four lines: a task, a failure, a retired winner and a winner."""
    log.add_all([task, trial(status="timeout", seconds=None, error="two\nlines \u2028 é")])
    log.set_winner(trial(seconds=0.1 + 0.2))
    log.set_winner(trial())
    assert export_jsonl(path, tmp_path / "log.jsonl") == 4
    return tmp_path / "log.jsonl"


def test_import_restores_an_export_and_is_idempotent(exported, path, tmp_path):
    assert import_jsonl(exported, tmp_path / "new.db") == Changes(tasks=1, trials=1, winners=2, retired=0)
    assert import_jsonl(exported, tmp_path / "new.db") == Changes(tasks=0, trials=0, winners=0, retired=0)
    assert contents(tmp_path / "new.db") == contents(path)


def test_byte_order_marks_crlf_and_blank_lines_are_fine(exported, path, tmp_path):
    exported.write_bytes(b"\xef\xbb\xbf" + exported.read_bytes().replace(b"\n", b"\r\n \r\n\n").rstrip())
    import_jsonl(exported, tmp_path / "new.db")
    assert contents(tmp_path / "new.db") == contents(path)


def test_a_whole_number_may_have_a_point(exported, path, tmp_path, task):
    exported.write_text(exported.read_text().replace(str(task.flops), f"{task.flops}.0"))
    import_jsonl(exported, tmp_path / "new.db")
    assert contents(tmp_path / "new.db") == contents(path)


def test_the_largest_records_fit_on_a_line(log, path, tmp_path, task, trial):
    short = dict.fromkeys(("task", "target", "rule", "uid", "job", "error"), "\1" * MAX_SHORT_TEXT)
    trace = "0" + "\n" * (MAX_LONG_TEXT - 1)
    log.add_all([replace(task, expression="\U0001f600" * MAX_LONG_TEXT), trial(trace=trace, **short)])
    export_jsonl(path, tmp_path / "log.jsonl")
    assert import_jsonl(tmp_path / "log.jsonl", tmp_path / "new.db") == Changes(tasks=1, trials=1, winners=0, retired=0)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"kind": ', "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b"\xff\xfe", "not UTF-8"),
        (b'{"kind": "trial", "version": 1}', "lacks uid, task"),
        (b"[" * 100_000, "nested"),
        (b"9" * 5000, "not valid JSON"),
        (b" " * MAX_LINE_BYTES, "longer than 16 MiB"),
        ({"version": 3}, "newer release"),
        ({"version": None}, "version must be 1"),
        ({"kind": []}, "kind must be one of task, trial, winner"),
        ({"colour": "red"}, "colour"),
        ({"seconds": "fast"}, "seconds must be a finite number"),
        ({"status": {}}, "status must be one of ok, cut"),
    ],
    ids=itertools.count(),
)
def test_a_bad_line_is_named_and_changes_nothing(exported, tmp_path, files, bad, cause):
    good = exported.read_bytes()
    line = json.dumps(json.loads(good.splitlines()[1]) | bad).encode() if isinstance(bad, dict) else bad
    exported.write_bytes(good + b"\n" + line + b"\n")
    TuningLog.open(tmp_path / "old.db", write=True).close()
    before = files()
    for into in ("old.db", "new.db"):
        with pytest.raises(LogError, match=rf"^cannot import \S*log\.jsonl, line 6: .*{cause}"):
            import_jsonl(exported, tmp_path / into)
    assert files() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_exports_that_windows_saved_and_joined(exported, tmp_path, encoding):
    expected = import_jsonl(exported, tmp_path / "plain.db")
    lines = exported.read_text().splitlines()
    exported.write_bytes(b"".join(f"{line}\r\n".encode(encoding) for line in lines))
    assert import_jsonl(exported, tmp_path / "new.db") == expected


def test_utf_16_that_is_cut_within_a_character(exported, tmp_path):
    exported.write_bytes(exported.read_text().encode("utf-16")[:-1])
    with pytest.raises(LogError, match=r"log\.jsonl: it is not UTF-16"):
        import_jsonl(exported, tmp_path / "new.db")


def test_retirement_survives_merging_in_either_direction_and_pruning(log, path, tmp_path, task, trial):
    log.set_winner(trial(seconds=1))
    stale = shutil.copy(path, tmp_path / "stale.db")
    successor = log.set_winner(trial(seconds=2))
    prune(path, keep=0)
    assert merge([stale], path) == Changes(tasks=0, trials=0, winners=0, retired=0)
    for number, sources in enumerate([(stale, path), (path, stale)]):
        merge(sources, tmp_path / f"{number}.db")
        assert contents(tmp_path / f"{number}.db") == contents(path)
    assert merge([path], stale) == Changes(tasks=0, trials=0, winners=1, retired=1)
    assert contents(stale) == contents(path)
    assert log.winners(task.key, "zen3") == [successor]


def test_independent_winners_both_survive_a_merge(log, path, tmp_path, task, trial):
    ours = log.set_winner(trial(seconds=2))
    with TuningLog.open(tmp_path / "other.db", write=True) as other:
        theirs = other.set_winner(trial(seconds=1))
    merge([tmp_path / "other.db", path], path)
    assert log.winners(task.key, "zen3") == [theirs, ours]


def test_mistaken_paths_change_nothing(exported, path, tmp_path, files):
    missing, new = tmp_path / "missing", tmp_path / "new"
    before = files()
    for mistake, cause in [
        (lambda: merge([path, exported], new), "not a Tilewright tuning log"),
        (lambda: merge([path], exported), "not a Tilewright tuning log"),
        (lambda: import_jsonl(missing, new), "cannot read"),
        (lambda: export_jsonl(missing, exported), "no such file"),
        (lambda: export_jsonl(path, path), "it is a tuning log"),
        (lambda: export_jsonl(missing, path), "it is a tuning log"),
        (lambda: prune(missing, keep=1), "no such file"),
    ]:
        with pytest.raises(LogError, match=cause):
            mistake()
    assert files() == before


def test_prune_keeps_the_fastest_of_each_task_and_target_and_the_winners(log, path, trial):
    kept = [trial(seconds=2), trial(seconds=3), trial(seconds=9, target="other chip")]
    failures = [trial(status="crash", seconds=None, error="x" * 5000) for _ in range(20)]
    log.add_all([*kept, trial(seconds=4), trial(status="cut", seconds=1), *failures])
    winner = log.set_winner(trial(seconds=9))
    size = path.stat().st_size
    assert prune(path, keep=2) == 22
    assert list(log.trials()) == kept
    assert log.standing_winners() == [winner]
    assert path.stat().st_size < size / 2
    with pytest.raises(OptionError, match="keep"):
        prune(path, keep=-1)
