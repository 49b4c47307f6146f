"""Loading and running compiled models. This imports none of the compiler."""

from tilewright.runtime.model import CompileReport, Model, load
from tilewright.runtime.ports import Port

__all__ = ["CompileReport", "Model", "Port", "load"]
