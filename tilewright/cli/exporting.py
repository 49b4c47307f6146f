"""`tilewright export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright.cli import options
from tilewright.cli.printing import show_result


def export_model(
    model: Annotated[Path, Argument(metavar="MODEL", help="A .twm file.", readable=False)],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write into.")],
    form: Annotated[str, Option("--format", help="c: an object file; shared: a linked .so as well.")] = "c",
    name: Annotated[str | None, Option(help="Functions start with tw_NAME_. By default, the file's name.")] = None,
    architecture: Annotated[str | None, Option(help="x86_64 or aarch64, if the file has code for both.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a compiled model as a library for C and C++, with a header, examples and a CMake project."""
    from tilewright.export import export

    written = [str(path) for path in export(model, output, form, name, architecture)]
    show_result("\n".join(f"wrote {path}" for path in written), as_json, output=output, files=written)
