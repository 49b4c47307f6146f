"""How the importer says where a model is wrong, and what in it cannot be imported."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.errors import ExecutionError, ExpressionError, ModelError, OptionError, UnsupportedError, within

MAX_REASONS = 5  # For each operator.


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Name the place in any error of the block."""
    try:
        yield
    except (ModelError, ExpressionError, ExecutionError, UnsupportedError) as error:
        raise within(place, error) from None


def choose_signature(names: Sequence[str], wanted: str | None, model: object) -> str | None:
    """None if the model has none, and none is wanted."""
    listed = ", ".join(map(repr, names))
    if wanted is None and len(names) > 1:
        raise OptionError(f"{model} has {len(names)} signatures: {listed}; choose one with signature= or --signature")
    if wanted is not None and wanted not in names:
        raise OptionError(f"{model} has no signature {wanted!r}; it has {listed or 'none'}")
    return next(iter(names), None) if wanted is None else wanted


class _RefusedInside(UnsupportedError):
    """Carries the refusals of a graph to those of the node that holds or calls it."""

    def __init__(self, refusals: Refusals, inlined: bool) -> None:
        super().__init__(refusals.report("its graph"))
        self.refusals, self.inlined = refusals, inlined


class Refusals:
    """Collects the nodes that cannot be imported, so that the user hears of them all at once."""

    def __init__(self) -> None:
        self._nodes: dict[str, dict[str, list[str]]] = {}  # Their names, by operator and then by reason.

    def __bool__(self) -> bool:
        return bool(self._nodes)

    @contextmanager
    def watch(self, node: str, operator: str) -> Iterator[None]:
        """Note an `UnsupportedError` of the block and carry on. Other errors pass, with the node's name added."""
        with blame(f'node "{node}", {operator}'):
            try:
                yield
            except _RefusedInside as error:
                for inner, reasons in error.refusals._nodes.items():
                    for reason, names in reasons.items():
                        if error.inlined:
                            self._note(inner, f"inside {operator}{': ' * bool(reason)}{reason}", [node])
                        else:
                            self._note(inner, reason, names)
            except UnsupportedError as error:
                self._note(operator, str(error), [node])

    def raise_if_any(self, model: str) -> None:
        if self._nodes:
            raise UnsupportedError(self.report(model))

    def pass_up(self, inlined: bool) -> None:
        """End the enclosing `watch`, which takes these over. An inlined body's nodes go by the name of its caller."""
        if self._nodes:
            raise _RefusedInside(self, inlined)

    def report(self, model: str) -> str:
        count, width = len(self._nodes), max(map(len, self._nodes))
        lines = [f"{model} uses {count} operator{'s' * (count > 1)} that cannot be imported:"]
        for operator, reasons in self._nodes.items():
            for reason, names in list(reasons.items())[:MAX_REASONS]:
                where = f'{len(names)} nodes, first "{names[0]}"' if len(names) > 1 else f'"{names[0]}"'
                lines.append(f"  {operator:{width}}    {where}{': ' * bool(reason)}{reason}")
            if len(reasons) > MAX_REASONS:
                lines.append(f"  {operator:{width}}    and for {len(reasons) - MAX_REASONS} more reasons")
        return "\n".join(lines)

    def _note(self, operator: str, reason: str, names: list[str]) -> None:
        self._nodes.setdefault(operator, {}).setdefault(reason, []).extend(names)
