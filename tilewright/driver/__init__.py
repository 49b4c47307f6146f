"""The steps of compiling and tuning, put in order."""
