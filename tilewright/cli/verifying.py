"""`tilewright verify`."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from tilewright.cli import options
from tilewright.cli.printing import show, show_json, table
from tilewright.cli.running import Inputs, is_compiled
from tilewright.errors import ModelError

if TYPE_CHECKING:
    from tilewright.driver.verify import Verdict
    from tilewright.driver.verify_errors import Comparison

MISMATCH = 3  # The exit status. 1 and 2 mean that nothing was compared.


def verify_model(
    model: options.FrameworkFile,
    inputs: Inputs = None,
    seed: Annotated[int, Option(help="Seeds the inputs that are not given.")] = 0,
    tolerance: Annotated[
        float | None, Option(help="For floats, relative to an output's largest magnitude. By default, by dtype.")
    ] = None,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    shape: options.Shapes = None,
    signature: options.Signature = None,
    entry: options.Entry = None,
    opt_level: options.OptLevel = 2,
    log: options.Log = None,
    no_log: options.NoLog = False,
    require_tuned: options.RequireTuned = False,
    dump_ir: options.DumpIr = None,
    as_json: options.Json = False,
) -> None:
    """Compare a model with its source framework, and name the first node that diverges."""
    from tilewright.cli.inputs import parse_inputs
    from tilewright.driver.verify import verify

    if is_compiled(model):
        raise ModelError(
            f"{model} is compiled, and holds no source to compare with; "
            "verify the ONNX, TFLite or .pt2 file, with the options and the log that it was compiled with"
        )
    verdict = verify(
        model,
        partial(parse_inputs, inputs or []),
        target,
        signature=signature,
        entry=entry,
        shapes=options.parse_shapes(shape),
        threads=threads,
        opt_level=opt_level,
        log=options.choose_log(log, no_log),
        require_tuned=require_tuned,
        dump_ir=dump_ir,
        seed=seed,
        tolerance=tolerance,
    )
    (_show_json if as_json else _show_text)(verdict)
    if not verdict.matches:
        raise typer.Exit(MISMATCH)


def _show_json(verdict: Verdict) -> None:
    def fields(each: Comparison) -> dict[str, Any]:
        return {**vars(each), "error": each.error if math.isfinite(each.error) else str(each.error)}

    found = verdict.divergence
    show_json(
        {
            "matches": verdict.matches,
            "reference": verdict.reference,
            "outputs": list(map(fields, verdict.outputs)),
            "divergence": found and {**vars(found), "value": fields(found.value)},
        }
    )


def _show_text(verdict: Verdict) -> None:
    show(f"reference: {verdict.reference}")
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
