"""The ONNX importer."""

from tilewright.frontends.onnx import converters as converters
from tilewright.frontends.onnx.model import OnnxModel

__all__ = ["OnnxModel"]
