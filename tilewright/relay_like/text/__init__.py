"""The text form of a graph, which prints and parses back exactly. `docs/reference/graph-ir.md` describes it."""

from tilewright.relay_like.text.parser import from_text
from tilewright.relay_like.text.printer import to_text
from tilewright.relay_like.text.storage import SUFFIX, is_text_ir, load_text, save_text

__all__ = ["SUFFIX", "from_text", "is_text_ir", "load_text", "save_text", "to_text"]
