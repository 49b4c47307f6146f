"""The PyTorch importer. The table and the converters need no torch; `model.py` and what it uses import it."""

from tilewright.frontends.pytorch import converters as converters
from tilewright.frontends.pytorch.table import CONVERTERS, converter, is_supported

torch_converter = converter  # Its public name.

__all__ = ["CONVERTERS", "converter", "is_supported", "torch_converter"]
