"""Decisions. A function that samples them while it schedules describes a whole space of schedules."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

# Picks one of the options, given the decision's name, the options and the default.
Sampler: TypeAlias = Callable[[str, tuple[Any, ...], Any], Any]


@dataclass(frozen=True)
class Decision:
    name: str
    options: tuple[Any, ...]
    value: Any


def take_defaults(name: str, options: tuple[Any, ...], default: Any) -> Any:
    return default


def following(preferred: Mapping[str, Any], otherwise: Sampler = take_defaults) -> Sampler:
    """A sampler that decides as `preferred` says, or as near to that as the options allow."""

    def sample(name: str, options: tuple[Any, ...], default: Any) -> Any:
        if name not in preferred:
            return otherwise(name, options, default)
        closest = nearest(options, preferred[name])
        return closest if distance(closest, preferred[name]) < math.inf else default

    return sample


def nearest(options: tuple[Any, ...], wish: Any) -> Any:
    return options[options.index(wish)] if wish in options else min(options, key=lambda each: distance(each, wish))


def distance(a: Any, b: Any) -> float:
    """How far apart two options are: by ratio for sizes, and infinitely for things of different kinds."""
    if a == b:
        return 0
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return sum(map(distance, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float) and min(a, b) >= 0:
        return abs(math.log((a + 0.5) / (b + 0.5)))
    return math.inf


@cache
def divisors(number: int) -> tuple[int, ...]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return tuple(sorted({*small, *(number // d for d in small)})) or (1,)


@cache
def tilings(extent: int, parts: int, max_innermost: int) -> tuple[tuple[int, ...], ...]:
    """Extents for `parts` nested loops that cover `extent`, outermost first.

    Inner ones divide what is left, or are powers of two, so that a prime extent has tiles too.
    """
    if parts == 1:
        return ((extent,),)
    sizes = sorted({*divisors(extent), *(1 << power for power in range(extent.bit_length()))})
    return tuple(
        (*outer, size)
        for size in sizes
        if size <= max_innermost
        for outer in tilings(-(-extent // size), parts - 1, extent)
    )
