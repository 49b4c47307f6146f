"""`tw.quantize`: find the layers, calibrate, write them in integers, measure, and meet the budget."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any, TypeVar

import onnx
from tqdm import tqdm

from tilewright.autotune.calibration import Calibration
from tilewright.autotune.output_error import check_budget
from tilewright.driver.opening import open_source
from tilewright.driver.options import with_options
from tilewright.errors import OptionError, UnsupportedError
from tilewright.files import job
from tilewright.frontends.formats import Format, recognize
from tilewright.quantizer.budget import Layers, fit_budget
from tilewright.quantizer.grids import ACTIVATION_TYPES, activation_grid
from tilewright.quantizer.imported import Imported
from tilewright.quantizer.measuring import Calls, Mixer, Probe, observe, rounding_errors, visible_outputs
from tilewright.quantizer.onnx.absorbing import absorb
from tilewright.quantizer.onnx.loading import load_network
from tilewright.quantizer.onnx.outline import Outline
from tilewright.quantizer.onnx.weights import BLOCKED_OPSET
from tilewright.quantizer.outliers import Outliers
from tilewright.quantizer.placement import Layer, find_layers, make_plan
from tilewright.quantizer.ranges import METHODS, choose_range
from tilewright.quantizer.result import LayerError, QuantizeResult
from tilewright.quantizer.writing import Recipe, write_quantized
from tilewright.relay_like.graph import Graph, Value
from tilewright.relay_like.passes.quantize_weights import Rounding, Use, find_uses
from tilewright.relay_like.weight_rounding import MIN_DEPTH, MIN_ELEMENTS, Scheme, check_kind
from tilewright.runtime.host import resolve_threads

Named = TypeVar("Named", Layer, Use)

DEFAULT_PERCENTILE = 99.99
TRIAL_BATCHES = 8  # On which layers are tried one by one.
TOLERATED = 0.1  # With no budget, the error that layers other than convolutional ones may cause: a cosine of 0.995.


@job()
def quantize(
    source: Any,
    calibration: Any = None,
    *,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    signature: str | None = None,
    entry: str | None = None,
    weights: str | None = None,
    method: str = "minmax",
    percentile: float | None = None,
    per_channel: bool = True,
    activations: str = "int8",
    error_budget: float | None = None,
    keep_float: Iterable[str] = (),
    threads: int | None = None,
    progress: bool = True,
) -> QuantizeResult:
    """Quantise a float32 model to int8. An ONNX model stays one, in QDQ form, and any other becomes a graph.

    `source`, `example_inputs`, `example_kwargs`, `signature` and `entry` are as for `compile`.
    `calibration` holds typical inputs, stacked along the first axis: the path of an .npz or .npy file, a dict of
    arrays by input name, one array, or an iterable of such batches. To a model with state they are successive calls.
    `method` finds the range of each activation: "minmax", "percentile" (at `percentile`, by default 99.99) or "mse".
    `activations` is "int8" or "uint8".
    The layers that `keep_float` names, or matches with wildcards, stay in float. So do the most sensitive others,
    until the relative error of every output is within `error_budget`. With no budget, convolutional layers are all in
    integers, and the others as far as they keep the error of a typical row of the outputs within 0.1.

    With `weights` as "int8", "int4", or with a group size as in "int4:64", only weights are quantised. That needs no
    `calibration`; if there is some, the errors are measured on it.
    """
    _check_options(method, percentile, per_channel, activations, error_budget)
    threads = resolve_threads(threads)
    track = partial(tqdm, disable=not progress, leave=False, mininterval=0.5)
    if weights is not None and (method, per_channel, activations, error_budget) != ("minmax", True, "int8", None):
        raise OptionError(
            "weights= leaves activations in float, and goes with none of "
            "method, per_channel, activations and error_budget"
        )
    if weights is None and calibration is None:
        raise OptionError(
            "quantising activations needs calibration data (--calibration). To quantise only the weights, "
            'which needs none, give weights="int8" or "int4" (--weights)'
        )
    scheme = None if weights is None else check_kind(weights)
    model = _open(source, (example_inputs, example_kwargs, signature, entry), scheme)
    if scheme:
        return _quantize_weights(model, calibration, scheme, keep_float, threads, track)
    graph = model.graph
    nested = [LayerError(name, operator, "float32", None, None, None) for name, operator in model.nested_products()]
    if not ((layers := find_layers(graph)) or nested):
        raise UnsupportedError("there is nothing to quantise: the model has no float32 convolution or matrix product")
    allowed = _without(layers, keep_float, [row.name for row in nested])
    data, visible = _read(calibration, model), visible_outputs(graph)

    # The ranges hold whichever layers the budget leaves in float.
    origins = make_plan(graph, allowed).origins()
    observed, results = dict.fromkeys(origins.values()), [layer.result for layer in layers]
    outliers = Outliers(allowed)
    reference = Probe(graph, [*observed, *outliers.tensors, *results], model.write, threads)
    histograms = observe(reference, observed, outliers, track(data.first(), "calibrating"), counting=method != "minmax")
    ranges = {x: choose_range(histograms.pop(x), method, percentile or DEFAULT_PERCENTILE) for x in observed}
    grids = {x: activation_grid(*ranges[x], activations) for x in observed}
    grids = {x: grids[origin] for x, origin in origins.items()}
    recipe = Recipe(graph, grids, outliers.scalings(grids, activations), per_channel)

    @lru_cache(maxsize=1)
    def trial(integer: Layers) -> tuple[Graph, Mapping[Value, float]]:
        """The quantised graph, and how far its tensors are from the float one's on the calibration data."""
        quantized = write_quantized(recipe, integer)
        probe = Probe(quantized, results, model.write, threads)
        return quantized, probe.errors(reference, track(data.again(), "measuring"))

    def worst_error(integer: Layers) -> float:
        _, errors = trial(integer)
        return max(errors[output] for output in visible.values())

    mixer = Mixer(recipe, allowed, data.kept[:TRIAL_BATCHES], model.write, threads)
    if error_budget is None:
        pinned, budget = tuple(layer for layer in allowed if layer.convolutional), TOLERATED
        estimate = measure = lru_cache(mixer.typical_error)
    else:
        pinned, budget = (), error_budget
        estimate, measure = lru_cache(mixer.error), lru_cache(worst_error)
    chosen = tuple(layer for layer in allowed if layer not in pinned)
    sensitivities: dict[Layer, float] = {}
    if chosen and (error := measure(chosen)) > budget:
        sensitivities = {layer: estimate((layer,)) for layer in track(chosen, "ranking layers")}
        chosen = fit_budget(sensitivities, budget, estimate, measure, partial(track, desc="choosing layers"))
        if not (chosen or pinned):
            raise _over_budget(error_budget, error, sensitivities)
    chosen = (*pinned, *chosen)

    quantized, errors = trial(chosen)
    rows = tuple(
        LayerError(
            layer.name,
            model.operator(layer.node),
            activations if layer in chosen else "float32",
            errors[layer.result],
            mixer.own_errors.get(layer),
            sensitivities.get(layer),
        )
        for layer in layers
    )
    outputs = {name: errors[output] for name, output in visible.items()}
    return QuantizeResult(model.write(quantized), max(outputs.values()), outputs, (*rows, *nested), data.count)


def is_onnx(source: Any) -> bool:
    is_path = isinstance(source, str | os.PathLike)
    return recognize(source)[0] is Format.ONNX if is_path else isinstance(source, onnx.ModelProto)


def _open(source: Any, options: Sequence[Any], scheme: Scheme | None) -> Imported | Outline:
    """An ONNX model takes none of the `options`, and `open_source` says so."""
    if not is_onnx(source) or any(option is not None for option in options):
        return Imported(with_options(open_source(source, *options)), weights_only=scheme is not None)
    if scheme is None:
        return Outline(absorb(load_network(source)))
    return Outline(load_network(source, BLOCKED_OPSET) if scheme.group else load_network(source))


def _read(samples: Any, model: Imported | Outline) -> Calibration:
    return (Calls if model.graph.state else Calibration)(samples, model.ports)


def _quantize_weights(
    model: Imported | Outline, samples: Any, scheme: Scheme, keep_float: Any, threads: int, track: Callable[..., Any]
) -> QuantizeResult:
    graph, data = model.graph, None if samples is None else _read(samples, model)
    regions = (region for node in graph.all_nodes() for region in node.regions)
    uses = [use for each in (graph, *regions) for use in find_uses(each)]
    rounding = Rounding(_without(uses, keep_float), scheme)
    if not rounding.matrices:
        raise UnsupportedError(
            "there is nothing to quantise: no product in the model's own graph has a finite constant matrix of "
            f"{MIN_ELEMENTS} floats or more, at least {MIN_DEPTH} deep, and no look-up has a large table"
        )
    write, own_errors = partial(model.write_weights, rounding=rounding), rounding_errors(rounding)
    widths = {use: rounded.scheme.bits for sharing, rounded in rounding.matrices for use in sharing}
    errors: dict[Value, float] = {}
    if data:
        results = [use.node.output for use in find_uses(graph)]  # What a region computes cannot be seen from outside.
        probe, reference = Probe(graph, results, write, threads), Probe(graph, results, model.write, threads)
        errors = probe.errors(reference, track(data.first(), "measuring"))
    rows = tuple(
        LayerError(
            use.name,
            model.operator(use.node),
            f"int{widths[use]}" if use in widths else use.weights.dtype,
            errors.get(use.node.output),
            own_errors.get(use),
            None,
        )
        for use in uses
    )
    outputs = {name: errors[output] for name, output in visible_outputs(graph).items() if data}
    return QuantizeResult(write(graph), max(outputs.values(), default=None), outputs, rows, data.count if data else 0)


def _check_options(method: Any, percentile: Any, per_channel: Any, activations: Any, error_budget: Any) -> None:
    for option, value, choices in (("method", method, METHODS), ("activations", activations, ACTIVATION_TYPES)):
        if not isinstance(value, str) or value not in choices:
            raise OptionError(f"{option} must be one of {', '.join(choices)}, not {value!r}")
    if not isinstance(per_channel, bool):
        raise OptionError(f"per_channel must be True or False, not {per_channel!r}")
    if percentile is not None and not (_is_number(percentile) and 50 < percentile <= 100):
        raise OptionError(f"percentile must be above 50 and at most 100, such as 99.99, not {percentile!r}")
    if percentile is not None and method != "percentile":
        raise OptionError(f"a percentile is given, but the method is {method}; choose the method percentile")
    check_budget(error_budget)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _without(layers: Sequence[Named], keep_float: Any, in_float: Sequence[str] = ()) -> tuple[Named, ...]:
    patterns = (
        list(keep_float) if isinstance(keep_float, Iterable) and not isinstance(keep_float, str) else [keep_float]
    )
    names, kept = [*(layer.name for layer in layers), *in_float], set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise OptionError(f"keep_float takes the names of layers, not {pattern!r}")
        if not (found := [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]):
            nearest = ", ".join(map(repr, get_close_matches(pattern, names, cutoff=0)))
            raise OptionError(f"keep_float: no layer is called {pattern!r}; the nearest names are {nearest}")
        kept.update(found)
    if kept and kept.issuperset(names):
        raise OptionError("keep_float names every layer, which leaves nothing to quantise")
    return tuple(layer for layer in layers if layer.name not in kept)


def _over_budget(budget: float | None, error: float, sensitivities: Mapping[Layer, float]) -> OptionError:
    best = min(sensitivities, key=sensitivities.__getitem__)
    limit = f"error budget of {budget:g}" if budget else f"limit of {TOLERATED} that holds without an error_budget"
    return OptionError(
        f"the {limit} cannot be met with any layer in integers. With all of them the error is "
        f'{error:.2g}, and with only the least sensitive, "{best.name}", about {sensitivities[best]:.2g}'
    )
