"""Comparing a compiled model with its source framework. Start at `verdict.py`."""
