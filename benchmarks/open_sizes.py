"""One MiniLM build for every length, beside ONNX Runtime and beside a build for each length.

The mix is a seeded list of lengths that are spread evenly in their logarithm from 4 to 512, each run once in turn.
Engines take turns as in `latency`, and a ratio is the median over the rounds.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns, time_block
from benchmarks.models import CASES, positive
from benchmarks.reference import onnxruntime_session, relative_error

DIMS = {"batch_size": (1, 8), "sequence_length": (1, 512)}
LENGTHS = (16, 100, 384)
MIX = np.exp(np.random.default_rng(0).uniform(np.log(4), np.log(512), 16)).astype(int).tolist()


def feeds(length: int, batch: int = 1) -> dict[str, np.ndarray]:
    """The rows after the first are padded."""
    rng = np.random.default_rng([length, batch])
    filled = np.array([length, *rng.integers(1, length + 1, batch - 1)])
    return {
        "input_ids": rng.integers(0, 30000, (batch, length)),
        "attention_mask": (np.arange(length) < filled[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="tune the open build first")
    options = parser.parse_args()
    path, common = CASES["minilm"].path(1), {"threads": options.threads, "log": False}
    with tempfile.TemporaryDirectory() as folder:
        if options.tune:
            built = tw.tune(path, dims=DIMS, seconds=options.tune, **common).model
        else:
            built = tw.compile(path, dims=DIMS, **common)
        built.save(Path(folder, "minilm.twm"))
        ours = tw.load(Path(folder, "minilm.twm"), options.threads).run
    peer = partial(onnxruntime_session(path, options.threads).run, None)

    mix = [feeds(length) for length in MIX]
    error = max(relative_error(ours(each), peer(each)) for each in mix)
    timers = {
        name: partial(time_block, lambda run=run: [run(each) for each in mix])
        for name, run in (("open", ours), ("peer", peer))
    }
    times = take_turns(timers, 0, options.rounds // 3 + 1)
    print(
        f"mix of {len(MIX)} lengths: {median_ratio(times['peer'], times['open']):.2f}x ONNX Runtime, error {error:.1e}"
    )
    for length in LENGTHS:
        given = feeds(length)
        fixed = tw.compile(path, shapes={name: x.shape for name, x in given.items()}, **common).run
        engines = {"open": ours, "fixed": fixed, "peer": peer}
        times = take_turns(
            {n: partial(time_block, partial(run, given)) for n, run in engines.items()}, 0, options.rounds
        )
        print(
            f"{length} tokens: {statistics.median(times['open']) * 1e3:.1f} ms, "
            f"{median_ratio(times['open'], times['fixed']):.2f} of the fixed build's time, "
            f"{median_ratio(times['peer'], times['open']):.2f}x ONNX Runtime"
        )


if __name__ == "__main__":
    main()
