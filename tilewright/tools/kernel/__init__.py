"""One kernel of a model as a Python program, which a user edits and puts back. Start at `program.py`."""
