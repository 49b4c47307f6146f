"""The NPU and its simulator, which knows instructions and nothing of graphs or operators.

See docs/internals/npu-machine.md.
"""
