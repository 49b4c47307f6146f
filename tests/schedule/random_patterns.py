"""Kinds of program that growing stages one by one would never reach: scans, chains of stencils, softmaxes, experts.

Each function defines a tensor of a given shape in a `Program`, and returns its definition.
"""

import math

from tests.schedule.formulas import Reduction, apply, name


def constant(value, dtype):
    return apply("const", value, dtype)


def read(definition, *indices):
    return apply("read", name(definition.names[0]), *indices)


def scan(p, dims, dtype):
    """One or two states, whose cell may mix lanes, reduce, look back two steps, and have stages of its own."""
    rng, first = p.rng, p.rng.choice([1, 1, 1, 2])
    shapes = [dims, *[dims[: rng.randint(1, len(dims))]] * (rng.random() < 0.4)]
    inits = [p.source([first, *shape[1:]], dtype) for shape in shapes]
    states = [p.define(shape, [dtype], [64], is_private=True) for shape in shapes]
    cell, updates = [], []

    def earlier(axes):
        """An element of a state, or of a stage of the cell at this step."""
        tensor = rng.choice(states * 2 + cell)
        lag = rng.randint(1, first) if tensor in states else 0
        mixes = rng.random() < 0.15
        places = [
            (axes[n].value, dim, False)
            if n < len(axes) and axes[n].extent == dim and not mixes
            else p.fit(axes[1:], dim)
            for n, dim in enumerate(tensor.dims)
        ]
        return p.access(tensor.names[0], [(axes[0].value - lag, dims[0], False), *places[1:]], dtype)

    def step(shape):
        axes, reduction = p.axes(shape), None
        value = earlier(axes)
        if rng.random() < 0.25:
            steps = [*axes, *p.axes([size := rng.choice([*dims[1:], 3])], "k")]
            term = p.within(p.arithmetic("mul", earlier(steps), p.read(steps[1:], dtype), dtype), 64, dtype)
            reduction = Reduction("sum", [("k0", 0, size, size)], term.formula)
            value = p.arithmetic("add", value, term._replace(formula=name("r0"), bound=64 * p.most(size)), dtype)
        value = p.within(p.combine(value, p.number(axes, dtype, 0), axes, dtype), 64, dtype)
        cell.append(p.define(shape, [dtype], [64], body=[value.formula], reduction=reduction, is_private=True))
        return cell[-1]

    for shape in shapes:
        for _ in range(rng.choice([0, 0, 1])):
            step(shape)
        updates.append(step(shape))
    results = [
        p.define(shape, [dtype], [max(64, p.bounds[init.names[0]])], scan=(inits, updates, states, cell, n))
        for n, (shape, init) in enumerate(zip(shapes, inits))
    ]
    return results[0]


def following(p, dims, dtype):
    """Reads a scan at its own step, or at the last."""
    rng, axes = p.rng, p.axes(dims)
    if rng.random() < 0.3:
        steps = rng.choice([1, 2, 5, 7])
        return p.define(
            dims, [dtype], [math.inf], body=[read(scan(p, [steps, *dims], dtype), steps - 1, *[a.value for a in axes])]
        )
    order, ahead = rng.sample(axes, len(axes)), rng.choice([0, 0, 1, 2])
    source = scan(p, [order[0].extent + ahead, *(axis.extent for axis in order[1:])], dtype)
    near = [
        read(source, order[0].value + n, *(axis.value for axis in order[1:])) for n in (ahead, rng.randint(0, ahead))
    ]
    return p.define(dims, [dtype], [math.inf], body=[apply("max", *near)])


def stencil(p, dims, dtype, depth=2):
    """Its operand is larger than itself, or is clamped, or padded."""
    rng, axes = p.rng, p.axes(dims)
    edges = rng.choice(["valid", "valid", "clamped", "padded"]) if all(map(p.least, dims)) else "valid"
    halos = [rng.choice([0, 1, 2, 2]) for _ in dims]
    larger = [dim + halo * (edges == "valid") for dim, halo in zip(dims, halos)]
    source = stencil(p, larger, dtype, depth - 1) if depth and rng.random() < 0.85 else p.source(larger, dtype)

    def tap(offsets):
        at = [axis.value + offset - halo // 2 * (edges != "valid") for axis, offset, halo in zip(axes, offsets, halos)]
        at = [apply("min", apply("max", i, 0), dim - 1) if edges == "clamped" else i for i, dim in zip(at, dims)]
        return p.within(
            p.access(source.names[0], [(i, n, edges == "padded") for i, n in zip(at, larger)], dtype), 512, dtype
        )

    if rng.random() < 0.3:
        ranges = [(f"k{n}", 0, halo + 1, halo + 1) for n, halo in enumerate(halos)]
        term = tap([name(k) for k, *_ in ranges])
        bound = term.bound * math.prod(halo + 1 for halo in halos)
        return p.define(dims, [dtype], [bound], body=[name("r0")], reduction=Reduction("sum", ranges, term.formula))
    value = p.arithmetic("sub", tap([0] * len(dims)), tap(halos), dtype)
    value = p.arithmetic("add", value, tap([rng.randint(0, halo) for halo in halos]), dtype)
    return p.define(dims, [dtype], [value.bound], body=[value.formula])


def softmax(p, dims, dtype):
    """Scores lie so far apart that each weight is exactly 0 or 1."""
    rng, axes = p.rng, p.axes(dims)
    rank, keys = rng.randint(0, len(dims)), p.extent(min(40, 3000 // p.most(*dims)))
    rows, [key] = axes[:rank], p.axes([keys], "k")
    at, shape = [axis.value for axis in rows], dims[:rank]
    ranges, where = [("k0", 0, keys, keys)], True
    if rows and (chance := rng.random()) < 0.4:
        where = apply("le", key.value, rows[-1].value + 2) if chance < 0.2 else True
        ranges = ranges if chance < 0.2 else [("k0", 0, apply("min", rows[-1].value, keys), keys)]
    raw = p.within(p.number(p.axes([*shape, keys]), dtype, 0), 8, dtype)
    scores = p.define([*shape, keys], [dtype], [math.inf], body=[raw.formula * 200.0])
    reduction = Reduction("max", ranges, read(scores, *at, key.value), where)
    peak = p.define(shape, [dtype], [math.inf], body=[name("r0")], reduction=reduction)
    exponential = apply("exp", read(scores, *at, name(f"i{rank}")) - read(peak, *at))
    weight = read(p.define([*shape, keys], [dtype], [math.inf], body=[exponential], is_private=True), *at, key.value)
    total = p.define(
        shape, [dtype], [p.most(keys)], body=[name("r0")], reduction=Reduction("sum", ranges, weight, where)
    )
    value = p.within(p.read([*axes, key], dtype), 64, dtype)
    reduction = Reduction("sum", ranges, weight * value.formula, where)
    return p.define(
        dims, [dtype], [193 * p.most(keys)], body=[name("r0") * 3.0 + read(total, *at)], reduction=reduction
    )


def experts(p, dims, dtype):
    """Each row picks its weights."""
    rng, axes, count = p.rng, p.axes(dims), p.rng.randint(1, 4)
    *rows, column = rng.sample(axes, len(axes))
    [step] = p.axes([p.extent(min(20, 3000 // p.most(*dims)))], "k")
    picks = p.placeholder([axis.extent for axis in rows], rng.choice(["int32", "int64"]), (0, count - 1))
    weights = p.placeholder([count, step.extent, column.extent], dtype)
    right = read(weights, read(picks, *(axis.value for axis in rows)), step.value, column.value)
    term = p.within(p.read([*rows, step], dtype), 2, dtype).formula * right
    reduction = Reduction("sum", [("k0", 0, step.extent, step.extent)], term)
    return p.define(dims, [dtype], [10 * p.most(step.extent)], body=[name("r0")], reduction=reduction)
