"""The operators, by family. Importing a family registers it.

An operator's name and attributes are part of the stored graph format: add to them, but never change a meaning.
"""

from tilewright.relay_like.ops import elementwise, indexing, matmul, movement, normalization, reductions, windows

__all__ = ["elementwise", "indexing", "matmul", "movement", "normalization", "reductions", "windows"]
