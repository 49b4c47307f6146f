"""Opens damaged files, one for each seed. It runs in a process of its own, so that a crash or a hang names its seed.

python -m tests.damage.trials FOLDER FIRST_SEED COUNT
"""

import faulthandler
import random
import sys
from pathlib import Path

import numpy as np

import tilewright as tw
from tests.damage.harms import harm_bytes, harm_text
from tests.graphs import run_graph
from tests.random_graphs import assert_same_results, random_graph
from tests.small_models import dense
from tilewright.relay_like import from_text, load_text, to_text

HANG_SECONDS = 60
MAX_ELEMENTS = 100_000  # A damaged text may describe a valid graph that is too large to run in a test.


def write_harmed(path, harm, *sound):
    while (damaged := harm()) in sound:
        pass
    path.write_bytes(damaged)


def compiled_model(folder, path, rng):
    """Every byte is under a checksum, so a file that differs at all is refused."""
    original, other = (each.read_bytes() for each in rng.sample(sorted(folder.glob("*.twm")), 2))
    write_harmed(path, lambda: harm_bytes(original, rng, other), original, other)
    tw.load(path)
    raise AssertionError("it was loaded")


def text_graph(_, path, rng):
    """A text that is still valid prints and reads back, and compiles to what NumPy makes of it."""
    graph, feeds = random_graph(rng.randrange(1000), steps=rng.randint(1, 3))
    text, other = to_text(graph), to_text(dense())
    if rng.random() < 0.3:
        write_harmed(path, lambda: harm_bytes(text.encode(), rng, other.encode()), text.encode())
    else:
        write_harmed(path, lambda: harm_text(text, rng).encode(), text.encode())
    graph = load_text(path)
    assert to_text(from_text(to_text(graph))) == to_text(graph)
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    if all(value.type.is_static and value.type.size <= MAX_ELEMENTS for value in values):
        arrays = [np.resize(next(iter(feeds.values())), x.shape).astype(x.dtype) for x in graph.inputs]
        feeds = {x.name: array for x, array in zip(graph.inputs, arrays)}
        results = tw.compile(path, threads=1, log=False).run(feeds)
        assert_same_results(results, run_graph(graph, feeds), tolerance=1e-3)


def main(folder, first, count):
    faulthandler.enable()
    for seed in range(first, first + count):
        trial, path = (text_graph, Path("damaged.twir")) if seed % 2 else (compiled_model, Path("damaged.twm"))
        print(seed, path.suffix, end=" ", flush=True)
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            trial(folder, path, random.Random(seed))
        except tw.TilewrightError as error:
            print("refused", ascii(str(error)))
        else:
            print("valid")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
