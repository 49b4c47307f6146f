"""Finding the first node of a model at which the compiled code and the source framework part."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from tilewright.driver.sources import Source
from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.tools.verify.errors import Comparison, compare

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Step:
    """A node of the source model."""

    name: str
    operator: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class Reference(ABC):
    """A model in its own format, with the framework that says what it computes."""

    framework: str  # It may change at the first run, if the first choice cannot run the model.
    source: Source

    @abstractmethod
    def outputs(self, inputs: Arrays) -> list[Array]:
        """What the framework computes."""


class Subject(Reference):
    """A reference that also shows the values between its nodes, so that one can be blamed."""

    @abstractmethod
    def results(self) -> Sequence[str]:
        """The values that are the outputs of the model."""

    @abstractmethod
    def steps(self) -> Sequence[Step]:
        """Producers first."""

    @abstractmethod
    def values(self, inputs: Arrays, names: Sequence[str]) -> dict[str, Array]:
        """What the framework computes on the way, leaving out whatever is not a tensor that we can hold."""

    @abstractmethod
    def exposing(self, inputs: Arrays, names: Sequence[str]) -> tuple[Source, Arrays]:
        """The model with these values as its outputs, and the inputs as it takes them."""


@dataclass(frozen=True)
class Divergence:
    node: str
    operator: str
    value: Comparison
    hidden: bool  # Whether the fault goes away when every value is an output.


def first_divergence(
    subject: Subject, inputs: Arrays, run: Callable[[Source, Arrays], list[Array]], tolerance: float | None
) -> Divergence | None:
    """For a model whose outputs are wrong. `run` compiles a variant of it as the model itself was, and runs that."""
    steps, results = subject.steps(), subject.results()
    last_read = {name: position for position, step in enumerate(steps) for name in step.reads}
    last_read |= dict.fromkeys(results, len(steps))
    made_at = {name: position for position, step in enumerate(steps) for name in step.writes if name in last_read}
    expected = subject.values(inputs, list(made_at))

    def wrong(names: Sequence[str]) -> list[Comparison]:
        if not (wanted := {name: expected[name] for name in names if name in expected}):
            return []
        actual = run(*subject.exposing(inputs, list(wanted)))
        found = [compare(name, array, wanted[name], tolerance) for name, array in zip(wanted, actual)]
        return [each for each in found if not each.matches]

    # Only a value that a wrong output depends on can be to blame.
    everywhere = {each.name: each for each in wrong(list(made_at))}
    if faulty := {name for name in results if name in everywhere}:
        for step in reversed(steps):
            if faulty.intersection(step.writes):
                faulty.update(step.reads)
        first = next(name for name in everywhere if name in faulty)
        return Divergence(steps[made_at[first]].name, steps[made_at[first]].operator, everywhere[first], hidden=False)

    # An output is never fused away, so that model had other kernels than the real one. A prefix that returns only
    # what the rest would read keeps all its kernels but the last few.
    @cache
    def wrong_after(position: int) -> list[Comparison]:
        return wrong([name for name, made in made_at.items() if made <= position < last_read[name]])

    position = bisect_left(range(len(steps)), True, key=lambda position: bool(wrong_after(position)))
    if position == len(steps):
        return None
    return Divergence(steps[position].name, steps[position].operator, wrong_after(position)[-1], hidden=True)


@contextmanager
def running(framework: str, model: object, *errors: type[Exception]) -> Iterator[None]:
    """Of one of these errors it reports the first line. The rest is mostly the framework's own stack."""
    try:
        yield
    except errors as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"{framework} cannot run {model}: {cause}") from None
