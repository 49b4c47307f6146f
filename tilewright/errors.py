"""The exceptions that users catch. Whatever a user can cause raises one of these."""


class TilewrightError(Exception):
    """Base of every error that a user's model, schedule, file or argument can cause."""


class OptionError(TilewrightError):
    """An option has a value that makes no sense."""


class TargetError(TilewrightError):
    """A target is unknown, or this machine cannot run code that was made for it."""


class ModelError(TilewrightError):
    """A model or graph is missing, damaged or inconsistent."""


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
