"""How the CPU's latency falls as threads are added, beside ONNX Runtime's. It needs no network."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns, time_block
from benchmarks.models import Case, images, positive, sentences
from benchmarks.reference import onnxruntime_engine, relative_error
from tilewright.runtime.host import host_cpu

CASES = (
    Case("resnet18", images, ("logits",)),
    Case("seeded_resnet50", images, ("logits",)),
    Case("mobilenetv2", images, ("logits",)),
    Case("convnext", images, ("logits",)),
    Case("seeded_minilm", partial(sentences, typed=False), ("last_hidden_state",)),
)


def export(number: int) -> None:
    CASES[number].path()


def build(number: int, threads: int, folder: str) -> Path:
    path = Path(folder, f"{number}-{threads}.twm")
    tw.compile(CASES[number].path(), threads=threads, log=False).save(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cores = os.cpu_count() or 1
    parser.add_argument("--threads", type=positive, nargs="+", default=sorted({1, min(4, cores), cores}))
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(export, range(len(CASES))))
            files = {(n, t): pool.submit(build, n, t, folder) for n in range(len(CASES)) for t in options.threads}
        print(f"{host_cpu().name}, {cores} cores")
        for (number, threads), file in files.items():
            case, model = CASES[number], tw.load(file.result(), threads=threads)
            ours, theirs = partial(model.run, case.inputs()), onnxruntime_engine(case, 1, threads)
            timers = {"ours": partial(time_block, ours), "theirs": partial(time_block, theirs)}
            times = take_turns(timers, 0, options.rounds)
            own, other = (statistics.median(each) * 1e3 for each in times.values())
            print(
                f"{case.name:<16}{threads:3} threads {own:7.2f} ms, ONNX Runtime {other:7.2f} ms, "
                f"{median_ratio(times['theirs'], times['ours']):.2f}x, error {relative_error(ours(), theirs()):.0e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
