"""The ONNX importer."""

from tilewright.frontends.onnx import converters as converters
from tilewright.frontends.onnx.model import OnnxModel
from tilewright.frontends.onnx.table import onnx_converter

__all__ = ["OnnxModel", "onnx_converter"]
