"""The `tilewright` command: argument parsing and printing only.

A command imports what it needs when it is called, so that `--help` is quick and `run` loads none of the compiler.
"""

import errno
import io
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer

from tilewright.cli import (
    compiling,
    demo,
    doctor,
    exporting,
    generating,
    graphs,
    kernels,
    logs,
    quantizing,
    running,
    sweeping,
    timing,
    verifying,
)
from tilewright.cli.printing import show, tell, warn
from tilewright.errors import TilewrightError
from tilewright.files import job
from tilewright.files.signals import unwinding_on_termination
from tilewright.version import VERSION

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.demo)
app.command("compile")(compiling.compile_model)
app.command("tune")(compiling.tune_model)
app.command("run")(running.run_model)
app.command("generate")(generating.generate_text)
app.command("bench")(timing.bench_model)
app.command("profile")(timing.profile_model)
app.command("sweep")(sweeping.sweep_designs)
app.command("kernel")(kernels.write_kernel)
app.command("verify")(verifying.verify_model)
app.command("quantize")(quantizing.quantize_model)
app.command("export")(exporting.export_model)
app.command("import")(graphs.import_model)
app.command("opt")(graphs.optimise_graph)
app.add_typer(logs.app, name="logs")
app.command("doctor")(doctor.doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"tilewright {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile trained models to fast native code, and search for faster code by measuring."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit. A user's mistake becomes a message; only a fault of ours shows a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's names may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = warn
        try:
            with unwinding_on_termination(), job():
                app(args=arguments, prog_name="tilewright")
        except TilewrightError as error:
            tell(f"error: {error}")
            sys.exit(1)
        except MemoryError as error:
            tell(f"error: out of memory. {error}")
            sys.exit(1)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            tell(f"error: cannot write the result: {error.strerror}")
            with suppress(OSError):
                sys.stdout.close()  # Or Python would try again as it exits.
            sys.exit(1)
