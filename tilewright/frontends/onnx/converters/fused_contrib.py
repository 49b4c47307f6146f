"""What ONNX Runtime's optimiser fuses. Each is taken apart again, and our own passes fuse it as they see fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from tilewright.errors import ModelError
from tilewright.frontends.converter import AttributeGroup
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters import activations, arithmetic, normalization, recurrent, windows
from tilewright.frontends.onnx.converters.quantized_contrib import Input, contrib, given
from tilewright.frontends.onnx.table import Flag
from tilewright.frontends.recipes.formulas import mean_and_inverse_deviation
from tilewright.frontends.recipes.stopping import unsigned
from tilewright.relay_like import Value


def _plus(b: FoldingBuilder, x: Input, *others: Input) -> Any:
    for other in filter(None, others):
        x = b.add(given(x), other)
    return given(x)


contrib("Gelu")(lambda b, x: b.gelu(x))
contrib("BiasGelu")(lambda b, x, bias: b.gelu(_plus(b, x, bias)))
contrib("FastGelu")(lambda b, x, bias=None: b.gelu(_plus(b, x, bias), approximate="tanh"))
contrib("GemmFastGelu")(lambda b, x, w, bias=None: b.gelu(_plus(b, b.matmul(x, w), bias), approximate="tanh"))
contrib("QuickGelu", in_float32=True)(lambda b, x, *, alpha=1.702: activations.swish(b, x, alpha=alpha))
contrib("BiasAdd")(_plus)


@contrib("BiasSplitGelu")
def split_gelu(b: FoldingBuilder, x: Input, bias: Input) -> Any:
    total = _plus(b, x, bias)
    left, right = b.split(total, total.type.rank - 1, [shape_of(total)[-1] // 2] * 2)
    return b.mul(left, b.gelu(right))


@contrib("FusedConv")
def conv(
    b: FoldingBuilder,
    x: Input,
    weights: Input,
    bias: Input = None,
    addend: Input = None,
    *,
    window: windows.Window,
    group: int = 1,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
) -> Any:
    total = _plus(b, windows.conv(b, given(x), given(weights), bias, window=window, group=group), addend)
    return _activated(b, total, activation, *activation_params)


@contrib("NhwcConv")
def conv_of_pixels(
    b: FoldingBuilder, x: Input, weights: Input, bias: Input = None, *, window: windows.Window, group: int = 1
) -> Any:
    """The weights have their channels last too."""
    operands = [b.transposed(each, _channels_first(each)) for each in (given(x), given(weights))]
    return b.reordered(
        windows.conv(b, operands[0], operands[1], bias, window=window, group=group), _channels_first(given(x))
    )


def _channels_first(x: Value) -> tuple[int, ...]:
    return 0, x.type.rank - 1, *range(1, x.type.rank - 1)


@dataclass(frozen=True)
class _Product(AttributeGroup):
    alpha: float = 1.0
    transA: Flag = 0
    transB: Flag = 0


@contrib("FusedGemm")
def gemm(
    b: FoldingBuilder,
    x: Input,
    weights: Input,
    bias: Input = None,
    *,
    product: _Product,
    beta: float = 1.0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Any:
    total = arithmetic.gemm(b, given(x), given(weights), bias, beta=beta, **vars(product))
    parameters = [each for each in (activation_alpha, activation_beta, activation_gamma) if each is not None]
    return _activated(b, total, activation, *parameters)


def _activated(b: FoldingBuilder, x: Value, name: str, *parameters: float) -> Any:
    if name == "Clip" and len(parameters) == 2:
        return b.clamp(x, *parameters)
    if name == "Selu" and len(parameters) == 2:
        return b.mul(activations.elu(b, x, alpha=parameters[0]), parameters[1])
    if name == "HardSwish":
        return b.mul(x, _activated(b, x, "HardSigmoid", 1 / 6, 0.5))
    if not name:
        return x
    [[function]] = recurrent.activations_of(
        recurrent.Layer("forward", 0, None, (name,), parameters[:1], parameters[1:]), name
    )
    return function(b, x)


@contrib("FusedMatMul")
@contrib("TransposeMatMul")
def matmul(
    b: FoldingBuilder, x: Input, y: Input, *, product: _Product, transBatchA: Flag = 0, transBatchB: Flag = 0
) -> Any:
    """With `transBatch`, an operand's first axis is that of its rows."""

    def arranged(x: Value, swaps: int, moves: int) -> Any:
        if moves and (rank := x.type.rank) > 2:
            x = b.transposed(x, (*range(1, rank - 1), 0, rank - 1))
        return b.transpose_matrices(x) if swaps and x.type.rank > 1 else x

    result = b.matmul(arranged(given(x), product.transA, transBatchA), arranged(given(y), product.transB, transBatchB))
    return result if product.alpha == 1 else b.mul(result, product.alpha)


@contrib("SkipLayerNormalization")
def skip_norm(
    b: FoldingBuilder,
    x: Input,
    skip: Input,
    scale: Input,
    shift: Input = None,
    bias: Input = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _plus(b, x, bias, given(skip))  # The bias comes first, as a part of the product before it.
    last = total.type.rank - 1
    statistics = mean_and_inverse_deviation(b, b.convert(total, "float32"), (last,), epsilon)
    return b.layer_norm(total, given(scale), shift or 0.0, axis=last, epsilon=epsilon), *statistics, total


@contrib("EmbedLayerNormalization")
def embedding_norm(
    b: FoldingBuilder,
    ids: Input,
    segments: Input,
    word_table: Input,
    position_table: Input,
    segment_table: Input,
    scale: Input,
    shift: Input,
    mask: Input = None,
    positions: Input = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Flag = 1,
) -> Any:
    """The second result is the number of tokens in each row."""
    if (ids := given(ids)).type.rank != 2:
        raise ModelError(f"the ids are {ids.type}, and must be [batch, tokens]")
    words = b.gather(given(word_table), unsigned(b, ids))
    table = given(position_table)
    places = b.gather(table, unsigned(b, positions)) if positions else b.slice_along(table, 0, 0, shape_of(ids)[1])
    total = _plus(b, words, places, segments and b.gather(given(segment_table), unsigned(b, segments)))
    counts = b.reduce_sum(b.convert(b.equal(mask, 1), "int32"), axes=(1,)) if mask else b.zeros(ids.shape[:1], "int32")
    return b.layer_norm(total, given(scale), given(shift), axis=2, epsilon=epsilon), counts, total


@contrib("GroupNorm", in_float32=True)
@contrib("SkipGroupNorm", in_float32=True)
def group_norm(
    b: FoldingBuilder,
    x: Input,
    scale: Input,
    shift: Input,
    skip: Input = None,
    bias: Input = None,
    *,
    groups: int,
    activation: Literal[0, 1],
    epsilon: float = 1e-5,
    channels_last: Flag = 1,
) -> Any:
    """The activation is Swish."""
    order = _channels_first(given(x)) if channels_last else range(given(x).type.rank)
    total = b.transposed(given(x), order)
    if skip:
        ones = [1] * (total.type.rank - 2)
        total = b.add(
            total, b.reshape(skip, shape=(*skip.shape, *ones)) if skip.type.rank == 2 else b.transposed(skip, order)
        )
    total = windows.with_bias(b, total, bias)
    result = normalization.group_norm(True, b, total, given(scale), given(shift), num_groups=groups, epsilon=epsilon)
    result = activations.swish(b, result, alpha=1) if activation else result
    return b.reordered(result, order), b.reordered(total, order)


@contrib("DynamicQuantizeLSTM")
def quantized_lstm(
    b: FoldingBuilder,
    *inputs: Input,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    input_forget: Flag = 0,
) -> Any:
    """The weights are made floats. ONNX Runtime rounds the inputs and the state to bytes as well, which is not done."""
    if len(inputs) != 12:
        raise ModelError(f"it has {len(inputs)} inputs, and takes 12")

    def in_floats(steps: Input, scale: Input, zero: Input) -> Any:
        shape = given(steps).shape[0], 1, given(scale).shape[1] if given(scale).type.rank == 2 else 1
        steps, scale, zero = (b.convert(given(each), "float32") for each in (steps, scale, zero))
        return b.transpose_matrices(b.mul(b.sub(steps, b.reshape(zero, shape=shape)), b.reshape(scale, shape=shape)))

    layer = recurrent.Layer(direction, 0, hidden_size, activations, activation_alpha, activation_beta, clip)
    weights = in_floats(inputs[1], *inputs[8:10]), in_floats(inputs[2], *inputs[10:])
    return recurrent.lstm(b, inputs[0], *weights, *inputs[3:8], layer=layer, input_forget=input_forget)
