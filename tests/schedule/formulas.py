"""Programs as plain data, with two readings that share no arithmetic: as tensor expressions, and in NumPy."""

import operator
from dataclasses import dataclass, field

import ml_dtypes  # noqa: F401  (It teaches NumPy the name "bfloat16".)
import numpy as np

from tilewright import te

NO_POSITION = 2**31 - 1  # The argmax of nothing.


@dataclass(frozen=True)
class Formula:
    op: str
    args: tuple

    def __repr__(self):
        return self.args[0] if self.op == "name" else f"{self.op}({', '.join(map(repr, self.args))})"


def apply(op, *args):
    """Integers are folded at once, so a size is a `Formula` only if it is symbolic."""
    return _OPERATORS[op](*args) if op in _OPERATORS and all(type(x) is int for x in args) else Formula(op, args)


def name(text):
    return Formula("name", (text,))


_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod")
_OPERATORS = {op: getattr(operator, op) for op in (*_ARITHMETIC, "lt", "le", "eq", "ne", "xor", "abs")}
for _op in _ARITHMETIC:
    setattr(Formula, f"__{_op}__", lambda a, b, op=_op: apply(op, a, b))
    setattr(Formula, f"__r{_op}__", lambda b, a, op=_op: apply(op, a, b))


@dataclass
class Reduction:
    """Each range is (name, start, stop, a size above every stop). The results are called r0 and, for argmax, r1."""

    kind: str
    ranges: list
    source: Formula
    where: Formula | bool = True


@dataclass(eq=False)
class Definition:
    """Tensors of one shape, whose axes are called i0, i1 and so on. Without a body it is one input."""

    names: list
    dims: list
    dtypes: list
    body: list = field(default_factory=list)
    reduction: Reduction | None = None
    values: tuple = ()  # An input holds whole numbers in this range.
    is_private: bool = False  # Only the stages that it was made for read it.
    scan: tuple = ()  # The definitions of its inits, updates, states and whole cell, and which of the states it is.


def interpret(formula, functions, names):
    if not isinstance(formula, Formula):
        return formula
    if formula.op == "name":
        return names[formula.args[0]]
    function = functions.get(formula.op) or _OPERATORS[formula.op]
    return function(*[interpret(arg, functions, names) for arg in formula.args])


# As tensor expressions.

_TE = {
    "read": lambda tensor, *indices: tensor[indices],
    "const": te.const,
    "cast": te.cast,
    "exp": te.exp,
    "min": te.min,
    "max": te.max,
    "select": te.if_then_else,
    "all": te.all,
    "any": te.any,
}


def _first_largest(x, y):
    wins = te.any(y[0] > x[0], te.all(y[0] == x[0], y[1] < x[1]))
    return te.if_then_else(wins, y[0], x[0]), te.if_then_else(wins, y[1], x[1])


argmax = te.comm_reducer(_first_largest, lambda value, position: (te.min_value(value), NO_POSITION), "argmax")


def to_tensors(definitions, symbols):
    """Every tensor and size, by name."""
    names = {symbol: te.var(symbol) for symbol in symbols}
    for definition in definitions:
        shape = [interpret(dim, _TE, names) for dim in definition.dims]
        if definition.scan:
            *parts, _, position = definition.scan
            if position == 0:
                scanned = te.scan(
                    *([names[each.names[0]] for each in part] for part in parts), name=definition.names[0]
                )
            tensors = [scanned[position]]
        elif definition.body:
            tensors = te.compute(shape, _element_function(definition, names), definition.names[0])
        else:
            tensors = [te.placeholder(shape, definition.dtypes[0], definition.names[0])]
        names.update(zip(definition.names, tensors))
    return names


def _element_function(definition, tensors):
    def element(*indices):
        names = tensors | {f"i{n}": index for n, index in enumerate(indices)}
        if reduction := definition.reduction:
            axes = {
                k: te.reduce_axis([interpret(end, _TE, names) for end in ends], k) for k, *ends, _ in reduction.ranges
            }
            source, where = (interpret(part, _TE, names | axes) for part in (reduction.source, reduction.where))
            if reduction.kind == "argmax":
                names["r0"], names["r1"] = argmax(
                    (source, axes["k0"].astype("int32")), list(axes.values()), where=where
                )
            else:
                names["r0"] = getattr(te, reduction.kind)(source, axis=list(axes.values()), where=where)
        return [interpret(formula, _TE, names) for formula in definition.body]

    return element


# In NumPy. Both sides of a select are computed, so a read must survive any index.


def _read(array, *indices):
    if array.size == 0:
        return np.zeros((), array.dtype)
    return array[tuple(np.clip(index, 0, size - 1) for index, size in zip(indices, array.shape))]


_NUMPY = {
    "read": _read,
    "const": np.array,
    "cast": lambda x, dtype: np.asarray(x).astype(dtype),
    "min": np.minimum,
    "max": np.maximum,
    "exp": np.exp,
    "select": np.where,
    "all": np.logical_and,
    "any": np.logical_or,
}


def size_at(dim, sizes):
    return int(interpret(dim, _NUMPY, sizes))


def to_arrays(definitions, sizes, generator):
    """Random inputs and all that follows from them, by name."""
    names = dict(sizes)
    for definition in definitions:
        shape = [size_at(dim, sizes) for dim in definition.dims]
        if definition.scan:
            names[definition.names[0]] = _scan(*definition.scan, names)
        elif definition.body:
            _compute(definition, names)
        else:
            values = generator.integers(*(definition.values or (0, 0)), shape, endpoint=True)
            names[definition.names[0]] = np.array(values, definition.dtypes[0])
    return names


def _compute(definition, names):
    shape = [size_at(dim, names) for dim in definition.dims]
    local = names | {f"i{n}": index for n, index in enumerate(np.indices(shape, sparse=True))}
    with np.errstate(all="ignore"):
        if definition.reduction:
            local.update(zip(("r0", "r1"), _reduce(definition.reduction, shape, local)))
        values = [np.broadcast_to(interpret(formula, _NUMPY, local), shape) for formula in definition.body]
    names.update({key: np.array(v, dtype) for key, v, dtype in zip(definition.names, values, definition.dtypes)})


def _scan(inits, updates, states, cell, position, names):
    """Each step computes the cell for all steps, and keeps its own."""
    for t in range(len(names[states[0].names[0]]) * (position == 0)):
        is_first = t < inits[0].dims[0]
        for definition in () if is_first else cell:
            _compute(definition, names)
        for state, source in zip(states, inits if is_first else updates):
            names[state.names[0]][t] = names[source.names[0]][t]
    return names[states[position].names[0]]


def _reduce(reduction, shape, names):
    full = [size_at(limit, names) for *_, limit in reduction.ranges] + shape
    names = names | {k: index for (k, *_), index in zip(reduction.ranges, np.indices(full, sparse=True))}
    live = np.broadcast_to(interpret(reduction.where, _NUMPY, names), full)
    for k, start, stop, _ in reduction.ranges:
        live = live & (interpret(start, _NUMPY, names) <= names[k]) & (names[k] < interpret(stop, _NUMPY, names))
    source = np.broadcast_to(interpret(reduction.source, _NUMPY, names), full)
    dtype, axes = source.dtype, tuple(range(len(reduction.ranges)))
    if "float" in dtype.name:
        source, lowest, highest = source.astype(np.float64), -np.inf, np.inf
    else:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    ufunc, identity = {"sum": (np.add, 0), "prod": (np.multiply, 1), "min": (np.minimum, highest)}.get(
        reduction.kind, (np.maximum, lowest)
    )
    result = ufunc.reduce(source, axes, source.dtype, initial=identity, where=live)
    positions = np.where(live & (source == result), names["k0"], NO_POSITION)
    return np.asarray(result).astype(dtype), positions.min(axes, initial=NO_POSITION).astype(np.int32)
