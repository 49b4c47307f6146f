"""The exceptions that users catch. Whatever a user can cause raises one of these."""

import copy
import re
from typing import Any

# How Python shows a function, or an object that has no description of its own.
_BY_ADDRESS = re.compile(r"<(?:function (?:\S+\.)?(\S+)|(?:\S+\.)?_?(\w+) object) at 0x[0-9a-fA-F]+>")


class TilewrightError(Exception):
    """Base of every error that a user's model, schedule, file or argument can cause."""

    def __str__(self) -> str:
        """A message may quote whatever the user passed, and an address would say nothing."""
        return _BY_ADDRESS.sub(lambda x: f"the function {x[1]}" if x[1] else f"a {x[2]}", super().__str__())


class OptionError(TilewrightError):
    """An option has a value that makes no sense."""


class TargetError(TilewrightError):
    """A target is unknown, or this machine cannot run code that was made for it."""


class ModelError(TilewrightError):
    """A model or graph is missing, damaged or inconsistent."""


class SizeMismatch(ModelError):
    """Two sizes that must be equal, and are not known to be. An importer may learn from it that two symbols agree."""

    def __init__(self, message: str, sizes: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.sizes = sizes


class UnsupportedError(TilewrightError):
    """A valid model or expression needs something that Tilewright lacks."""


class ExpressionError(TilewrightError):
    """A tensor expression is ill-formed: wrong types, wrong rank, or a read out of bounds."""


class ScheduleError(TilewrightError):
    """A schedule primitive cannot be applied, or the schedule cannot be lowered."""


class InputError(TilewrightError):
    """The arrays given to a model or kernel are not the ones that it takes."""


class ExecutionError(TilewrightError):
    """Compiled code stopped, for example at an index out of range."""


class FileError(TilewrightError):
    """A file cannot be read or written, is damaged, or comes from a newer release."""


class LogError(FileError):
    """A tuning log cannot be used."""


def within(place: str, error: TilewrightError) -> TilewrightError:
    """The error, said of a place in a model. An ill-formed expression or a bad index there is the model's fault."""
    message = f"{place}: {error}" if place else str(error)
    if isinstance(error, ModelError):  # An importer acts on the kind of error, and on what it holds.
        twin = copy.copy(error)
        twin.args = (message,)
        return twin
    return UnsupportedError(message) if isinstance(error, UnsupportedError) else ModelError(message)
