"""What `tilewright compile` and `tilewright tune` say of the model that they have built."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tilewright.cli.printing import by_reason, first_few, show, show_on_cpu, show_reasons

if TYPE_CHECKING:
    from tilewright.runtime import Model
    from tilewright.runtime.ports import Port


def build_fields(model: Model) -> dict[str, Any]:
    fields = {
        "inputs": model.inputs,
        "outputs": model.outputs,
        "dims": _ranges(model),
        "state": _state(model),
        "specialised": model.specialised or None,
    }
    if (report := model.report) is None:
        return fields
    return {
        **vars(report),
        "misses": [{"kernel": kernel, "reason": reason} for kernel, reason in report.misses],
        "on_cpu": [{"reason": reason, "nodes": nodes} for reason, nodes in by_reason(report.on_cpu).items()],
        **fields,
    }


def show_build(model: Model) -> None:
    ranges, report = _ranges(model), model.report
    if report:
        show(str(report) + " at typical sizes" * bool(ranges))
        show_reasons("default schedule", report.misses)
        show_on_cpu(report.on_cpu)
    for name, (least, most) in ranges.items():
        show(
            f"dimension {name}: "
            + (f"{least} to {most}" if most is not None else f"from {least}" if least else "any size")
        )
    for requirement in report.requirements if report else ():
        show(f"requirement: {requirement}")
    if state := _state(model):
        show(f"state: {first_few(list(map(str, state)))}")
    if model.specialised:
        show(f"specialised, because {model.specialised}")


def _ranges(model: Model) -> dict[str, tuple[int, int | None]]:
    """Of every dynamic dimension. None is no limit."""
    from tilewright.runtime.sizing import MAX_SIZE

    names = [dim for port in (*model.inputs, *_state(model)) for dim in port.shape or () if isinstance(dim, str)]
    ranges = {name: model.dims.get(name, (0, MAX_SIZE)) for name in names}
    return {name: (least, most if most < MAX_SIZE else None) for name, (least, most) in ranges.items()}


def _state(model: Model) -> list[Port]:
    """With their axes in the source's order."""
    from tilewright.runtime.model import first_program

    def restored(port: Port, axis: int) -> Port:
        shape = port.shape or ()
        return replace(port, shape=(*shape[1 : axis + 1], *shape[:1], *shape[axis + 1 :]))

    if (program := first_program(model)) is None:
        return []
    return [restored(port, slot.axis) for port, slot in zip(program.inputs[len(model.inputs) :], program.state)]
