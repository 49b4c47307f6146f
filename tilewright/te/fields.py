"""Small integers that share a word, as quantised weights do.

Consecutive fields go to consecutive bytes, and start again at the first byte when each has one. So a shift and a mask
of a whole vector of words leave four consecutive fields in the bytes of each lane, as dot product instructions want.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.te import nodes
from tilewright.te.expr import Expr, from_index
from tilewright.te.index import Index
from tilewright.te.nodes import Call, Node

WIDTHS = (2, 4, 8)
WORDS = ("int8", "uint8", "int32", "uint32")  # Their fields are signed if they are.


class Field(NamedTuple):
    word: Node
    bits: int

    @property
    def per_word(self) -> int:
        return dtypes.BITS[self.word.dtype] // self.bits


def _first_bit(position: Any, bits: int, dtype: str) -> Any:
    """Of the field at this position in a run of words."""
    nbytes = dtypes.itemsize(dtype)
    return position % nbytes * 8 + position // nbytes % (8 // bits) * bits


def field(word: Expr, position: Any, bits: int) -> Any:
    """As an int32. Where the position is unrolled, each shift is a constant."""
    value, start = word.astype("int32"), _first_bit(position, bits, word.dtype)
    if bits == dtypes.BITS[word.dtype]:
        return value
    if word.dtype.startswith("int"):
        return (value << _shift(32 - bits - start)) >> (32 - bits)
    return (value >> _shift(start)) & ((1 << bits) - 1)


def find_field(node: Node, position: Index) -> Field | None:
    """What `field` was given to make this node, if it has."""
    if isinstance(node, Call) and node.op == "cast" and node.args[0].dtype in WORDS[:2]:
        return Field(node.args[0], 8)
    words = [read for read in nodes.loads([node]) if read.dtype in WORDS]
    options = (Field(word, bits) for word in words for bits in WIDTHS)
    return next((x for x in options if field(Expr(x.word), from_index(position), x.bits).node is node), None)


def _shift(count: Any) -> Any:
    return count.astype("int32") if isinstance(count, Expr) else count
