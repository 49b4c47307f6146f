"""The tuning log: a SQLite file that remembers every measured schedule. See `docs/reference/tuning-logs.md`."""

from tilewright.tuning_logs.exchange import export_jsonl, import_jsonl, merge, prune
from tilewright.tuning_logs.records import STATUSES, GraphDecision, Mixture, TaskInfo, Trial, Use
from tilewright.tuning_logs.store import Changes, TuningLog

__all__ = [
    "STATUSES",
    "Changes",
    "GraphDecision",
    "Mixture",
    "TaskInfo",
    "Trial",
    "TuningLog",
    "Use",
    "export_jsonl",
    "import_jsonl",
    "merge",
    "prune",
]
