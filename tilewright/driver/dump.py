"""`dump_ir`: the graph after every pass, and each kernel at every level, as text files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from tilewright.autotune.records import Choice
from tilewright.errors import FileError
from tilewright.files import PathLike, write_atomically
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.text import SUFFIX, to_text
from tilewright.targets.lowered import Lowered


class Dump:
    """Without a folder it writes nothing."""

    def __init__(self, folder: PathLike | None = None) -> None:
        self._folder = None if folder is None else Path(folder)
        self._graphs = self._kernels = 0

    def graph(self, step: str, graph: Graph) -> None:
        if self._folder:
            self._write(self._folder / f"{self._graphs:02}_{step}{SUFFIX}", to_text(graph, elide_constants=True))
            self._graphs += 1

    def kernels(self, graph: KernelGraph, choices: Mapping[str, Choice]) -> None:
        for choice in choices.values():
            self._kernel(choice.kernel)

    def _kernel(self, kernel: Lowered) -> None:
        if self._folder:
            stem = f"{self._kernels:03}_{re.sub(r'[^A-Za-z0-9_]', '_', kernel.task.name)[:100]}"
            levels = {
                "te": kernel.task.text,
                "loops": str(kernel.function),
                "ll": kernel.source.text,
                "s": kernel.target.assembly(kernel.source),
            }
            if levels["ll"] == levels["s"]:  # The target does not go through LLVM.
                del levels["ll"]
            for suffix, text in levels.items():
                self._write(self._folder / "kernels" / f"{stem}.{suffix}", text + "\n")
            self._kernels += 1

    @staticmethod
    def _write(path: Path, text: str) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"cannot make the folder {path.parent}: {error.strerror}") from None
        with write_atomically(path, durable=False) as file:
            file.write(text.encode(errors="backslashreplace"))
