"""The quantiser: a float ONNX model becomes one in int8 QDQ form, or one with integer weights. Start at `steps.py`."""

from tilewright.driver.quantize.result import LayerError, QuantizeResult
from tilewright.driver.quantize.steps import quantize

__all__ = ["LayerError", "QuantizeResult", "quantize"]
