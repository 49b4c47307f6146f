"""The programs behind every published figure."""
