"""The operators in which ONNX Runtime's model builder writes decoders. They have no schemas here."""

from __future__ import annotations

from typing import Any, Literal

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters.quantized_contrib import Input, contrib, given
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.recipes.attention import rotated, to_heads, to_tokens
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like.ops.checks import check_same


@converter("SimplifiedLayerNormalization", in_float32=True)
def simplified_norm(
    b: FoldingBuilder, x: Input, scale: Input, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Any:
    return b.rms_norm(given(x), given(scale), axis=axis, epsilon=epsilon)


@contrib("SkipSimplifiedLayerNormalization")
def skip_norm(
    b: FoldingBuilder, x: Input, skip: Input, scale: Input, bias: Input = None, *, epsilon: float = 1e-12
) -> Any:
    """The second and third results serve training."""
    total = b.add(given(x), given(skip))
    total = total if bias is None else b.add(total, bias)
    return b.rms_norm(total, given(scale), epsilon=epsilon), None, None, total


@contrib("RotaryEmbedding", in_float32=True)
def rotary_embedding(
    b: FoldingBuilder,
    x: Input,
    positions: Input,
    cos: Input,
    sin: Input,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Any:
    """One position is that of the first token."""
    x, positions, cos = given(x), given(positions), given(cos)
    if scale != 1:
        raise UnsupportedError(f"the scale is {scale}, and must be 1")
    if x.type.rank not in (3, 4) or cos.type.rank != 2 or not assume((width := 2 * shape_of(cos)[1]) > 0):
        raise ModelError(f"{x.type} cannot be rotated by the table {cos.type}")
    heads = x if x.type.rank == 4 else to_heads(b, x, num_heads or shape_of(x)[2] // width)
    if width != (rotary_embedding_dim or shape_of(heads)[3]):
        raise ModelError(f"the table {cos.type} does not hold an angle for each pair of elements that is rotated")
    if positions.type.rank < 2:
        positions = b.add(b.reshape(b.convert(positions, "int64"), shape=(1, 1)), b.positions(shape_of(heads)[2]))
    else:
        check_same(positions.shape, heads.shape[::2], f"the positions {positions.type} do not fit {x.type}")
    turned = rotated(b, heads, positions, cos, given(sin), interleaved)
    return turned if x.type.rank == 4 else to_tokens(b, turned)
