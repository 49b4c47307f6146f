"""What each ONNX operator means in the graph's vocabulary, by family.

Where a list moved from an attribute to an input in some opset, one converter takes both. The schema has already
ruled out the one that the model's opset lacks.
"""

from tilewright.frontends.converter import import_families

import_families(__name__)
