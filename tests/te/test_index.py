"""The index algebra against Python's own integers, at every point of small domains."""

import itertools
import operator
import random

import pytest

from tilewright.te.index import Var, as_index, is_nonnegative, maximum, minimum, span

PYTHON = {"//": operator.floordiv, "%": operator.mod, "min": min, "max": max}


def value(index, point):
    return index.evaluate(point.__getitem__, PYTHON)


def random_index(rng, variables, sizes, depth):
    """An index, and a plain function of a point that should agree with it."""
    if depth == 0:
        if rng.random() < 0.2:
            number = rng.randint(-9, 20)
            return as_index(number), lambda point: number
        var = rng.choice(variables + sizes)
        return as_index(var), lambda point: point[var]
    a, f = random_index(rng, variables, sizes, depth - 1)
    kind = rng.choice(["+", "+", "-", "*", "*", "//", "//", "%", "%", "min", "max", "rejoin", "product"])
    if kind in ("*", "//", "%", "rejoin"):
        number = rng.choice([1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 20])
        b, g = as_index(number), lambda point: number
        if sizes and rng.random() < 0.4:
            size, extra = rng.choice(sizes), rng.choice([0, 0, 1])
            b, g = as_index(size) * number + extra, lambda point: point[size] * number + extra
    else:
        b, g = random_index(rng, variables, sizes, rng.randrange(depth))
    if kind == "rejoin":
        return a // b * b * 3 + a % b * 3, lambda point: 3 * f(point)
    plain = {"+": operator.add, "-": operator.sub, "*": operator.mul, "product": operator.mul, **PYTHON}[kind]
    return {"min": minimum, "max": maximum}.get(kind, plain)(a, b), lambda point: plain(f(point), g(point))


def cases(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        sizes = [Var("n"), Var("m")] if seed % 3 == 0 else []
        variables = [Var(name, rng.choice([1, 2, 3, 4, 6, 7, *sizes, *sizes])) for name in "ijk"]
        index, reference = random_index(rng, variables, sizes, rng.randint(1, 5))
        points = []
        for values in itertools.product([1, 3], [2, 4]) if sizes else [()]:
            bound = dict(zip(sizes, values))
            ranges = [range(value(var.extent, bound)) for var in variables]
            points += [bound | dict(zip(variables, at)) for at in itertools.product(*ranges)]
        yield rng, variables, index, reference, points


SEEDS = [range(1500), pytest.param(range(1500, 30000), marks=pytest.mark.full)]


@pytest.mark.parametrize("seeds", SEEDS)
def test_simplified_indices_keep_their_values_and_bounds(seeds):
    for _, _, index, reference, points in cases(seeds):
        expected = [reference(point) for point in points]
        assert [value(index, point) for point in points] == expected, index
        assert index.lo <= min(expected) and max(expected) <= index.hi, index
        assert not is_nonnegative(index) or min(expected) >= 0, index


@pytest.mark.parametrize("seeds", SEEDS)
def test_spans_cover_every_value(seeds):
    for rng, variables, index, reference, points in cases(seeds):
        varying = frozenset(rng.sample(variables, rng.randint(1, 3)))
        if found := span(index, varying):
            start, width = found
            assert varying.isdisjoint(start.free) and all(var.is_size for var in width.free)
            assert all(0 <= reference(p) - value(start, p) <= value(width, p) for p in points), index


def test_strides_and_substitution_agree_with_the_values():
    for _, (i, j, _), index, reference, points in cases(range(800)):
        if (stride := index.stride(i)) is not None:
            assert all(reference(p) - reference(p | {i: 0}) == p[i] * value(stride, p) for p in points), index
        wrapped = index.substitute({i: (as_index(j) + 1) % i.extent})
        assert all(value(wrapped, p) == reference(p | {i: (p[j] + 1) % value(i.extent, p)}) for p in points), index


def test_the_forms_that_schedules_rely_on():
    n = Var("n")
    i, j, k, f = (as_index(Var(*spec)) for spec in [("i", 9), ("j", 16), ("k", n), ("f", 1000)])
    assert (i * 16 + j) // 16 == i and (i * 16 + j) % 16 == j
    assert (i * 16 + j) // 64 == i // 4 and (i * 16 + j) % 64 == i % 4 * 16 + j
    assert (i * n + k) // n == i and (i * n + k) % n == k
    assert f // 12 * 12 + f // 4 % 3 * 4 + f % 4 == f
    assert f // n * n + f % n == f
    assert str(i * 16 + j - 3) == "i * 16 + j - 3"


def test_a_modulo_is_not_dropped_under_a_division():
    i = Var("i", 40)
    assert value(as_index(i) % 20 // 2 * 2 % 4, {i: 1}) == 0
