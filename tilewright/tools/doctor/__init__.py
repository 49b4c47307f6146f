"""Showing that an installation works: `tilewright doctor` and `tilewright demo`."""
