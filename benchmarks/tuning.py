"""How fast the tuner gets there.

    python -m benchmarks.tuning matmul     # trials a second, and the share of the FMA peak after 30 s
    python -m benchmarks.tuning resnet50   # 3 minutes against 20, and a start from random schedules; half an hour

The longer ResNet-50 job resumes the shorter one's log. All the resulting models are timed in turns at the end.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import psutil

import tilewright as tw
from benchmarks.kernels import arrays, in_turns, matmul
from benchmarks.models import CASES
from tilewright.driver.roofline import Peak

THREADS = 2


def latency(model, inputs, runs):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        model(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def tune_matmul(folder):
    tensors = matmul(128, 384, 1536)
    result = tw.tune(tensors, threads=THREADS, seconds=30, log=folder / "matmul.db")
    inputs, flops = arrays(tensors[:2]), 2e-9 * 128 * 384 * 1536
    (peak, ours), (_, share) = in_turns(Peak(THREADS).gflops, lambda: flops / latency(result.model, inputs, 100))
    print(f"{result.trials} trials in {result.seconds:.1f} s, {result.trials / result.seconds:.1f} a second")
    print(f"{ours:.1f} GFLOP/s, {share:.1%} of the FMA peak of {peak:.1f}")


def watch_memory():
    """A list that gains, every second, the resident bytes of this process and its workers."""
    samples, own = [], psutil.Process()

    def watch():
        while True:
            with suppress(psutil.Error):
                samples.append(sum(each.memory_info().rss for each in (own, *own.children())))
            time.sleep(1)

    threading.Thread(target=watch, daemon=True).start()
    return samples


def tune_resnet(folder, short, long, from_random):
    case, memory = CASES["resnet50"], watch_memory()
    models = {"defaults": tw.compile(case.path(), threads=THREADS, log=False)}
    jobs = [
        (f"{short} s", {"seconds": short, "log": folder / "resnet50.db"}),
        (f"{from_random} s from random", {"seconds": from_random, "log": False, "defaults": False, "transfer": False}),
        (f"{long} s", {"seconds": long - short, "log": folder / "resnet50.db"}),
    ]
    for name, options in jobs:
        result = tw.tune(case.path(), threads=THREADS, **options)
        models[name] = result.model
        spent = f"{result.seconds:.0f} s of a budget of {options['seconds']}"
        print(f"{name}: {result.trials} trials in {spent}; peak so far {max(memory) / 1e9:.2f} GB", flush=True)
    inputs = list(case.inputs().values())
    times, ratios = in_turns(*[lambda model=model: latency(model, inputs, 7) for model in models.values()])
    for name, seconds, ratio in zip(models, times, ratios):
        print(f"{name:20} {seconds * 1e3:6.2f} ms, {ratio:.3f} of the defaults' time")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["matmul", "resnet50"])
    parser.add_argument("--seconds", type=int, nargs=3, default=[180, 1200, 600], metavar=("SHORT", "LONG", "RANDOM"))
    parser.add_argument("--keep", type=Path, help="a folder to leave the logs in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        if options.what == "matmul":
            tune_matmul(folder)
        else:
            tune_resnet(folder, *options.seconds)


if __name__ == "__main__":
    main()
