"""Running a program's table of steps in this process. Start at `executable.py`."""
