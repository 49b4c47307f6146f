"""How the importer says where a model is wrong, and what in it cannot be imported."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.errors import ExecutionError, ExpressionError, ModelError, UnsupportedError

MAX_REASONS = 5  # For each operator.


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Name the place in any error of the block. An ill-formed expression or a bad index is the model's fault."""
    prefix = f"{place}: " if place else ""
    try:
        yield
    except (ModelError, ExpressionError, ExecutionError) as error:
        raise ModelError(f"{prefix}{error}") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{prefix}{error}") from None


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
            except UnsupportedError as error:
                self._nodes.setdefault(operator, {}).setdefault(str(error), []).append(node)

    def raise_if_any(self, model: str) -> None:
        if not self._nodes:
            return
        count, width = len(self._nodes), max(map(len, self._nodes))
        lines = [f"{model} uses {count} operator{'s' * (count > 1)} that cannot be imported:"]
        for operator, reasons in self._nodes.items():
            for reason, names in list(reasons.items())[:MAX_REASONS]:
                where = f'{len(names)} nodes, first "{names[0]}"' if len(names) > 1 else f'"{names[0]}"'
                lines.append(f"  {operator:{width}}    {where}{': ' * bool(reason)}{reason}")
            if len(reasons) > MAX_REASONS:
                lines.append(f"  {operator:{width}}    and for {len(reasons) - MAX_REASONS} more reasons")
        raise UnsupportedError("\n".join(lines))
