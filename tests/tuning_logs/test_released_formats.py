"""Every release must open the samples beside this file. A new version of a format adds a sample, and edits none."""

from pathlib import Path

import pytest

from tilewright.tuning_logs import TuningLog, import_jsonl

HERE = Path(__file__).parent
LATER = {"decisions": "value", "mixtures": "error", "uses": "share"}


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize("sample", ["version_1.sql", "version_1.jsonl", "version_2.sql", "version_2.jsonl"])
def test_each_version_opens_for_ever(path, edit, sample, write):
    if sample.endswith(".sql"):
        edit(path, (HERE / sample).read_text())
    else:
        import_jsonl(HERE / sample, path)
    with TuningLog.open(path, write=write) as log:
        [task] = log.tasks()
        [winner] = log.winners(task.key, "zen3")
        later = [getattr(x, name) for table, name in LATER.items() for x in log.select(table, "true")]
        assert later == (['"row-major"', 0.004, 0.5] if "2" in sample else [])
        assert (task.name, task.flops, task.descriptor) == ("double", 64, (1.0, 0.5))
        assert (winner.uid, winner.seconds, winner.rule) == ("w2", 0.002, "injective@1")
        assert '["1.width",16]' in winner.trace
        assert [each.uid for each in log.select("winners", "retired")] == ["w1"]
        assert [(each.status, each.seconds, each.predicted, each.error) for each in log.trials()] == [
            ("ok", 0.003, None, ""),
            ("crash", None, None, "SIGSEGV"),
            ("ok", 0.0021, 0.001, ""),
        ]
