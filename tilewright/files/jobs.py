"""Which files a command or a call reads and writes, so that it never writes one that it reads.

Only the code that reads a model knows which further files that brings in. So each reader notes its file in the running
job, a command claims its outputs at its start, and whichever of the two comes second is refused.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Job:
    inputs: dict[str, str] = field(default_factory=dict)  # What each file is, by its real path.
    outputs: dict[str, str] = field(default_factory=dict)  # The same, by its path as the user gave it.
    checks: list[Callable[[], object]] = field(default_factory=list)  # Each raises if a mapped input has changed.

    def check_inputs(self) -> None:
        for check in self.checks:
            check()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Whatever was made from an input that changed meanwhile is void, and so is any error that came of it."""
        token = _current.set(self)
        try:
            yield
        except Exception:
            self.check_inputs()
            raise
        finally:
            _current.reset(token)
        self.check_inputs()


_current: ContextVar[Job] = ContextVar("job")


def current_job() -> Job:
    """Outside any job, an empty one that nobody else sees."""
    return _current.get(None) or Job()


@contextmanager
def job(inputs: Mapping[str, str] | None = None) -> Iterator[None]:
    """Also a decorator. A job inside another shares its files. `inputs` are those of a result that it takes up."""
    outer = current_job()
    outer.inputs.update(inputs or {})
    with Job(outer.inputs, outer.outputs).running():
        yield


def note_input(path: PathLike, what: str) -> None:
    """`what` completes "it is", as "the model" does."""
    running, real = current_job(), os.path.realpath(path)
    if real not in running.inputs:
        running.inputs[real] = what
        for output in running.outputs:
            refuse_among(output, {real: what})


def refuse_among(output: PathLike, files: Mapping[str, str]) -> None:
    for other, what in files.items():
        if _same_file(output, other):
            raise FileError(f"will not write {os.fspath(output)}, because it is {what}; choose another output")


def _same_file(one: PathLike, other: PathLike) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
