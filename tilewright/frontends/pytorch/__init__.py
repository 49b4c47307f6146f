"""The PyTorch importer. The table and the converters need no torch; `model.py` and what it uses import it."""

from tilewright.frontends.pytorch import converters as converters
from tilewright.frontends.pytorch.table import CONVERTERS, is_supported, torch_converter

__all__ = ["CONVERTERS", "is_supported", "torch_converter"]
