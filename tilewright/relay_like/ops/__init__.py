"""The operators, by family. Importing a family registers it.

An operator's name and attributes are part of the stored graph format: add to them, but never change a meaning.
"""

from tilewright.relay_like.ops import (  # noqa: F401
    assertions,
    bands,
    bitwise,
    determinant,
    elementwise,
    indexing,
    integer_products,
    matmul,
    movement,
    normalization,
    packed_weights,
    quantized,
    quantized_softmax,
    randomness,
    recurrent,
    reductions,
    regions,
    scans,
    scatter,
    sizes,
    sorting,
    spreading,
    suppression,
    trees,
    windows,
)
