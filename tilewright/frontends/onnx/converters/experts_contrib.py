"""ONNX Runtime's mixtures of experts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.converter import AttributeGroup
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.converters.activations import swish
from tilewright.frontends.onnx.converters.quantized_contrib import Input, contrib, given
from tilewright.frontends.onnx.table import Flag
from tilewright.frontends.recipes.repeating import repeated
from tilewright.relay_like import Value
from tilewright.relay_like.packed_matrix import unpack_fields


@dataclass(frozen=True)
class _Options(AttributeGroup):
    k: int = 1
    activation_type: Literal["relu", "gelu", "silu", "swiglu", "identity"] = "relu"
    normalize_routing_weights: Flag = 0
    swiglu_fusion: Literal[0, 1, 2] = 0
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_limit: float = math.inf
    use_sparse_mixer: Literal[0] = 0
    swiglu_limit_after_activation: Literal[0] = 0


@contrib("MoE", in_float32=True)
def experts(b: FoldingBuilder, x: Input, logits: Input, *layers: Input, options: _Options) -> Any:
    """`layers` are the weights and the bias of the first product, the last, and the one that the first gates."""
    return _mixed(b, given(x), given(logits), [*layers, *[None] * (6 - len(layers))], options)


@contrib("QMoE", in_float32=True)
def quantized_experts(
    b: FoldingBuilder,
    x: Input,
    logits: Input,
    weights1: Input,
    scales1: Input,
    bias1: Input,
    weights2: Input,
    scales2: Input,
    bias2: Input = None,
    weights3: Input = None,
    scales3: Input = None,
    bias3: Input = None,
    zeros1: Input = None,
    zeros2: Input = None,
    zeros3: Input = None,
    shares: Input = None,
    *,
    options: _Options,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    block_size: int = 0,
    accuracy_level: int = 0,
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,
) -> Any:
    def in_floats(weights: Input, scales: Input, zeros: Input) -> Input:
        if weights is None:
            return None
        steps, factors = (
            unpack_fields(b.array(weights, "the weights"), expert_weight_bits),
            b.array(given(scales), "scales"),
        )
        offsets = np.full(factors.shape, 1 << expert_weight_bits - 1, np.float32)
        if zeros:
            offsets = unpack_fields(b.array(zeros, "the zero points"), expert_weight_bits)[..., : factors.shape[-1]]
        blocks = math.prod(factors.shape[2:])
        if steps.ndim != 3 or not steps.shape[:2] == factors.shape[:2] == offsets.shape[:2] or steps.shape[2] % blocks:
            raise ModelError(
                f"the scales {given(scales).type} or the zero points do not fit the weights {weights.type}"
            )
        shape = (*steps.shape[:2], blocks, -1)
        reals = (steps.reshape(shape) - offsets.reshape(shape).astype(np.float32)) * factors.reshape(shape)
        return b.constant(reals.reshape(steps.shape), "float32")

    layers = [in_floats(weights1, scales1, zeros1), bias1, in_floats(weights2, scales2, zeros2), bias2]
    return _mixed(b, given(x), given(logits), [*layers, in_floats(weights3, scales3, zeros3), bias3], options, shares)


def _mixed(
    b: FoldingBuilder, x: Value, logits: Value, layers: Sequence[Input], options: _Options, shares: Input = None
) -> Any:
    if logits.type.rank != 2 or x.type.rank not in (2, 3):
        raise ModelError(f"{logits.type} does not have a row for each token of {x.type}")
    tokens, width = size_of(x) // shape_of(x)[-1], shape_of(x)[-1]
    logits = b.reshape_to(logits, (tokens, logits.shape[1]))
    picks = b.top_k(logits, k=options.k)[1]
    shares = b.gather_elements(shares or b.softmax(logits, axis=1), picks, axis=1)
    if options.normalize_routing_weights:
        shares = b.div(shares, b.reduce_sum(shares, axes=(1,), keepdims=True))

    picks = b.reshape(picks, shape=(tokens * options.k,))

    def product(rows: Value, weights: Input, bias: Input) -> Any:
        result = b.picked_matmul(rows, b.transpose_matrices(given(weights)), picks)
        return b.add(result, b.gather(bias, picks)) if bias else result

    rows = repeated(b, b.reshape(x, shape=(tokens, width)), 0, options.k)
    gate, up = product(rows, *layers[:2]), layers[4] and product(rows, *layers[4:])
    results = b.reshape(product(_activated(b, gate, up, options), *layers[2:4]), shape=(tokens, options.k, width))
    return b.reshape(b.reduce_sum(b.mul(results, b.unsqueeze(shares, 2)), axes=(1,)), shape=x.shape)


def _activated(b: FoldingBuilder, gate: Value, up: Input, options: _Options) -> Any:
    if options.activation_type != "swiglu":
        match options.activation_type:
            case "relu":
                gate = b.relu(gate)
            case "gelu":
                gate = b.gelu(gate, approximate="tanh")
            case "silu":
                gate = swish(b, gate, alpha=1)
        return b.mul(gate, up) if up else gate
    if options.swiglu_fusion:
        half = shape_of(gate)[1] // 2
        second, step = (1, 2) if options.swiglu_fusion == 1 else (half, 1)
        gate, up = (b.slice_along(gate, 1, start, half, step) for start in (0, second))
    limit = options.swiglu_limit
    gate = swish(b, b.minimum(gate, limit), alpha=options.activation_alpha)
    return b.mul(gate, b.add(b.clamp(given(up), -limit, limit), options.activation_beta))
