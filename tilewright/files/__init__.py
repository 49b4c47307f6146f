"""Where Tilewright keeps its files, and how it writes them without losing any. Start at `writing.py`."""

from tilewright.files.destinations import claim_output
from tilewright.files.jobs import Job, PathLike, current_job, job, note_input
from tilewright.files.lfs import refuse_lfs_pointer
from tilewright.files.places import cache_folder, default_log
from tilewright.files.writing import write_atomically, write_together

__all__ = [
    "Job",
    "PathLike",
    "cache_folder",
    "claim_output",
    "current_job",
    "default_log",
    "job",
    "note_input",
    "refuse_lfs_pointer",
    "write_atomically",
    "write_together",
]
