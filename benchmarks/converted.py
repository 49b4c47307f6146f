"""Files that have been through ONNX Runtime's optimiser for transformers, or come from scikit-learn's converter."""

import argparse
import statistics
import time
from functools import partial

import numpy as np
from onnxruntime.transformers.optimizer import optimize_model
from skl2onnx import to_onnx
from sklearn import datasets, ensemble

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns, time_block
from benchmarks.models import CASES
from benchmarks.reference import onnxruntime_session, relative_error

ENSEMBLES = {
    "forest of 100": (ensemble.RandomForestClassifier(100, random_state=0), 3),
    "100 boosted, 2 classes": (ensemble.GradientBoostingClassifier(random_state=0), 2),
    "50 boosted, 5 classes": (ensemble.GradientBoostingClassifier(n_estimators=50, max_depth=6, random_state=0), 5),
}


def in_turns(**runs):
    times = take_turns({name: partial(time_block, run) for name, run in runs.items()}, 2, 5)
    return statistics.median(times["ours"]), median_ratio(times["other"], times["ours"])


def optimised_minilm(threads):
    case = CASES["minilm"]
    optimised = optimize_model(str(case.path()), "bert", opt_level=0)
    print("MiniLM, with", {op: count for op, count in optimised.get_fused_operator_statistics().items() if count})
    for name, shapes in (("fixed", case.shapes()), ("dynamic", None)):
        ours, plain = (
            partial(tw.compile(source, shapes=shapes, threads=threads, log=False).run, case.inputs())
            for source in (optimised.model, case.path())
        )
        _, ratio = in_turns(ours=ours, other=plain)
        print(f"  {name} : {1 / ratio:.3f} of the plain file's time; error {relative_error(ours(), plain()):.0e}")


def trees(name, threads):
    estimator, classes = ENSEMBLES[name]
    x, y = datasets.make_classification(3000, 20, n_informative=10, n_classes=classes, random_state=0)
    x = x.astype(np.float32)
    estimator.fit(x[:2000], y[:2000])
    for zipmap in (False, True):
        source, start = to_onnx(estimator, x[:1], options={"zipmap": zipmap}), time.perf_counter()
        model = tw.compile(source, threads=threads, log=False)
        print(f"{name}{', with ZipMap' * zipmap}: compiled in {time.perf_counter() - start:.1f} s")
        session = onnxruntime_session(source.SerializeToString(), threads)
        for rows in (1, 1000):
            feeds = {"X": x[-rows:]}
            seconds, ratio = in_turns(ours=partial(model.run, feeds), other=partial(session.run, None, feeds))
            print(f"  {rows:>4} rows: {seconds * 1e3:6.3f} ms, {ratio:.2f}x ONNX Runtime", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    optimised_minilm(threads)
    for name in ENSEMBLES:
        trees(name, threads)


if __name__ == "__main__":
    main()
