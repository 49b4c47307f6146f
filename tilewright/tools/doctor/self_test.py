"""Compiles, runs, saves and loads a tiny model. `doctor` runs this as a program, with a folder to write in."""

import sys
from pathlib import Path

import numpy as np

from tilewright.driver.compile import compile
from tilewright.errors import TilewrightError
from tilewright.relay_like import GraphBuilder
from tilewright.runtime import Model, load


def main(folder: Path) -> None:
    """Prints the name of each step before it starts, so that even a crash can be placed."""
    # Small whole numbers make every sum exact, so the results must be equal.
    x, weights = np.random.default_rng(0).integers(-3, 4, (2, 128, 128)).astype(np.float32)

    def check(model: Model) -> None:
        if not np.array_equal(model(x), np.maximum(x @ weights, 0)):
            sys.exit("the result differs from NumPy's")

    print("compile", flush=True)
    b = GraphBuilder()
    model = compile(b.finish({"y": b.relu(b.matmul(b.input("x", x.shape), weights))}), threads=2, log=False)
    print("run", flush=True)
    check(model)
    print("save", flush=True)
    model.save(folder / "model.twm")
    print("load", flush=True)
    check(load(folder / "model.twm", threads=2))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except TilewrightError as error:
        sys.exit(str(error))
