"""`tilewright kernel`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

from tilewright.cli import options
from tilewright.cli.compile_flags import compile_flags
from tilewright.cli.printing import show_result
from tilewright.driver.compile_options import CompileOptions
from tilewright.errors import FileError
from tilewright.files import claim_output, write_atomically


@compile_flags()
def write_kernel(
    model: options.SourceFile,
    name: Annotated[str, Argument(metavar="NAME", help="The kernel's name as profile prints it, or a node's.")],
    output: Annotated[Path | None, options.output("The Python file to write. By default, stdout.")] = None,
    *,
    flags: CompileOptions,
    as_json: options.Json = False,
) -> None:
    """Write one kernel and its schedule as a Python program, to edit and to put back with --schedules."""
    from tilewright.tools.kernel.program import kernel_program
    from tilewright.tools.kernel.trial import find_kernel

    if output := options.file_or_stdout(output):
        claim_output(output)
    kernel = find_kernel(model, name, flags)
    text, name = kernel_program(kernel, model, flags), kernel.task.name
    if output:
        # The file is there to be edited, and the command that made it is still in the shell's history.
        if output.is_file() and output.stat().st_size and not _holds(output, text):
            raise FileError(
                f"will not overwrite {output}, which may hold your edits; remove it, or choose another output"
            )
        with write_atomically(output) as file:
            file.write(text.encode())
    said = f"wrote {output}: the kernel {name}" if output else text.rstrip("\n")
    show_result(said, as_json, output=output, name=name, text=None if output else text)


def _holds(path: Path, text: str) -> bool:
    try:
        return path.read_bytes() == text.encode()
    except OSError:
        return False
