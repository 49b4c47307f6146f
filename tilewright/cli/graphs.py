"""`tilewright import` and `tilewright opt`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tilewright.cli import options
from tilewright.cli.printing import show, show_json
from tilewright.driver.destinations import check_destination
from tilewright.errors import OptionError

if TYPE_CHECKING:
    from tilewright.relay_like import Graph

Output = Annotated[Path | None, Option("--output", "-o", help="The .twir file to write. By default, stdout.")]


def import_model(
    model: options.SourceFile,
    output: Output = None,
    shape: options.Shapes = None,
    signature: options.Signature = None,
    entry: options.Entry = None,
    as_json: options.Json = False,
) -> None:
    """Write a model's graph in the text form."""
    from tilewright.driver.graphs import import_graph

    if output:
        check_destination(output, {"the model": model})
    _write(import_graph(model, options.parse_shapes(shape), signature, entry), output, as_json)


def optimise_graph(
    model: options.SourceFile,
    passes: Annotated[str | None, Option(metavar="A,B", help="The passes to run, in order.")] = None,
    opt_level: Annotated[
        int | None, Option("--opt-level", "-O", help="Run this level's passes instead. With neither, 2.")
    ] = None,
    output: Output = None,
    target: options.Target = "cpu",
    shape: options.Shapes = None,
    signature: options.Signature = None,
    entry: options.Entry = None,
    as_json: options.Json = False,
) -> None:
    """Run graph passes, and write the result in the text form."""
    from tilewright.driver.graphs import apply_passes, import_graph
    from tilewright.relay_like.passes.pipeline import passes_at
    from tilewright.targets import parse_target

    if passes is None:
        names = passes_at(2 if opt_level is None else opt_level)
    elif opt_level is None:
        names = tuple(passes.replace(",", " ").split())
    else:
        raise OptionError("--passes and --opt-level both choose the passes; give one of them")
    if output:
        check_destination(output, {"the model": model})
    machine = parse_target(target)
    _write(
        apply_passes(import_graph(model, options.parse_shapes(shape), signature, entry), names, machine),
        output,
        as_json,
    )


def _write(graph: Graph, output: Path | None, as_json: bool) -> None:
    from tilewright.relay_like.text import save_text, to_text

    if output:
        save_text(graph, output)
    if as_json:
        show_json({"nodes": len(graph.nodes), **({"output": str(output)} if output else {"text": to_text(graph)})})
    elif output:
        show(f"wrote {output}: {len(graph.nodes)} nodes")
    else:
        # The text form is UTF-8 whatever the terminal's encoding is.
        sys.stdout.buffer.write(to_text(graph).encode())
        sys.stdout.buffer.flush()
