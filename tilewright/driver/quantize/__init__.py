"""The quantiser: a float ONNX model and sample inputs become an int8 model in QDQ form. Start at `steps.py`."""

from tilewright.driver.quantize.result import LayerError, QuantizeResult
from tilewright.driver.quantize.steps import quantize

__all__ = ["LayerError", "QuantizeResult", "quantize"]
