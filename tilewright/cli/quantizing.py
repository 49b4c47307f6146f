"""`tilewright quantize`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import tilewright as tw
from tilewright import dtypes
from tilewright.cli import options
from tilewright.cli.printing import show, show_json, table
from tilewright.files import claim_output, note_input

if TYPE_CHECKING:
    from tilewright.quantizer import QuantizeResult


def quantize_model(
    model: options.SourceFile,
    calibration: options.Calibration = None,
    weights: options.Weights = None,
    output: Annotated[
        Path | None,
        options.output(
            "The file to write: .twir, or .onnx for an ONNX model. By default, the model's name with .int8 or .int4 "
            "and that suffix, in the current folder."
        ),
    ] = None,
    method: Annotated[str, Option(help="How ranges are found: minmax, percentile or mse.")] = "minmax",
    percentile: Annotated[float | None, Option(help="For the method percentile. By default, 99.99.")] = None,
    per_tensor: Annotated[
        bool, Option("--per-tensor", help="One scale for a layer's weights, not one a channel.")
    ] = False,
    activations: Annotated[str, Option(help="int8 or uint8.")] = "int8",
    error_budget: options.ErrorBudget = None,
    keep_float: Annotated[
        list[str] | None, Option(metavar="LAYER", help="A layer to leave in float. Takes wildcards. Repeatable.")
    ] = None,
    signature: options.Signature = None,
    entry: options.Entry = None,
    threads: options.Threads = None,
    plugin: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Quantise a model to int8, or with --weights only those, and print the error of each layer."""
    from tilewright.plugins import load_plugins
    from tilewright.quantizer.result import check_destination
    from tilewright.quantizer.steps import is_onnx

    bits = 4 if weights and weights.startswith("int4") else 8
    output = output or Path(f"{model.stem}.int{bits}.{'onnx' if is_onnx(model) else 'twir'}")
    claim_output(output)
    check_destination(output, is_onnx=is_onnx(model))
    if calibration:
        note_input(calibration, "the calibration data")
    load_plugins(plugin)
    start = time.perf_counter()
    result = tw.quantize(
        model,
        calibration,
        signature=signature,
        entry=entry,
        weights=weights,
        method=method,
        percentile=percentile,
        per_channel=not per_tensor,
        activations=activations,
        error_budget=error_budget,
        keep_float=keep_float or (),
        threads=threads,
    )
    result.save(output)
    seconds = time.perf_counter() - start
    if as_json:
        fields = {name: getattr(result, name) for name in ("batches", "error", "output_errors", "layers")}
        show_json({"output": output, "seconds": seconds, **fields})
    else:
        _show_text(result, weights_only=weights is not None)
        show(f"wrote {output} in {seconds:.1f} s")


def _show_text(result: QuantizeResult, *, weights_only: bool) -> None:
    rows = [["layer", "operator", "dtype", "own error", "error", "sensitivity"]]
    for each in result.layers:
        rows.append(
            [each.name, each.operator, each.dtype, *map(_share, (each.own_error, each.error, each.sensitivity))]
        )
    if all(layer.sensitivity is None for layer in result.layers):
        rows = [row[:-1] for row in rows]
    show("\n".join(table(rows, numbers=[3, 4, 5])))
    integer = sum(not dtypes.is_float(layer.dtype) for layer in result.layers)
    how = "with integer weights" if weights_only else f"in integers, calibrated on {result.batches} batches"
    show(f"{integer} of {len(result.layers)} layers {how}")
    for name, error in result.output_errors.items():
        show(f'error of the output "{name}": {_share(error)}')


def _share(error: float | None) -> str:
    return "-" if error is None else f"{error:.4f}"
