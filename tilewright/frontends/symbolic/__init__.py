"""Reasoning about sizes that are known only when the model runs. Start at `integers.py`."""
