"""Random programs of several stages, grown from the outputs backwards: a way of reading decides what is read.

All values are whole numbers, and each carries a bound that keeps float arithmetic exact. So every order of
summation gives the same result, and results are compared for equality.
"""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

from tests.schedule import random_patterns
from tests.schedule.formulas import Definition, Formula, Reduction, apply, name, size_at, to_arrays, to_tensors
from tests.schedule.random_patterns import constant

EXTENTS = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 11, 12, 13, 16, 17, 24, 31, 32, 37, 48, 67, 130]
DTYPES = (
    ["float32"] * 9 + ["int32"] * 3 + ["float64", "float16", "bfloat16", "int8", "uint8", "int16", "uint32", "int64"]
)
MAX_POINTS = 6000  # Of one stage's loops.
MAX_ELEMENTS = 40000


class Axis(NamedTuple):
    value: Formula
    extent: Formula | int


class Number(NamedTuple):
    formula: Formula
    bound: float


class Program:
    """`sizes` holds the values of the symbolic integers for each run of the one kernel."""

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(f"program {seed}")
        rng = self.rng
        symbols = ["n", "m"][: rng.choice([0, 0, 0, 0, 0, 1, 1, 2])]
        self.sizes = [
            {symbol: rng.choice([0, 1, 2, 3, 5, 7, 8, 9, 16, 19]) for symbol in symbols}
            for _ in range(1 + len(symbols))
        ]
        self.definitions, self.bounds = [], {}
        self.serials = itertools.count()
        self.stages_left = rng.choice([1, 1, 2, 2, 2, 3, 3, 4, 5])
        dtype = rng.choice(DTYPES)
        self.patterns_left = rng.random() < 0.45
        self.outputs = list(self.stage(self.shape(), dtype).names)
        if rng.random() < 0.12:
            self.outputs += self.stage(self.shape(), dtype).names
        if rng.random() < 0.08:
            self.outputs += [each for each in rng.choice(self.computed()).names if each not in self.outputs]
        self.inputs = [definition.names[0] for definition in self.definitions if definition.values]

    def __str__(self):
        return "\n".join(map(str, [*self.definitions, f"outputs {self.outputs}, sizes {self.sizes}"]))

    def tensors(self):
        """Newly built expressions, by name."""
        return to_tensors(self.definitions, self.sizes[0])

    def arrays(self, sizes):
        return to_arrays(self.definitions, sizes, np.random.default_rng(self.seed))

    def computed(self):
        return [each for each in self.definitions if (each.body or each.scan) and not each.is_private]

    # Shapes.

    def least(self, dim):
        return min(size_at(dim, sizes) for sizes in self.sizes)

    def most(self, *dims):
        return math.prod(max(1, *[size_at(dim, sizes) for sizes in self.sizes]) for dim in dims)

    def extent(self, room):
        rng = self.rng
        if self.sizes[0] and rng.random() < 0.45:
            symbol = name(rng.choice(list(self.sizes[0])))
            dim = rng.choice([symbol, symbol, symbol, symbol + 1, symbol * 2])
            if self.most(dim) <= room:
                return dim
        return 0 if rng.random() < 0.008 else rng.choice([n for n in EXTENTS if n <= max(room, 1)])

    def shape(self):
        rank, dims = self.rng.choice([0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 4, self.rng.randint(5, 8)]), []
        for _ in range(rank):
            dims.append(self.extent(3 if rank > 4 else 700 // self.most(*dims)))
        self.rng.shuffle(dims)
        return dims

    # Tensors.

    def define(self, dims, dtypes, bounds, **details):
        definition = Definition([f"T{next(self.serials)}" for _ in dtypes], dims, dtypes, **details)
        self.definitions.append(definition)
        self.bounds.update(zip(definition.names, bounds))
        return definition

    def placeholder(self, dims, dtype, values=None):
        values = values or (0 if dtype.startswith("uint") else -5, 5)
        return self.define(dims, [dtype], [values[1]], values=values)

    def source(self, dims, dtype):
        computed = self.stages_left > 0 and self.most(*dims) <= MAX_POINTS and self.rng.random() < 0.75
        return self.stage(dims, dtype) if computed else self.placeholder(dims, dtype)

    @staticmethod
    def axes(dims, letter="i"):
        return [Axis(name(f"{letter}{n}"), dim) for n, dim in enumerate(dims)]

    def stage(self, dims, dtype):
        rng = self.rng
        self.stages_left -= 1
        if self.patterns_left and 1 <= len(dims) <= 3 and self.most(*dims) <= 700 and rng.random() < 0.8:
            self.patterns_left, self.stages_left = False, min(self.stages_left, 1)
            patterns = [random_patterns.scan, random_patterns.following, *[random_patterns.stencil] * 2]
            patterns += [random_patterns.experts] * (len(dims) > 1)
            return rng.choice(patterns + [random_patterns.softmax] * 3 * (dtype == "float32"))(self, dims, dtype)
        axes = self.axes(dims)
        if rng.random() < 0.5:
            reduction, results = None, [self.number(axes, dtype, rng.choice([0, 0, 1, 1, 1, 2]))]
        else:
            reduction, bound = self.reduction(axes, dtype)
            results = [Number(name("r0"), bound)]
            if rng.random() < 0.35:
                results = [self.combine(results[0], self.number(axes, dtype, 0), axes, dtype)]
        dtypes = [dtype]
        if reduction and reduction.kind == "argmax":
            results, dtypes = [*results, Number(name("r1"), math.inf)], [dtype, "int32"]
        elif rng.random() < 0.08:
            results, dtypes = (
                [*results, self.combine(results[0], self.number(axes, dtype, 0), axes, dtype)],
                [dtype] * 2,
            )
        body, bounds = zip(*results)
        return self.define(dims, dtypes, bounds, body=list(body), reduction=reduction)

    def reduction(self, spatial, dtype):
        rng, ranges, axes = self.rng, [], list(spatial)
        for n in range(rng.choice([1, 1, 1, 2, 2, 3])):
            room = min(MAX_POINTS // self.most(*[axis.extent for axis in axes]), 130 if n == 0 else 7)
            size = self.extent(room)
            options = [(0, size, size)] * 8 + [(2, size + 2, size + 2)]
            for i, dim in spatial:
                if self.most(dim) <= room:
                    options += [rng.choice([(0, i + 1, dim), (i, dim, dim), (0, i, dim), (i, i + 3, dim + 2)])]
            if isinstance(size, int) and rng.random() < 0.12:
                options = [(*self.loaded_range(spatial, size), size)]
            ranges.append((f"k{n}", *rng.choice(options)))
            axes.append(Axis(name(f"k{n}"), ranges[-1][-1]))
        kind = rng.choice(["sum"] * 7 + ["max", "max", "min", "prod", "argmax"])
        where = self.condition(axes, dtype) if rng.random() < 0.15 else True
        count = self.most(*[limit for *_, limit in ranges])
        if kind == "sum" and rng.random() < 0.5:
            source = self.arithmetic("mul", self.read(axes, dtype), self.read(axes, dtype), dtype)
        else:
            source = self.number(axes, dtype, rng.choice([0, 0, 1]))
        if kind == "prod":
            source = Number(self.odd(source, dtype), 1)
        elif kind == "sum":
            source = self.within(source, exact_limit(dtype) / count, dtype)
        bound = {"sum": source.bound * count, "prod": 1}.get(kind, math.inf)
        if (
            kind in ("max", "min")
            and where is True
            and all(r[1] == 0 and r[2] == r[3] and self.least(r[3]) for r in ranges)
        ):
            bound = source.bound  # There is a first term, so the infinite identity never shows.
        return Reduction(kind, ranges, source.formula, where), bound

    def loaded_range(self, spatial, size):
        """Its ends come from a table, in any order, so some ranges are empty."""
        rng, axes = self.rng, self.rng.sample(spatial, min(len(spatial), self.rng.choice([1, 1, 2])))
        table = self.placeholder(
            [*(axis.extent for axis in axes), 2], rng.choice(["int32", "int64", "uint8"]), (0, size)
        )
        start, stop = (apply("read", name(table.names[0]), *(axis.value for axis in axes), n) for n in (0, 1))
        return rng.choice([0, start, start]), stop

    @staticmethod
    def odd(number, dtype):
        """Factors whose product neither overflows a float nor wraps an integer to zero."""
        if "float" not in dtype:
            return number.formula * 2 + 1
        negative = apply("lt", number.formula, constant(0, dtype))
        return apply("select", negative, constant(-1, dtype), constant(1, dtype))

    # Values.

    def number(self, axes, dtype, depth):
        rng = self.rng
        if depth:
            return self.combine(self.number(axes, dtype, depth - 1), self.number(axes, dtype, 0), axes, dtype)
        chance = rng.random()
        if chance < 0.04:
            return Number(constant(3, dtype), 3)
        if chance < 0.09 and axes:
            return Number(apply("cast", (rng.choice(axes).value * 3 + rng.choice(axes).value) % 50, dtype), 50)
        if chance < 0.12:
            return Number(apply("cast", self.condition(axes, dtype), dtype), 1)
        if chance < 0.2:
            other = rng.choice(DTYPES)
            return self.convert(self.read(axes, other), other, dtype)
        return self.read(axes, dtype)

    def convert(self, number, source, dtype):
        if source == dtype:
            return number
        small = self.within(number, 100, source) if "float" in source else Number(number.formula % 23, 23)
        formula = apply("abs", small.formula) if dtype.startswith("uint") else small.formula
        return Number(apply("cast", formula, dtype), small.bound)

    def combine(self, a, b, axes, dtype):
        op = self.rng.choice(["add", "add", "sub", "mul", "mul", "min", "max", "select"])
        if op == "select":
            return Number(apply(op, self.condition(axes, dtype), a.formula, b.formula), max(a.bound, b.bound))
        return self.arithmetic(op, a, b, dtype)

    def arithmetic(self, op, a, b, dtype):
        room = math.sqrt(exact_limit(dtype)) if op == "mul" else exact_limit(dtype) / 2
        a, b = self.within(a, room, dtype), self.within(b, room, dtype)
        return Number(apply(op, a.formula, b.formula), a.bound * b.bound if op == "mul" else a.bound + b.bound)

    @staticmethod
    def within(number, room, dtype):
        """Integers may wrap, since that is exact too."""
        if number.bound <= room or "float" not in dtype:
            return number
        edge = min(int(room), 64)
        return Number(apply("min", apply("max", number.formula, constant(-edge, dtype)), constant(edge, dtype)), edge)

    def condition(self, axes, dtype):
        rng = self.rng
        if rng.random() < 0.12:
            return apply(rng.choice(["all", "any"]), self.condition(axes, dtype), self.condition(axes, dtype))
        if not axes or rng.random() < 0.35:
            return apply(rng.choice(["lt", "le", "ne"]), self.read(axes, dtype).formula, constant(1, dtype))
        i, j = rng.choice(axes).value, rng.choice(axes).value
        sides = rng.choice([(i, j), (i % 3, 1), (i + j, rng.randint(1, 9)), (rng.randint(1, 5), i), (i // 2, j)])
        return apply(rng.choice(["lt", "le", "eq", "ne"]), *sides)

    # Reads.

    def read(self, axes, dtype):
        rng = self.rng
        known = [(each, d) for d in self.definitions for each, kind in zip(d.names, d.dtypes) if kind == dtype]
        known = [(each, d) for each, d in known if not d.is_private]
        known += [(each, d) for each, d in known if not d.values] * 3
        if known and rng.random() < 0.3:
            tensor, definition = rng.choice(known)
            places = [self.fit(axes, dim) for dim in definition.dims]
        else:
            places = self.places(axes)
            dims = [dim for _, dim, _ in places]
            definition = self.source(dims, dtype)
            tensor = definition.names[0]
            if len(definition.names) > 1 and rng.random() < 0.6:
                second = self.access(definition.names[1], places, definition.dtypes[1])
                second = self.convert(second, definition.dtypes[1], dtype)
                return self.arithmetic("add", self.access(tensor, places, dtype), second, dtype)
            if dims and rng.random() < 0.12 and not any(str(index).startswith("read") for index, _, _ in places):
                shifted = [(index + rng.choice([-2, -1, 0, 1, 3]), dim, True) for index, dim, _ in places]
                return self.arithmetic("sub", *[self.access(tensor, at, dtype) for at in (places, shifted)], dtype)
        return self.access(tensor, places, dtype)

    def access(self, tensor, places, dtype):
        """Each place is an index, the size of its dimension, and whether the index may fall outside that."""
        formula, inside = apply("read", name(tensor), *[index for index, _, _ in places]), True
        for index, dim, strays in places:
            if strays:
                inside = apply("all", inside, apply("all", apply("le", 0, index), apply("lt", index, dim)))
        if inside is not True:
            formula = apply("select", inside, formula, constant(self.rng.choice([0, 0, 1]), dtype))
        return Number(formula, max(self.bounds[tensor], 1))

    def fit(self, axes, dim):
        """A place in a dimension that exists already."""
        rng = self.rng
        if (same := [axis for axis in axes if axis.extent == dim]) and rng.random() < 0.8:
            return rng.choice(same).value, dim, False
        index = (rng.choice(axes).value * rng.choice([1, 1, 2]) if axes else 0) + rng.randint(-1, 2)
        if self.least(dim) == 0 or rng.random() < 0.4:
            return index, dim, True
        return rng.choice([index % dim, apply("max", 0, apply("min", index, dim - 1))]), dim, False

    def places(self, axes):
        """Places in a tensor that is yet to be made, and so can have any shape."""
        rng, places = self.rng, []
        unused = [axis for axis in axes if rng.random() < 0.85]
        if rng.random() < 0.35:
            rng.shuffle(unused)
        plain = rng.random() < 0.4
        while unused:
            i, n = unused.pop(0)
            more = [(i, n, False)]
            if not plain and rng.random() < 0.55:
                more = self.joint(i, n, *unused.pop()) if unused and rng.random() < 0.55 else self.single(i, n, axes)
            places += more
        if self.most(*[dim for _, dim, _ in places]) > MAX_ELEMENTS or len(places) > 8:
            return [(i, n, False) for i, n in axes[:2]]
        return places

    def single(self, i, n, axes):
        rng = self.rng
        c = rng.choice([2, 2, 3, 4, 5, 8])
        match rng.choice(
            ["stride", "shift", "pad", "reverse", "block", "repeat", "cycle", "diagonal", "fixed", "gather"]
        ):
            case "stride":
                return [(i * c + 1, n * c, False)]
            case "shift":
                return [(i + c, n + c, False)]
            case "pad":
                return [(i - rng.randint(0, 2), n if isinstance(n, Formula) else max(n - c, 1), True)]
            case "reverse":
                return [(n - 1 - i, n, False)]
            case "block":
                return rng.sample([(i // c, (n + c - 1) // c, False), (i % c, c, False)], 2)
            case "repeat":
                return [(i // c, (n + c - 1) // c, False)]
            case "cycle":
                return [((i + 1) % c, c, False)]
            case "diagonal":
                return [(i, n, False)] * 2
            case "fixed":
                return [(rng.randrange(c), c, False), (i, n, False)]
        if rng.random() < 0.5:
            table = self.placeholder([n], rng.choice(["int32", "int64", "uint8"]), (0, c + 2))
            return [(apply("read", name(table.names[0]), i), c + 3, False)]
        index = self.read([axis for axis in axes if axis.value == i or rng.random() < 0.3], "int32").formula
        return [
            rng.choice(
                [(index % c, c, False), (index, c, True), (apply("min", apply("max", index, 0), c), c + 1, False)]
            )
        ]

    def joint(self, i, n, j, m):
        rng = self.rng
        stride, dilation, c = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2]), rng.choice([2, 3, 4, 6, 7])
        window = i * stride + j * dilation
        reach = (n - 1) * stride + (m - 1) * dilation + 1
        match rng.choice(["window", "window", "padded window", "flatten", "reshape"]):
            case "window":
                return [(window, reach if self.least(n * m) else n * stride + m * dilation, False)]
            case "padded window":
                return [(window - rng.randint(1, 2), n * stride, True)]
            case "flatten":
                return [(i * m + j, n * m, False)]
        if self.least(n) and rng.random() < 0.4:
            return [((i * m + j) // n, m, False), ((i * m + j) % n, n, False)]
        return [((i * m + j) // c, (n * m + c - 1) // c, False), ((i * m + j) % c, c, False)]


def exact_limit(dtype):
    """Sums are exact in float32 up to here. A 16-bit float rounds alike everywhere, but must not overflow."""
    return 2**14 if dtype == "float16" else 2**23
