"""Tidying up before a signal ends the process. Only the main thread can have handlers, so others do without."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_TERMINATING = (signal.SIGTERM, signal.SIGHUP)
# `signal.getsignal` knows nothing of a handler that native code has installed.
_native_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """A signal that would end the process on the spot still ends it, but after the `finally` clauses in the block."""

    def unwind(number: int, frame: object) -> NoReturn:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # A second one does not wait.
        raise SystemExit(128 + number)

    received: list[int] = []
    with _handling([number for number in _TERMINATING if _is_fatal(number)], unwind, received):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C and termination wait for the end of the block, which must be brief."""
    received: list[int] = []
    numbers = [n for n in (signal.SIGINT, *_TERMINATING) if _is_fatal(n) or callable(signal.getsignal(n))]
    with _handling(numbers, lambda number, frame: received.append(number), received):
        yield


def _is_fatal(number: int) -> bool:
    return _native_handler(number) == 0 and signal.getsignal(number) is signal.SIG_DFL


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Any, received: list[int]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in numbers if is_main}
    try:
        for number in before:
            signal.signal(number, handler)
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
        for each in received:
            signal.raise_signal(each)
