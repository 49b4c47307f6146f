"""The converters, by family. Importing a family registers it."""

from tilewright.frontends.tflite.converters import (
    activations,
    arithmetic,
    indexing,
    products,
    quantization,
    recurrent,
    reductions,
    resizing,
    shapes,
    signals,
    tabulated,
    windows,
)

__all__ = [
    "activations",
    "arithmetic",
    "indexing",
    "products",
    "quantization",
    "recurrent",
    "reductions",
    "resizing",
    "shapes",
    "signals",
    "tabulated",
    "windows",
]
