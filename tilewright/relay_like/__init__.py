"""The graph IR: models as lists of operators, and the passes that simplify, fuse and lay them out."""

from tilewright.relay_like import ops as ops
from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.graph import Graph, Value
from tilewright.relay_like.registry import Trait, operator
from tilewright.relay_like.text import from_text, load_text, save_text, to_text
from tilewright.relay_like.types import TensorType as TensorType

__all__ = ["Graph", "GraphBuilder", "Trait", "Value", "from_text", "load_text", "operator", "save_text", "to_text"]
