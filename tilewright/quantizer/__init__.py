"""The quantiser: a float model becomes one in int8, or one with integer weights. Start at `steps.py`."""

from tilewright.quantizer.result import LayerError, QuantizeResult
from tilewright.quantizer.steps import quantize

__all__ = ["LayerError", "QuantizeResult", "quantize"]
