"""A worker process: it calls functions of `bench` and `models` as it is told, over a pair of pipes."""

from __future__ import annotations

import gc
import os
import resource
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from tilewright.autotune import bench, models, wire
from tilewright.autotune.devices import Outcome
from tilewright.errors import TilewrightError
from tilewright.runtime.device import DeviceFault

_FUNCTIONS = {
    each.__name__: each
    for each in (bench.build, bench.prepare, bench.measure, bench.time_kernels, models.time_models, models.run_model)
}


def main(requests: int, replies: int) -> None:
    _contain()
    # Building a kernel makes many small objects, and collecting them as often as usual takes a fifth of the time.
    gc.freeze()
    gc.set_threshold(50_000)
    with suppress(EOFError, BrokenPipeError):
        wire.send(replies, "ready")
        while True:
            name, arguments = wire.receive(requests)
            try:
                reply = _FUNCTIONS[name](*arguments)
            except DeviceFault as error:
                sys.exit(str(error))  # The tuner reports these last words, and starts another worker.
            except Exception as error:
                no_memory = isinstance(error, MemoryError) or str(error).startswith("out of memory")
                status = "memory" if no_memory else "invalid" if isinstance(error, TilewrightError) else "crash"
                reply = Outcome(status, error=f"{type(error).__name__}: {error}")
            wire.send(replies, reply)


def _contain() -> None:
    """Keep a runaway candidate from taking the machine with it, or from outliving a tuner that was killed."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit, value in ((resource.RLIMIT_DATA, memory // 2), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (value, value))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    sys.setrecursionlimit(20_000)

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
