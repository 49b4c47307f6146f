"""Expressions as users write them: Python operators, type promotion, and errors for what makes no sense."""

from __future__ import annotations

import numbers
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.errors import ExpressionError
from tilewright.te import nodes
from tilewright.te.index import ZERO, Index, Opaque, Var, as_index, maximum, minimum, span
from tilewright.te.nodes import INDEX_DTYPE, Call, Const, IndexValue, Node, call

Operand: TypeAlias = "Expr | Index | int | float | bool | np.generic"
Size: TypeAlias = "Expr | Index | int"

MAX_EXTENT = 1 << 48
# A reduction whose range comes from data is scheduled for the typical length, unless it is known to be this short.
TYPICAL_LENGTH, MAX_KNOWN_LENGTH = 32, 1 << 16
MAX_LOADED_END = 1 << 61  # The distance between two such ends does not overflow.


def _binary(op: str, *, swap: bool = False) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        return binary(op, other, self) if swap else binary(op, self, other)

    return method


class Expr:
    """A scalar in a tensor expression. It records arithmetic instead of doing it."""

    __slots__ = ("node",)
    __array_ufunc__ = None  # Makes `np.float32(2) * expr` call our operator.

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> str:
        return self.node.dtype

    def astype(self, dtype: Any) -> Expr:
        return Expr(nodes.cast(self.node, dtypes.dtype_name(dtype)))

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", swap=True)
    __mod__, __rmod__ = _binary("floormod"), _binary("floormod", swap=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swap=True)
    __and__, __rand__ = _binary("bit_and"), _binary("bit_and", swap=True)
    __or__, __ror__ = _binary("bit_or"), _binary("bit_or", swap=True)
    __xor__, __rxor__ = _binary("bit_xor"), _binary("bit_xor", swap=True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", swap=True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return binary("eq", self, other) if isinstance(other, _OPERANDS) else NotImplemented

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return binary("ne", self, other) if isinstance(other, _OPERANDS) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.node)

    def __neg__(self) -> Expr:
        if self.dtype == "bool":
            raise ExpressionError(f"-({self}): a bool has no negative; use ~ for logical not")
        return Expr(call("neg", self.node)) if dtypes.is_float(self.dtype) else 0 - self

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        if dtypes.is_float(self.dtype):
            return Expr(call("abs", self.node))
        return binary("max", self, -self) if dtypes.is_signed(self.dtype) else self

    def __invert__(self) -> Expr:
        if self.dtype == "bool":
            return Expr(call("not", self.node))
        return self ^ (dtypes.integer_range(self.dtype)[1] if self.dtype.startswith("uint") else -1)

    def __bool__(self) -> bool:
        if isinstance(self.node, Const):
            return bool(self.node.value)
        raise ExpressionError(
            f"Python cannot branch on `{self}`, whose value is known only when the kernel runs.\n"
            "  Use te.if_then_else for `if`, te.all and te.any for `and` and `or`, and te.max and te.min."
        )

    def __index__(self) -> int:
        if isinstance(self.node, Const) and dtypes.is_integer(self.dtype):
            return int(self.node.value)
        raise ExpressionError(f"`{self}` is used where Python needs a plain integer")

    def __repr__(self) -> str:
        return repr(self.node)


_OPERANDS = (Expr, Index, numbers.Real, np.generic)


class Unindexed(ABC):
    """A tensor, or a part of one, which explains itself when it is used as if it were one element."""

    @abstractmethod
    def refuse(self) -> NoReturn: ...

    def _operator(self, *_: Any) -> NoReturn:
        self.refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _operator
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = astype = _operator


class AxisVar(Var):
    """The variable of an axis. A reduction holds only variables, and this leads back to the user's axes."""

    __slots__ = ("axis",)
    axis: Axis


class Unbounded(Var):
    """The extent of a reduction axis whose range comes from data. It is a size that no kernel is given."""

    __slots__ = ()


def is_unbounded(size: Index) -> bool:
    return any(isinstance(var, Unbounded) for var in size.free)


class Axis(Expr):
    """One loop of a computation. In an expression it stands for the loop's value."""

    __slots__ = ("extent", "is_reduction", "length", "value", "var")

    def __init__(self, name: str, extent: Index, *, is_reduction: bool = False) -> None:
        var = AxisVar(name, extent)
        var.axis = self
        self.var: Var = var
        self.extent = extent
        self.is_reduction = is_reduction
        self.value = as_index(var)
        self.length = extent  # For a ragged reduction axis it depends on other axes, and the extent is its maximum.

    # An axis holds no node. The table of interned nodes would reach that node through `var.axis`, and never drop it.

    @property
    def node(self) -> Node:
        return nodes.index_value(self.value)

    @node.setter
    def node(self, node: Node) -> None:
        self.value = node.as_index()

    @property
    def condition(self) -> Node:
        """False where a ragged axis has already ended."""
        return nodes.TRUE if self.length == self.extent else nodes.holds(self.length - 1 - self.var)

    @property
    def name(self) -> str:
        return self.var.name

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return _AxisComparison("eq", self, other) if isinstance(other, Axis) else super().__eq__(other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return _AxisComparison("ne", self, other) if isinstance(other, Axis) else super().__ne__(other)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return self.name


class _AxisComparison(Expr):
    """`a == b` or `a != b` for two axes.

    Mostly Python asks only for its truth, to look an axis up in a list, so the node is made on demand.
    """

    __slots__ = ("_left", "_op", "_right")

    def __init__(self, op: str, left: Axis, right: Axis) -> None:
        self._op, self._left, self._right = op, left, right

    def __getattr__(self, name: str) -> Node:
        if name != "node":
            raise AttributeError(name)
        self.node = binary(self._op, self._left, self._right).node
        return self.node

    def __bool__(self) -> bool:
        return (self._left is self._right) == (self._op == "eq")


def var(name: str = "n", dtype: str = INDEX_DTYPE) -> Expr:
    """A size that is known only when the kernel is called. It is an int64 whichever integer `dtype` is named."""
    if not dtypes.is_integer(dtypes.dtype_name(dtype)):
        raise ExpressionError(f"te.var({name!r}) is a size, not a {dtype}; pass a scalar as te.placeholder((), dtype)")
    return Expr(nodes.index_value(as_index(Var(str(name)))))


def reduce_axis(dom: Sequence[Size], name: str = "k") -> Axis:
    """An axis to reduce over, from `dom[0]` up to but not including `dom[1]`. These may be other axes, or loaded."""
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise ExpressionError(f"reduce_axis {name}: the range is a pair (start, stop), not {dom!r}")
    start, stop = (to_index(end, f"the range of reduce_axis {name}") for end in dom)
    if (stop - start).opaque:
        start, stop = (end.replace(_saturated, lambda atom: atom.opaque) for end in (start, stop))
    length = stop - start
    reach = None if length.opaque else span(length, frozenset(v for v in length.free if not v.is_size))
    if length.hi < 0:
        raise ExpressionError(f"reduce_axis {name}: the range ({start}, {stop}) runs backwards")
    if reach:
        longest = reach[0] + reach[1]
    else:
        longest = as_index(
            int(length.hi) if length.hi <= MAX_KNOWN_LENGTH else Unbounded("unbounded", None, TYPICAL_LENGTH)
        )
    if longest != length:
        longest = maximum(longest, ZERO)  # The longest of no rows, such as `range(i) for i in range(0)`.
    axis = Axis(str(name), to_size(longest, f"reduce_axis {name}"), is_reduction=True)
    axis.value, axis.length = start + axis.var, length
    return axis


def _saturated(atom: Var | Opaque) -> Index:
    index = as_index(atom)
    match atom:
        case Opaque(value=Call("cast", (value,))) if value.dtype == "uint64":
            index = call("min", value, nodes.const(MAX_LOADED_END, "uint64")).as_index()
    return minimum(maximum(index, as_index(-MAX_LOADED_END)), as_index(MAX_LOADED_END))


def const(value: Any, dtype: Any = None) -> Expr:
    """A number of the given dtype: by default bool, int32 (int64 if it needs that) or float32."""
    if isinstance(value, Expr):
        return value if dtype is None else value.astype(dtype)
    if isinstance(value, Unindexed):
        value.refuse()
    if isinstance(value, np.generic):
        value, dtype = value.item(), value.dtype if dtype is None else dtype
    if not isinstance(value, int | float):
        raise ExpressionError(f"expected a number or an expression, got a {type(value).__name__}")
    if dtype is None:
        small = "int32" if -(1 << 31) <= value < 1 << 31 else "int64"
        dtype = "bool" if isinstance(value, bool) else small if isinstance(value, int) else "float32"
    return Expr(nodes.const(value, dtypes.dtype_name(dtype)))


def to_node(value: Operand) -> Node:
    return nodes.index_value(value) if isinstance(value, Index) else const(value).node


def to_index(value: Any, what: str) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return as_index(int(value))
    if isinstance(value, Expr) and dtypes.is_integer(value.dtype):
        return value.node.as_index()
    if hasattr(value, "as_index"):
        return as_index(value)
    found = f"`{value}`, a {value.dtype}" if isinstance(value, Expr) else repr(value)
    raise ExpressionError(f"{what} must be an integer, not {found}")


def to_size(value: Any, what: str) -> Index:
    if isinstance(value, float) and value.is_integer():  # TVM's tutorials write the shape (N / bn, K, bn).
        value = int(value)
    size = to_index(value, f"a size of {what}")
    if size.opaque or not all(v.is_size for v in size.free):
        raise ExpressionError(f"{what}: the size {size} may use only integers and te.var sizes")
    if size.hi < 0 or size.lo > MAX_EXTENT:
        raise ExpressionError(f"{what}: the size {size} is not between 0 and 2**48")
    return size


def from_index(index: Index) -> Any:
    """A size as users see it: an int, or an `Expr` if it is symbolic."""
    return index.const if index.value is not None else Expr(nodes.index_value(index))


def promote(*operands: Operand) -> list[Node]:
    """The operands in one dtype. A Python number takes the dtype of the others, if it is of their kind."""
    typed = [to_node(x).dtype for x in operands if type(x) not in (int, float, bool)]
    dtype = typed[0] if typed else to_node(operands[0]).dtype
    for other in typed[1:] if typed else [to_node(x).dtype for x in operands]:
        dtype = _common_dtype(dtype, other)
    for x in operands:
        if (type(x) is float and not dtypes.is_float(dtype)) or (type(x) is int and dtype == "bool"):
            dtype = to_node(x).dtype
    return [const(x, dtype).node if type(x) in (int, float, bool) else nodes.cast(to_node(x), dtype) for x in operands]


def _common_dtype(a: str, b: str) -> str:
    if a == b or "bool" in (a, b):
        return b if a == "bool" else a
    if dtypes.is_float(a) != dtypes.is_float(b):
        return a if dtypes.is_float(a) else b
    if dtypes.is_float(a):
        return "float32" if dtypes.BITS[a] == dtypes.BITS[b] else max(a, b, key=dtypes.BITS.__getitem__)
    common = np.promote_types(a, b).name
    if dtypes.is_float(common):
        raise ExpressionError(f"no integer dtype holds both {a} and {b}; convert one with .astype()")
    return common


_ON_INDICES: dict[str, Callable[[Index, Index], Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": minimum,
    "max": maximum,
}
_LOGICAL = {"bit_and": "and", "bit_or": "or", "bit_xor": "ne", "min": "and", "max": "or", "eq": "eq", "ne": "ne"}
_INTEGER_ONLY = frozenset({"bit_and", "bit_or", "bit_xor", "shl", "shr", "truncdiv"})


def binary(op: str, left: Operand, right: Operand) -> Expr:
    a, b = promote(left, right)
    if a.dtype == INDEX_DTYPE and isinstance(a, Const | IndexValue) and isinstance(b, Const | IndexValue):
        node = _on_indices(op, a.as_index(), b.as_index())
        if node is not None:
            return Expr(node)
    if a.dtype == "bool":
        if op in _LOGICAL:
            return Expr(call(_LOGICAL[op], a, b))
        if op not in nodes.COMPARISONS:
            raise ExpressionError(f"{op}({a}, {b}): there is no arithmetic on bools; convert with .astype()")
        a, b = nodes.cast(a, "uint8"), nodes.cast(b, "uint8")
    if dtypes.is_float(a.dtype):
        if op in _INTEGER_ONLY:
            raise ExpressionError(f"{op}({a}, {b}) takes integers, not {a.dtype}")
    elif op == "div":
        raise ExpressionError(f"({a}) / ({b}) divides integers: use //, te.truncdiv, or .astype('float32') first")
    if op == "pow" and isinstance(b, Const) and b.value in (1, 2, 3, 4):
        # Repeated multiplication is exact for integers, and for floats it vectorises where pow() does not.
        square = Expr(a) * Expr(a)
        return (Expr(a), square, square * Expr(a), square * square)[int(b.value) - 1]
    if op == "pow" and not dtypes.is_float(a.dtype):
        raise ExpressionError(f"({a}) ** ({b}): an integer's exponent is 1, 2, 3 or 4; convert to a float for others")
    return Expr(call(op, a, b))


def _on_indices(op: str, a: Index, b: Index) -> Node | None:
    """The operation in the index algebra, or None if it has no place there."""
    if op in ("lt", "le"):
        return nodes.holds(b - a - int(op == "lt"))
    if op in ("eq", "ne"):
        equal = call("and", nodes.holds(a - b), nodes.holds(b - a))
        return equal if op == "eq" else call("not", equal)
    result = None
    if op in _ON_INDICES:
        result = _ON_INDICES[op](a, b)
    elif op in ("shl", "shr") and b.value is not None and 0 <= b.const < 62:
        result = a * (1 << b.const) if op == "shl" else a // (1 << b.const)
    elif op in ("floordiv", "floormod") or (op in ("truncdiv", "truncmod") and a.lo >= 0):
        if b == 0:
            raise ExpressionError(f"({a}) is divided by zero")
        if b.lo >= 0 and not b.opaque and all(v.is_size for v in b.free):
            result = a // b if op.endswith("div") else a % b
    # The algebra knows nothing of overflow, so arithmetic that can wrap (a hash, say) stays outside it.
    if result is None or any(1 << 63 <= abs(bound) < float("inf") for bound in (result.lo, result.hi)):
        return None
    return nodes.index_value(result)
