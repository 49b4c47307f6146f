"""Operators that rescale a tensor by statistics: its own, or stored ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.broadcasting import broadcast_index, check_stretches, map_elements
from tilewright.relay_like.ops.checks import check_dtypes, check_number, check_same, to_axis, to_integers
from tilewright.relay_like.ops.reductions import mean_of, reduce_over
from tilewright.relay_like.ops.stages import stage, widen
from tilewright.relay_like.registry import operator
from tilewright.te.index import as_index


@operator
def softmax(x: te.Tensor, *, axis: int = -1) -> te.Tensor:
    axes, peak = _peak(x, axis)
    weights = map_elements("weights", lambda value, top: te.exp(widen(value) - top), x, peak)
    share = reduce_over("share", x.dims, axes, True, lambda i, k: 1 / te.sum(weights[i], axis=k))
    return map_elements("softmax", lambda weight, factor: (weight * factor).astype(x.dtype), weights, share)


@operator
def log_softmax(x: te.Tensor, *, axis: int = -1) -> te.Tensor:
    axes, peak = _peak(x, axis)

    def shifted(i: tuple[te.Expr, ...]) -> Any:
        return widen(x[i]) - peak[broadcast_index(peak.dims, i)]

    def total(name: str, term: Callable[[te.Expr], Any]) -> te.Tensor:
        return reduce_over(name, x.dims, axes, True, lambda i, k: te.sum(term(shifted(i)), axis=k))

    def log_of_sum(peaks: te.Expr, others: te.Expr) -> Any:
        rest = (peaks - 1) + others
        rounded = rest + 1
        return te.select(rounded == 1, rest, te.log(rounded) * (rest / (rounded - 1)))  # log(1 + rest), by Kahan.

    # The peak adds 1 to the sum, beside which the other terms would round away, and with them its own result.
    peaks = total("peaks", lambda value: (value == 0).astype(value.dtype))
    others = total("others", lambda value: te.exp(value) * (value != 0).astype(value.dtype))
    log_total = map_elements("log_total", log_of_sum, peaks, others)
    return stage(
        "log_softmax", x.dims, lambda *i: (shifted(i) - log_total[broadcast_index(peak.dims, i)]).astype(x.dtype)
    )


def _peak(x: te.Tensor, axis: int) -> tuple[list[int], te.Tensor]:
    """The axis to normalise, and the maximum along it. Subtracting that keeps exp() finite."""
    check_dtypes("floats", x)
    axes = [to_axis(axis, x.ndim)]
    return axes, reduce_over("peak", x.dims, axes, True, lambda i, k: te.max(widen(x[i]), axis=k))


@operator
def layer_norm(x: te.Tensor, scale: te.Tensor, bias: te.Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> te.Tensor:
    """Normalise over `axis` and all axes after it. `scale` and `bias` broadcast to the shape of `x`."""
    axes = _normalised_axes(x, axis, epsilon, scale=scale, bias=bias)
    mean = reduce_over("mean", x.dims, axes, True, lambda i, k: mean_of(x[i], k))

    def inverse_deviation(i: tuple[te.Expr, ...], k: list[te.Axis]) -> te.Expr:
        # A second pass over x, since mean(x * x) - mean * mean cancels to nothing when the mean is large.
        centred = widen(x[i]) - mean[broadcast_index(mean.dims, i)]
        return te.rsqrt(mean_of(centred * centred, k) + epsilon)

    def element(value: te.Expr, centre: te.Expr, factor: te.Expr, gain: te.Expr, shift: te.Expr) -> te.Expr:
        return ((widen(value) - centre) * factor * gain + shift).astype(x.dtype)

    inverse = reduce_over("inverse_deviation", x.dims, axes, True, inverse_deviation)
    return map_elements("layer_norm", element, x, mean, inverse, scale, bias)


@operator
def rms_norm(x: te.Tensor, scale: te.Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> te.Tensor:
    """Divide by the root mean square over `axis` and all axes after it. `scale` broadcasts to the shape of `x`."""
    axes = _normalised_axes(x, axis, epsilon, scale=scale)

    def inverse_root(i: tuple[te.Expr, ...], k: list[te.Axis]) -> te.Expr:
        return te.rsqrt(mean_of(widen(x[i]) * widen(x[i]), k) + epsilon)

    def element(value: te.Expr, factor: te.Expr, gain: te.Expr) -> te.Expr:
        return (widen(value) * factor * gain).astype(x.dtype)

    return map_elements("rms_norm", element, x, reduce_over("inverse_root", x.dims, axes, True, inverse_root), scale)


@operator
def group_norm(x: te.Tensor, *, groups: int, epsilon: float = 1e-5) -> te.Tensor:
    """Normalise each of so many groups of channels, over all the axes that follow. The channels are axis 1.

    Each channel is summed by itself first, which runs in vectors in any layout.
    """
    check_dtypes("floats", x)
    check_number("epsilon", epsilon)
    to_integers("groups", (groups,), least=1)
    if x.ndim < 3 or (width := (x.dims[1].value or 0) // groups) * groups != x.dims[1] or not width:
        raise ModelError(f"the input needs a batch axis, channels in {groups} equal groups, and more axes")

    def averaged(name: str, term: Callable[[tuple[te.Expr, ...]], Any], finish: Callable[[te.Expr], Any]) -> te.Tensor:
        own = reduce_over(f"{name}_of_channel", x.dims, range(2, x.ndim), True, lambda i, k: mean_of(term(i), k))
        shape = (x.dims[0], as_index(groups), as_index(width), *own.dims[2:])
        grouped = stage(f"{name}_by_group", shape, lambda n, g, c, *i: own[(n, g * width + c, *i)])
        total = reduce_over(f"{name}_of_group", shape, [2], False, lambda i, k: te.sum(grouped[i], axis=k))
        return stage(name, own.dims, lambda n, c, *i: finish(total[(n, c // width, *i)] / width))

    def centred(i: tuple[te.Expr, ...]) -> Any:
        return widen(x[i]) - mean[broadcast_index(mean.dims, i)]

    mean = averaged("mean", lambda i: x[i], lambda value: value)
    inverse = averaged("variance", lambda i: centred(i) * centred(i), lambda value: te.rsqrt(value + epsilon))
    return stage("group_norm", x.dims, lambda *i: (centred(i) * inverse[broadcast_index(mean.dims, i)]).astype(x.dtype))


def _normalised_axes(x: te.Tensor, axis: int, epsilon: float, **parameters: te.Tensor) -> range:
    check_dtypes("floats", x, *parameters.values())
    check_number("epsilon", epsilon)
    for name, parameter in parameters.items():
        check_stretches(f"the {name}", parameter.dims, x.dims)
    return range(to_axis(axis, x.ndim), x.ndim)


@operator
def batch_norm(
    x: te.Tensor, scale: te.Tensor, bias: te.Tensor, mean: te.Tensor, variance: te.Tensor, *, epsilon: float = 1e-5
) -> te.Tensor:
    """Normalise with stored statistics, one of each for every channel. The channels are axis 1."""
    check_dtypes("floats", x, scale, bias, mean, variance)
    check_number("epsilon", epsilon)
    if x.ndim < 2:
        raise ModelError("the input needs a batch axis and a channel axis")
    for name, vector in {"scale": scale, "bias": bias, "mean": mean, "variance": variance}.items():
        check_same(
            vector.dims,
            x.dims[1:2],
            f"the {name} has shape {list(vector.dims)}, and the input has {x.dims[1]} channels",
        )

    def element(n: te.Expr, c: te.Expr, *rest: te.Expr) -> Any:
        factor = scale[c] / te.sqrt(widen(variance[c]) + epsilon)
        return ((widen(x[(n, c, *rest)]) - mean[c]) * factor + bias[c]).astype(x.dtype)

    return stage("batch_norm", x.dims, element)
