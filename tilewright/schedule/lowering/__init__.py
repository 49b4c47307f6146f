"""From a schedule to the loop IR, a step to a file. Start at `lower.py`."""
