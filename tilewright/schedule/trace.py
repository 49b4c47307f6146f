"""The trace: every primitive that was called on a schedule, as JSON that can be replayed.

A trace is `{"version": 1, "steps": [...]}`. A step is `[primitive, stage, arguments, keyword arguments]`, where
`stage` is null for the schedule's own primitives. Stages are numbered in the order of their creation, and a
stage's axes likewise. Replaying calls only the primitives, so a trace is data and never code.
"""

from __future__ import annotations

import inspect
import json
import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tilewright.errors import ScheduleError
from tilewright.te.expr import Axis
from tilewright.te.intrinsic import INTRINSICS, TensorIntrin
from tilewright.te.tensor import Operation, Tensor

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule
    from tilewright.schedule.stage import Stage

VERSION = 1
MAX_TRACE_CHARACTERS = 1 << 22

F = TypeVar("F", bound=Callable[..., Any])


def primitive(method: F) -> F:
    """Record the call in the trace if it succeeds, and name it in the error if it does not."""
    signature = inspect.signature(method)

    @wraps(method)
    def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
        schedule: Schedule = getattr(self, "schedule", self)
        if schedule.busy:
            return method(self, *args, **kwargs)
        schedule.busy = True
        try:
            result = method(self, *args, **kwargs)
        except (ScheduleError, TypeError) as error:
            if isinstance(error, TypeError) and _accepts(signature, self, *args, **kwargs):
                raise
            shown = [_show(x) for x in args] + [f"{name}={_show(x)}" for name, x in kwargs.items()]
            owner = "s" if self is schedule else self.name
            raise ScheduleError(f"{owner}.{method.__name__}({', '.join(shown)}): {error}") from None
        finally:
            schedule.busy = False
        schedule.steps.append((method.__name__, None if self is schedule else self, _frozen(args), _frozen(kwargs)))
        return result

    vars(traced)["is_primitive"] = True
    return cast(F, traced)


def _accepts(signature: inspect.Signature, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _frozen(value: Any) -> Any:
    """A copy that the caller cannot change by reusing a list."""
    if isinstance(value, dict):
        return {name: _frozen(item) for name, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _show(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_show, value))}]"
    return str(getattr(value, "name", None) or repr(value))


def to_json(schedule: Schedule, written: Sequence[Stage] = ()) -> str:
    """With `written`, it is for a copy of the expressions, whose stages come in that order and share no axis."""
    numbers = {stage: number for number, stage in enumerate([*written, *schedule.created[len(written) :]])}
    axes = {axis: [n, k] for stage, n in reversed(numbers.items()) for k, axis in enumerate(stage.axes)}

    def encode(value: Any, owners: Sequence[Stage]) -> Any:
        if value is None or isinstance(value, bool | str | float):
            return value
        if isinstance(value, list | tuple):
            return [encode(item, owners) for item in value]
        if isinstance(value, Axis):
            owned = ([numbers[each], each.axes.index(value)] for each in owners if value in each.axes)
            return {"axis": next(owned, axes[value])}
        if isinstance(value, Tensor):
            return {"tensor": [numbers[schedule[value]], value.position]}
        if isinstance(value, TensorIntrin):
            return {"intrinsic": value.name}
        if isinstance(value, Operation) or hasattr(value, "schedule"):
            return {"stage": numbers[schedule[value]]}
        return operator.index(value)

    steps = []
    for name, stage, args, kwargs in schedule.steps:
        named: tuple[Any, ...] = (*args, *kwargs.values(), stage) if written else ()
        owners = [schedule[x] for x in named if isinstance(x, Tensor | Operation) or hasattr(x, "schedule")]
        if name == "prefetch":  # Its axes are its own, and not those of the tensor.
            owners.reverse()
        keywords = {key: encode(value, owners) for key, value in kwargs.items()}
        steps.append([name, stage and numbers[stage], encode(args, owners), keywords])
    return json.dumps({"version": VERSION, "steps": steps}, separators=(",", ":"))


def read_steps(text: str) -> list[Any]:
    if not isinstance(text, str) or len(text) > MAX_TRACE_CHARACTERS:
        raise ScheduleError(f"a trace is JSON text of at most {MAX_TRACE_CHARACTERS} characters")
    try:
        trace = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ScheduleError(f"the trace is not JSON: {error}") from None
    match trace:
        case {"version": int(version), "steps": list(steps)} if 1 <= version <= VERSION:
            return steps
        case {"version": int(version)} if version > VERSION:
            raise ScheduleError(f"the trace has version {version}, from a newer release; this one reads {VERSION}")
    raise ScheduleError('a trace is {"version": 1, "steps": [...]}')


def replay(schedule: Schedule, text: str) -> list[Any]:
    """Returns what each primitive does."""

    def pick(things: Any, number: int, what: str) -> Any:
        if not 0 <= number < len(things):
            raise ScheduleError(f"there is no {what} number {number}")
        return things[number]

    def decode(value: Any, depth: int = 0) -> Any:
        match value:
            case list() if depth < 4:
                return [decode(item, depth + 1) for item in value]
            case {"stage": int(stage)}:
                return pick(schedule.created, stage, "stage")
            case {"axis": [int(stage), int(axis)]}:
                return pick(pick(schedule.created, stage, "stage").axes, axis, "axis")
            case {"tensor": [int(stage), int(position)]}:
                return pick(pick(schedule.created, stage, "stage").op.outputs, position, "result")
            case {"intrinsic": str(name)}:
                if (intrinsic := INTRINSICS.find(name)) is None:
                    raise ScheduleError(f"the intrinsic {name!r} has not been declared in this process")
                return intrinsic
            case list() | dict():
                raise ScheduleError("an argument is malformed")
        return value

    results = []
    for number, step in enumerate(read_steps(text)):
        try:
            match step:
                case [str(name), int() | None as stage, list(args), dict(kwargs)] if "self" not in kwargs:
                    receiver = schedule if stage is None else pick(schedule.created, stage, "stage")
                    if not getattr(getattr(type(receiver), name, None), "is_primitive", False):
                        raise ScheduleError(f"{name!r} is not a primitive")
                    keywords = {key: decode(value) for key, value in kwargs.items()}
                    results.append(getattr(receiver, name)(*decode(args), **keywords))
                case _:
                    raise ScheduleError("it is not [primitive, stage, arguments, keyword arguments]")
        except ScheduleError as error:
            raise ScheduleError(f"step {number + 1} of the trace does not fit: {error}") from None
    return results


def decisions(text: str) -> dict[str, Any]:
    """What the sampling primitives chose, by name."""
    found = {}
    for step in read_steps(text):
        match step:
            case ["decided", None, [str(name), value], _]:
                found[name] = tuple(value) if isinstance(value, list) else value
    return found
