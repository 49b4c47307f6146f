"""Running users' own Python code. A plugin registers converters, operators, intrinsics and targets as it runs."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from tilewright.errors import FileError, OptionError
from tilewright.files import PathLike, note_input

GROUP = "tilewright.plugins"

_loading = threading.RLock()
_loaded: set[metadata.EntryPoint] = set()


def load_plugins(files: Any = None) -> None:
    """Those that installed packages declare, and then these files. Each is run once."""
    with _loading:
        for entry in _installed():
            if entry not in _loaded:
                _loaded.add(entry)  # Already now, since it may compile something as it is imported.
                try:
                    with _blaming(f"the plugin {entry.name!r} ({entry.value}) of the package {entry.dist.name}"):
                        if callable(found := entry.load()):
                            found()
                except BaseException:
                    _loaded.remove(entry)
                    raise
    for path in python_files(files, "plugins is a list of Python files"):
        run_file(path, "the plugin")


def python_files(given: Any, wanted: str) -> list[PathLike]:
    files = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, str | os.PathLike) for each in files):
        raise OptionError(f"{wanted}, not {given!r}")
    return files


def run_file(path: PathLike, what: str) -> ModuleType:
    """A Python file as a module. It runs again only if it has changed."""
    note_input(path, what)
    try:
        code = Path(path).read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {what} {os.fspath(path)}: {error.strerror}") from None
    place = os.path.abspath(path)
    name = f"tilewright_user_{hashlib.sha256(os.fsencode(place) + code).hexdigest()[:16]}"
    with _loading:
        if name not in sys.modules:
            sys.modules[name] = module = ModuleType(name)
            module.__file__ = place
            try:
                with _blaming(f"{what} {os.fspath(path)}"):
                    exec(compile(code, place, "exec", dont_inherit=True), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
            # The tuner's workers cannot import it, so its classes and functions travel whole.
            cloudpickle.register_pickle_by_value(module)
        return sys.modules[name]


def describe_failure(error: BaseException) -> str:
    """An exception from a user's code, with the last line of it that ran."""
    package = os.path.dirname(__file__) + os.sep
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if not (each.filename.startswith((package, "<")) or "importlib" in each.filename)]
    where = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}{where}: {error}"


@cache
def _installed() -> list[Any]:
    return sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name)


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise FileError(f"{culprit} cannot be loaded: {describe_failure(error)}") from error
