"""What a log holds. A record checks itself when it is made, so one that exists can be stored, exported and read."""

import json
import numbers
import reprlib
import secrets
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from tilewright.errors import LogError
from tilewright.tuning_logs.schema import COLUMNS

FAILURES = ("invalid", "crash", "timeout", "memory", "wrong")
STATUSES = ("ok", "cut", *FAILURES)

MAX_SHORT_TEXT = 10_000
MAX_LONG_TEXT = 1_000_000
MAX_DESCRIPTOR = 4096
MAX_NESTING = 64


@dataclass(frozen=True)
class TaskInfo:
    """A computation that is tuned as one kernel."""

    key: str  # the SHA-256 of the canonical expression, in hex
    name: str
    expression: str
    flops: int
    descriptor: tuple[float, ...]  # the task's coordinates for nearest-neighbour search

    def __post_init__(self) -> None:
        _check_text("key", self.key)
        _check_text("expression", self.expression, limit=MAX_LONG_TEXT, may_be_empty=True)
        # Tools that rewrite JSON may spell 64 as 64.0.
        if isinstance(self.flops, float) and self.flops % 1 == 0:
            _normalise(self, flops=int(self.flops))
        if isinstance(self.flops, bool) or not isinstance(self.flops, numbers.Integral) or not 0 <= self.flops < 2**63:
            _refuse("flops", self.flops, "a whole number from 0 to 2**63 - 1")
        _normalise(
            self,
            name=_free_text("name", self.name),
            flops=int(self.flops),
            descriptor=_numbers("descriptor", self.descriptor),
        )


def new_uid() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Trial:
    """One attempt to run one schedule of a task on a target, or the re-timing that made a schedule a winner."""

    task: str  # a TaskInfo.key
    target: str  # an opaque key of the chip, its features and the number of threads
    rule: str  # name@version of the schedule rule that made the trace
    trace: str  # JSON text, which the log does not interpret
    status: str  # one of STATUSES
    seconds: float | None  # rough if the status is "cut"
    predicted: float | None = None  # the cost model's estimate of `seconds`
    error: str = ""
    winner: bool = False  # its output was checked, and it won a re-timing; it is stored apart from the trials
    job: str = ""
    created: float = field(default_factory=time.time)
    uid: str = field(default_factory=new_uid)  # names the row in every log that it is merged into
    retired: bool = False  # of a winner: a later re-timing has beaten it
    features: tuple[float, ...] = ()  # what the cost model saw of the schedule; their meaning goes with `rule`

    def __post_init__(self) -> None:
        for name in ("task", "target", "rule", "uid"):
            _check_text(name, getattr(self, name))
        _check_text("trace", self.trace, limit=MAX_LONG_TEXT)
        parse_json("trace", self.trace)
        if self.status not in STATUSES:
            _refuse("status", self.status, f"one of {', '.join(STATUSES)}")
        _normalise(
            self,
            seconds=None if self.seconds is None else _number("seconds", self.seconds),
            predicted=None if self.predicted is None else _number("predicted", self.predicted),
            created=_number("created", self.created),
            error=_free_text("error", self.error),
            job=_free_text("job", self.job),
            winner=_flag("winner", self.winner),
            retired=_flag("retired", self.retired),
            features=_numbers("features", self.features),
        )
        if self.seconds is not None and self.seconds < 0:
            _refuse("seconds", self.seconds, "0 or more")
        if self.status == "ok" and self.seconds is None:
            _refuse("seconds", self.seconds, "a number when the status is ok")
        if self.winner and self.status != "ok":
            _refuse("the status of a winner", self.status, "ok")
        if self.retired and not self.winner:
            raise LogError("only a winner can be retired")


Record: TypeAlias = TaskInfo | Trial


def to_row(record: Record) -> tuple[str, dict[str, Any]]:
    """The table that a record belongs in, and its value for each column."""
    table = "tasks" if isinstance(record, TaskInfo) else "winners" if record.winner else "trials"
    return table, {column: getattr(record, column) for column in COLUMNS[table]}


def from_row(table: str, row: Mapping[str, Any]) -> Any:
    """A record from outside. It must give every column, since a default uid would make each import a new trial."""
    columns = COLUMNS[table]
    if missing := [column for column in columns if column not in row]:
        raise LogError(f"the record lacks {', '.join(missing)}")
    if unknown := [name for name in row if name not in columns]:
        _refuse("each field", unknown[0], f"one of {', '.join(columns)}")
    match table:
        case "tasks":
            return TaskInfo(**row)
        case "winners":
            return Trial(**row, status="ok", winner=True)
        case _:
            return Trial(**row)


def parse_json(name: str, text: str) -> Any:
    """Strict JSON, shallow enough for recursive code to walk."""
    too_deep = f"{name} is nested more than {MAX_NESTING} levels deep"
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise LogError(too_deep) from None
    except json.JSONDecodeError as error:
        raise LogError(f"{name} is not valid JSON: {error.msg} (character {error.pos + 1})") from None
    except ValueError as error:
        raise LogError(f"{name} is not valid JSON: {error}") from None
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_NESTING):
        if not level:
            break
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, list | dict)]
    if level:
        raise LogError(too_deep)
    return value


def _numbers(name: str, values: object) -> tuple[float, ...]:
    if not isinstance(values, tuple | list) or len(values) > MAX_DESCRIPTOR:
        _refuse(name, values, f"a list of at most {MAX_DESCRIPTOR} numbers")
    return tuple(x if type(x) is float and x - x == 0 else _number(f"each item of {name}", x) for x in values)


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"it contains {constant}")


def _refuse(name: str, value: object, expected: str) -> NoReturn:
    raise LogError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def _normalise(record: object, **values: object) -> None:
    """Set fields of a frozen record to the values that SQLite will hand back, such as floats for NumPy's scalars."""
    for name, value in values.items():
        object.__setattr__(record, name, value)


def _check_text(name: str, value: object, *, limit: int = MAX_SHORT_TEXT, may_be_empty: bool = False) -> None:
    shortest = 0 if may_be_empty else 1
    if not isinstance(value, str) or not shortest <= len(value) <= limit:
        _refuse(name, value, f"text of {shortest} to {limit:,} characters")
    try:
        value.encode()
    except UnicodeEncodeError:
        _refuse(name, value, "valid Unicode")


def _free_text(name: str, value: object) -> str:
    """Text that only people read is mended rather than refused: a garbled crash report must not end a tuning job."""
    if not isinstance(value, str):
        _refuse(name, value, "text")
    text = value.encode(errors="backslashreplace").decode()
    if len(text) <= MAX_SHORT_TEXT:
        return text
    # A traceback names its cause at the end, and a compiler at the start.
    half = MAX_SHORT_TEXT // 2
    return f"{text[: half - 5]} ... {text[-half:]}"


def _number(name: str, value: Any) -> float:
    # Comparing first refuses NaN and the infinities, and also an integer too large to convert.
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        exact = value if isinstance(value, int) else float(value)
        if abs(exact) <= sys.float_info.max:
            return float(exact)
    _refuse(name, value, "a finite number")


def _flag(name: str, value: object) -> bool:
    if value not in (False, True):
        _refuse(name, value, "true or false")
    return bool(value)
