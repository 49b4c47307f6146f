"""The compiled models behind one network: one for each way in which it has been called."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import tilewright
from tilewright.errors import FileError, OptionError, UnsupportedError
from tilewright.files import write_atomically
from tilewright.integrations.pretrained.watching import Watch
from tilewright.runtime import forks
from tilewright.runtime.model import Model, first_program, load
from tilewright.runtime.tensors import from_tensor
from tilewright.targets import parse_target

INDEX, VERSION = "tilewright.json", 1

is_tracing = ContextVar("is_tracing", default=False)  # While it is set, a network runs its own `forward`.
_followed: ContextVar[Parts | None] = ContextVar("followed", default=None)


class Traced(NamedTuple):
    graph: Any
    form: Any  # As JSON: how its outputs are nested, or a decoder's habits.


@dataclass
class Part:
    model: Model
    form: Any
    trace: Callable[[], Traced] | None = None  # None if it has been loaded.
    _latest: tuple[list[Any], list[Any]] | None = field(default=None, init=False)

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        return self.model.run({port.name: x for port, x in zip(self.model.inputs, tensors)})

    def run_or_recall(self, tensors: Sequence[Any]) -> list[Any]:
        """For an encoder, which Whisper calls on the same sound to find its language and then to transcribe it."""
        given, latest = [(x.shape, from_tensor(x.cpu()).tobytes()) for x in tensors], self._latest
        if latest is None or latest[0] != given:
            latest = self._latest = given, self.run(tensors)
        return [x.clone() for x in latest[1]]


@dataclass
class Parts:
    options: Mapping[str, Any]
    known: dict[str, Part] = field(default_factory=dict)
    is_loaded: bool = False
    watch: Watch = field(init=False)
    _compiling: forks.Lock = field(default_factory=forks.Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        """A lock and a watch mean nothing in a copy, whose network makes a new watch."""
        return Parts, (self.options, {}, self.is_loaded), {"known": dict(self.known)}

    @property
    def _of_compile(self) -> dict[str, Any]:
        return {name: x for name, x in self.options.items() if name != "check_weights"}

    def use_gpu(self) -> None:
        """Unless a target has been named, the GPU becomes it."""
        if not (self.is_loaded or "target" in self.options):
            self.options, self.known = {**self.options, "target": "cuda"}, {}
        programs = [first_program(part.model) for part in self.known.values()]
        machines = [x.machine for x in programs if x] or [parse_target(self.options.get("target", "cpu")).machine]
        if not all(machine.is_gpu for machine in machines):
            raise UnsupportedError(f"the model is compiled for {machines[0].name}, and cannot move to a GPU")

    def follow(self, network: Any) -> None:
        """Forget the code if the network's weights have changed."""
        with self._compiling:  # Tracing replaces them for a while.
            if _followed.get() is not self and self.watch.has_changed():
                if self.is_loaded:
                    raise UnsupportedError(
                        "the model is compiled already, so its weights cannot change; change the one it was saved from"
                    )
                self.known, self.watch = {}, Watch(network, self.options)

    @contextmanager
    def following(self, network: Any) -> Iterator[None]:
        """Once for all the calls inside."""
        self.follow(network)
        token = _followed.set(self)
        try:
            yield
        finally:
            _followed.reset(token)

    def get(self, key: str, trace: Callable[[], Traced]) -> Part:
        if key not in self.known:
            with self._compiling:
                self.known[key] = self.known.get(key) or self._compile(key, trace)
        return self.known[key]

    def _compile(self, key: str, trace: Callable[[], Traced]) -> Part:
        if self.is_loaded:
            raise UnsupportedError(
                f"the folder has no code for the call {key}, but only for {'; '.join(self.known)}.\n"
                "  Make such a call before save_pretrained."
            )
        with _tracing():
            traced = trace()
        return Part(tilewright.compile(traced.graph, **self._of_compile), traced.form, trace)

    def tune(self, options: Mapping[str, Any]) -> Any:
        """Each part in turn, with an equal share of the budget. The result is that of the last."""
        from tilewright.driver.tune import DEFAULT_SECONDS

        if self.is_loaded:
            raise OptionError(
                "a folder that is compiled already cannot be tuned; tune the model that it was saved from"
            )
        given = {name: x for name, x in self._of_compile.items() if name != "require_tuned"} | dict(options)
        seconds = given.get("seconds", None if "trials" in given else DEFAULT_SECONDS)
        given |= {"seconds": seconds / len(self.known)} if seconds else {}
        given |= {"trials": max(given["trials"] // len(self.known), 1)} if given.get("trials") else {}
        for key, part in self.known.items():
            assert part.trace is not None
            with _tracing():
                traced = part.trace()
            result = tilewright.tune(traced.graph, **given)
            self.known[key] = replace(part, model=result.model)
        return result

    def save(self, folder: Path) -> None:
        for number, part in enumerate(self.known.values()):
            part.model.save(folder / f"part{number}.twm")
        with write_atomically(folder / INDEX) as file:
            file.write(json.dumps({"version": VERSION, "parts": [[k, x.form] for k, x in self.known.items()]}).encode())

    @classmethod
    def load(cls, folder: Path, threads: int | None) -> Parts:
        index = json.loads((folder / INDEX).read_bytes())
        if index["version"] > VERSION:
            raise FileError(f"{folder} comes from a newer release")
        entries = enumerate(index["parts"])
        return cls({}, {key: Part(load(folder / f"part{n}.twm", threads), form) for n, (key, form) in entries}, True)


@contextmanager
def _tracing() -> Iterator[None]:
    token = is_tracing.set(True)
    try:
        yield
    finally:
        is_tracing.reset(token)
