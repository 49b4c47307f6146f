"""`python -m tilewright` is the `tilewright` command."""

from tilewright.cli import main

# A worker process that is spawned imports this module again, under another name.
if __name__ == "__main__":
    main()
