"""All that the quantiser knows of ONNX, so that an ONNX model stays one. Start at `outline.py`."""
