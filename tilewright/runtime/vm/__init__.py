"""The virtual machine that runs a program, for Python and for C alike.

`translation.py` turns a program into bytecode (`bytecode.py`), and `interpreter.ll` runs that on a frame of registers.
"""
