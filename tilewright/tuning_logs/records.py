"""What a log holds. A record checks itself when it is made, so one that exists can be stored, exported and read."""

import json
import numbers
import reprlib
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self, TypeAlias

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


@dataclass(frozen=True)
class GraphDecision:
    """One way to decide something about a subgraph. `compile` follows it unless it is retired, as a loser is."""

    subgraph: str  # the SHA-256 of its operators and types, in hex
    topic: str  # such as "layout" or "chain"
    target: str
    value: str  # JSON text
    ratio: float | None  # the time of the kernels that it changed, over their time without it
    retired: bool = False
    job: str = ""
    created: float = field(default_factory=time.time)
    uid: str = field(default_factory=new_uid)

    def __post_init__(self) -> None:
        _check_fields(self, ("subgraph", "topic", "target", "value"), optional=("ratio",))
        parse_json("value", self.value)
        _normalise(self, retired=_flag("retired", self.retired))

    @classmethod
    def of(cls, name: str, target: str, value: object, ratio: float | None = None, **fields: Any) -> Self:
        topic, _, subgraph = name.partition("@")
        return cls(subgraph, topic, target, json.dumps(value), ratio, **fields)

    @property
    def name(self) -> str:
        return f"{self.topic}@{self.subgraph}"


@dataclass(frozen=True)
class Mixture:
    """One model with an arithmetic for each kernel, and what was measured of it."""

    model: str  # the SHA-256 of its graph and its weights, in hex
    name: str
    target: str
    rule: str
    plan: str  # JSON text: all that its error depends on
    seconds: float
    ratio: float  # its time over that of the model in float32, with which it took turns
    error: float
    confirmed: bool  # the error is also that on samples which had no part in choosing it
    job: str = ""
    created: float = field(default_factory=time.time)
    uid: str = field(default_factory=new_uid)

    def __post_init__(self) -> None:
        _check_fields(self, ("model", "target", "rule"), ("seconds", "ratio", "error"))
        _check_text("plan", self.plan, limit=MAX_LONG_TEXT)
        parse_json("plan", self.plan)
        _normalise(self, name=_free_text("name", self.name), confirmed=_flag("confirmed", self.confirmed))


@dataclass(frozen=True)
class Use:
    """A task's part in a model, at the end of a job."""

    task: str
    target: str
    name: str  # the model's
    share: float  # of its time
    peak: float | None  # the machine's GFLOP/s, in the task's arithmetic
    job: str = ""
    created: float = field(default_factory=time.time)
    uid: str = field(default_factory=new_uid)

    def __post_init__(self) -> None:
        _check_fields(self, ("task", "target"), ("share",), ("peak",))
        _normalise(self, name=_free_text("name", self.name))


Record: TypeAlias = TaskInfo | Trial | GraphDecision | Mixture | Use
_KINDS: dict[str, type[Record]] = {
    "tasks": TaskInfo,
    "trials": Trial,
    "decisions": GraphDecision,
    "mixtures": Mixture,
    "uses": Use,
}


def to_row(record: Record) -> tuple[str, dict[str, Any]]:
    """The table that a record belongs in, and its value for each column."""
    table = next(table for table, kind in _KINDS.items() if isinstance(record, kind))
    table = "winners" if isinstance(record, Trial) and record.winner else table
    return table, {column: getattr(record, column) for column in COLUMNS[table]}


def from_row(table: str, row: Mapping[str, Any]) -> Any:
    """A record from outside. It must give every column, since a default uid would make each import a new trial."""
    columns = COLUMNS[table]
    if missing := [column for column in columns if column not in row]:
        raise LogError(f"the record lacks {', '.join(missing)}")
    if unknown := [name for name in row if name not in columns]:
        _refuse("each field", unknown[0], f"one of {', '.join(columns)}")
    return Trial(**row, status="ok", winner=True) if table == "winners" else _KINDS[table](**row)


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


def _check_fields(record: Any, texts: Sequence[str], amounts: Sequence[str] = (), optional: Sequence[str] = ()) -> None:
    """Also the job, the time and the uid. Amounts are numbers from 0, and those that are optional may be None."""
    for name in (*texts, "uid"):
        _check_text(name, getattr(record, name))
    for name in (*amounts, *(name for name in optional if getattr(record, name) is not None)):
        _normalise(record, **{name: _number(name, getattr(record, name))})
        if getattr(record, name) < 0:
            _refuse(name, getattr(record, name), "0 or more")
    _normalise(record, job=_free_text("job", record.job), created=_number("created", record.created))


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
