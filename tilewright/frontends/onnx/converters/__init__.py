"""What each ONNX operator means in the graph's vocabulary, by family. Importing a family registers it.

Where a list moved from an attribute to an input in some opset, one converter takes both. The schema has already
ruled out the one that the model's opset lacks.
"""

from tilewright.frontends.onnx.converters import (
    activations,
    arithmetic,
    constants,
    control_flow,
    decoder_contrib,
    indexing,
    ngrams,
    normalization,
    packed,
    quantization,
    quantized_contrib,
    recurrent,
    reductions,
    resizing,
    sampling,
    scans,
    scatters,
    selection,
    sequences,
    shapes,
    signals,
    spreading,
    weight_only,
    windows,
)

__all__ = [
    "activations",
    "arithmetic",
    "constants",
    "control_flow",
    "decoder_contrib",
    "indexing",
    "ngrams",
    "normalization",
    "packed",
    "quantization",
    "quantized_contrib",
    "recurrent",
    "reductions",
    "resizing",
    "sampling",
    "scans",
    "scatters",
    "selection",
    "sequences",
    "shapes",
    "signals",
    "spreading",
    "weight_only",
    "windows",
]
