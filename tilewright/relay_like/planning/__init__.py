"""From an optimised graph to kernels, and to the places of their tensors in memory. Start at `kernels.py`."""
