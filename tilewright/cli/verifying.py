"""`tilewright verify`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tilewright.cli import options
from tilewright.cli.compile_flags import compile_flags
from tilewright.cli.printing import show, show_json, spelled_sizes, table, warn
from tilewright.cli.running import is_compiled
from tilewright.driver.compile_options import CompileOptions
from tilewright.errors import ModelError

if TYPE_CHECKING:
    from tilewright.tools.verify.errors import Comparison
    from tilewright.tools.verify.verdict import Verdict

MISMATCH = 3  # The exit status. 1 and 2 mean that nothing was compared.


@compile_flags()
def verify_model(
    model: options.FrameworkFile,
    inputs: options.Inputs = None,
    seed: options.Seed = 0,
    tolerance: Annotated[
        float | None, Option(help="For floats, relative to an output's largest magnitude. By default, by dtype.")
    ] = None,
    *,
    flags: CompileOptions,
    as_json: options.Json = False,
) -> None:
    """Compare a model with its source framework, and name the first node that diverges."""
    from tilewright.cli.inputs import parse_inputs
    from tilewright.tools.verify.verdict import verify

    if is_compiled(model):
        raise ModelError(
            f"{model} is compiled, and holds no source to compare with; "
            "verify the model that it came from, with the options and the log that it was compiled with"
        )
    verdict = verify(model, partial(parse_inputs, inputs or []), flags, seed=seed, tolerance=tolerance)
    if as_json:
        show_json({"matches": verdict.matches, **vars(verdict)})
    else:
        _show_text(verdict)
    if flags.weights and tolerance is None and not verdict.matches:
        warn("the reference has the weights that --weights rounds; say with --tolerance what that may cost")
    if {"precision", "error_budget"} & flags.keywords.keys() and tolerance is None and not verdict.matches:
        arithmetic = "narrower arithmetic" if flags.error_budget else flags.precision
        warn(f"the reference does not multiply in {arithmetic}; say with --tolerance what that may cost")
    if not verdict.matches:
        raise typer.Exit(MISMATCH)


def _show_text(verdict: Verdict) -> None:
    show(f"reference: {verdict.reference}")
    for number, sizes in enumerate(verdict.sizes if len(verdict.sizes) > 1 or any(verdict.sizes) else (), 1):
        show(f"call {number}: {spelled_sizes(sizes) or 'fixed shapes'}")
    show("\n".join(table([["output", "type", "error", "tolerance", ""], *map(_row, verdict.outputs)], numbers=[2, 3])))
    if verdict.matches:
        show("all outputs match")
    elif (found := verdict.divergence) is None:
        show("the outputs differ, but no node could be blamed")
    else:
        value = found.value
        size = value.problem or f"error {value.error:.1e}, tolerance {value.tolerance:g}"
        show(f'first node that diverges: "{found.node}" ({found.operator})\n  value "{value.name}": {size}')
        if found.hidden:
            show(
                "  It is right when every value is an output, so suspect a rewrite, a fused kernel or a tuned\n"
                "  schedule that ends at this node. Try --no-log, then -O1 and -O0."
            )


def _row(output: Comparison) -> list[str]:
    result = "ok" if output.matches else f"MISMATCH: {output.problem}" if output.problem else "MISMATCH"
    error = "-" if output.problem else f"{output.error:.1e}"
    return [output.name, f"{output.dtype}{list(output.shape)}", error, f"{output.tolerance:g}", result]
