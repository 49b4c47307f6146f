"""The converters, by family. Importing a family registers it."""

from tilewright.frontends.stablehlo.converters import (
    arithmetic,
    bits,
    control_flow,
    convolutions,
    indexing,
    products,
    reductions,
    shapes,
    sorting,
    windows,
)

__all__ = [
    "arithmetic",
    "bits",
    "control_flow",
    "convolutions",
    "indexing",
    "products",
    "reductions",
    "shapes",
    "sorting",
    "windows",
]
