"""Running TensorFlow in a process of its own.

It writes to the terminal from C++, aborts on some damaged files, and never gives back its threads or its memory.
Both ends of the exchange are this file, so a pickle in a private folder can carry it.
"""

from __future__ import annotations

import importlib
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tilewright import children
from tilewright.errors import ModelError, TilewrightError
from tilewright.extras import require_extra


def call_in_child(module: str, function: str, file: Path, *arguments: Any) -> Any:
    """The result of a function in this package that takes the path of a saved_model.pb first."""
    with tempfile.TemporaryDirectory(prefix="tilewright-tensorflow-") as folder:
        reply = Path(folder, "reply")
        done = subprocess.run(
            children.command(__name__, reply),
            input=pickle.dumps((f"{__package__}.{module}", function, file, arguments)),
            env=children.environment(CUDA_VISIBLE_DEVICES="", TMPDIR=folder),
            capture_output=True,
        )
        if done.returncode or not reply.exists():
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ModelError(f"{file.parent}: TensorFlow ended with status {done.returncode}: {last_words}")
        result = pickle.loads(reply.read_bytes())
    if isinstance(result, TilewrightError):
        raise result
    return result


def _serve(reply: Path) -> None:
    module, function, file, arguments = pickle.load(sys.stdin.buffer)
    try:
        require_extra("tensorflow", f"{file.parent} is a TensorFlow SavedModel")
        result = getattr(importlib.import_module(module), function)(file, *arguments)
    except TilewrightError as error:
        result = error
    reply.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
