"""From scheduled kernels to a program that the runtime can load, on any target. Start at `assemble.py`."""
