"""Graphs in `.twir` files."""

from __future__ import annotations

import os
from pathlib import Path

from tilewright.errors import FileError
from tilewright.files import PathLike, write_atomically
from tilewright.files.text import decode_text
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.text.container import MAGIC, LineReader
from tilewright.relay_like.text.parser import from_text
from tilewright.relay_like.text.printer import text_lines

SUFFIX = ".twir"


def save_text(graph: Graph, path: PathLike) -> None:
    with write_atomically(path) as file:
        for line in text_lines(graph):
            file.write(line.encode())
            file.write(b"\n")


def load_text(path: PathLike) -> Graph:
    try:
        text = decode_text(Path(path).read_bytes())
    except OSError as error:
        raise FileError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        number = decode_text(error.object[: error.start], errors="replace").count("\n") + 1
        raise FileError(
            f"{os.fspath(path)}:{number}: this is not {error.encoding.upper()} text; "
            "a graph in text form is saved as UTF-8"
        ) from None
    return from_text(text, origin=os.fspath(path))


def is_text_ir(first_bytes: bytes) -> bool:
    """Whether a file that starts so is a graph in text form. Give a few kilobytes: comments may come first."""
    return next(iter(LineReader(decode_text(first_bytes, errors="replace"))), "").startswith(MAGIC)
