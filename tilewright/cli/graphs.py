"""`tilewright import` and `tilewright opt`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tilewright.cli import options
from tilewright.cli.compile_flags import compile_flags
from tilewright.cli.printing import show, show_json
from tilewright.driver.compile_options import CompileOptions
from tilewright.errors import OptionError
from tilewright.files import claim_output

if TYPE_CHECKING:
    from tilewright.relay_like import Graph

Output = Annotated[Path | None, options.output("The .twir file to write. By default, stdout.")]
_SOURCE_FLAGS = ("shape", "dim", "state", "weights", "signature", "entry", "plugin")


@compile_flags(only=_SOURCE_FLAGS)
def import_model(
    model: options.SourceFile, output: Output = None, *, flags: CompileOptions, as_json: options.Json = False
) -> None:
    """Write a model's graph in the text form."""
    output = options.file_or_stdout(output)
    _write(_graph(model, output, flags), output, as_json)


@compile_flags(only=("target", *_SOURCE_FLAGS))
def optimise_graph(
    model: options.SourceFile,
    output: Output = None,
    passes: Annotated[str | None, Option(metavar="A,B", help="The passes to run, in place of a level's.")] = None,
    opt_level: options.OptLevel = None,
    *,
    flags: CompileOptions,
    as_json: options.Json = False,
) -> None:
    """Run graph passes, and write the result in the text form."""
    from tilewright.driver.graphs import apply_passes
    from tilewright.plugins import load_plugins
    from tilewright.relay_like.passes.pipeline import passes_at
    from tilewright.targets import parse_target

    if passes is not None and opt_level is not None:
        raise OptionError("--passes and --opt-level both choose the passes; give one of them")
    passes_at(level := flags.opt_level if opt_level is None else opt_level)
    load_plugins(flags.plugins)
    output, target = options.file_or_stdout(output), parse_target(flags.target)
    graph = _graph(model, output, flags)
    names = target.pipeline(graph, level) if passes is None else passes.replace(",", " ").split()
    _write(apply_passes(graph, names, target), output, as_json)


def _graph(model: Path, output: Path | None, flags: CompileOptions) -> Graph:
    from tilewright.driver.graphs import import_graph

    if output:
        claim_output(output)
    return import_graph(model, **flags.keywords)


def _write(graph: Graph, output: Path | None, as_json: bool) -> None:
    from tilewright.relay_like.text import save_text, to_text

    if output:
        save_text(graph, output)
    if as_json:
        show_json({"output": output, "nodes": len(graph.nodes), "text": None if output else to_text(graph)})
    elif output:
        show(f"wrote {output}: {len(graph.nodes)} nodes")
    else:
        # The text form is UTF-8 whatever the terminal's encoding is.
        sys.stdout.buffer.write(to_text(graph).encode())
        sys.stdout.buffer.flush()
