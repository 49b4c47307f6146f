"""The tuning log: a SQLite file that remembers every measured schedule. See `docs/reference/tuning-logs.md`."""

from tilewright.tuning_logs.exchange import export_jsonl, import_jsonl, merge, prune
from tilewright.tuning_logs.records import STATUSES, TaskInfo, Trial
from tilewright.tuning_logs.store import Changes, TuningLog

__all__ = ["STATUSES", "Changes", "TaskInfo", "Trial", "TuningLog", "export_jsonl", "import_jsonl", "merge", "prune"]
