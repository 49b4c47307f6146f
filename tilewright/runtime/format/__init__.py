"""The `.twm` file, in every version that has been released. Start at `twm.py`."""
