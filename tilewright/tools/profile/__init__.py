"""Timing a model and its kernels, or counting its simulated cycles. Start at `kernels.py`."""
