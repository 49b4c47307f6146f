"""Make the starting cost model and the records that ship with the package.

    python -m benchmarks.train_starting_model training.db

It measures the training set into the log, which takes some minutes on an idle machine, and then trains on all that
the log holds. To learn from several chips, merge their logs and pass --no-measure. Run it whenever the rules
change, and with --no-measure when only the features do.
"""

import argparse
import gzip
import json
from contextlib import closing

from tqdm import tqdm

from benchmarks.searching import search
from benchmarks.workloads import kernel, training_set
from tilewright.autotune.cost_model import STARTING_MODEL, CostModel
from tilewright.autotune.local import LocalDevices
from tilewright.autotune.preparation import Settings
from tilewright.files import write_atomically
from tilewright.targets import parse_target
from tilewright.targets.cpu import features
from tilewright.targets.lowered import new_schedule
from tilewright.tuning_logs import TuningLog, shipped

MAX_SHIPPED_BYTES = 2_000_000


def measure(log, target, trials):
    """Random trials show the model what is slow, and guided ones what is best."""
    graphs = [kernel(define) for _, define in training_set()]
    with closing(LocalDevices()) as devices:
        for strategy, count in (("random", trials * 2 // 3), ("guided", trials // 3)):
            for graph in tqdm(graphs, desc=strategy):
                search(graph, target, devices, log, Settings(strategy=strategy), count)


def write_compressed(path, data):
    with write_atomically(path) as file:
        file.write(gzip.compress(data, mtime=0))


def shipped_entry(info, trial):
    task = {"task": info.key, "name": info.name, "flops": info.flops, "descriptor": info.descriptor}
    return task | {"target": trial.target, "rule": trial.rule, "trace": trial.trace, "seconds": trial.seconds}


def with_features(log, target):
    """Features of this machine's trials are worked out anew, so changing them needs no new measurements."""
    tasks = {key: task for _, define in training_set() for key, task in kernel(define).tasks.items()}
    for trial in log.trials():
        if trial.rule == target.rule and trial.features:
            if trial.target == target.key and trial.task in tasks:
                yield trial, target.features(new_schedule(tasks[trial.task]).replay(trial.trace))
            elif len(trial.features) == features.COUNT:
                yield trial, trial.features


def train(log, target):
    model = CostModel()
    trials = list(with_features(log, target))
    for trial, found in trials:
        model.add(f"{trial.task} {trial.target}", found, trial.seconds)
    trees = model.train(rounds=400, max_depth=6, eta=0.04, subsample=0.8, min_child_weight=2)
    write_compressed(STARTING_MODEL, bytes(trees.save_raw("json")))
    tasks = {info.key: info for info in log.tasks()}
    winners = [winner for winner in log.standing_winners() if winner.rule == target.rule]
    write_compressed(shipped.PATH, json.dumps([shipped_entry(tasks[each.task], each) for each in winners]).encode())
    size = STARTING_MODEL.stat().st_size + shipped.PATH.stat().st_size
    print(f"trained on {len(trials)} trials; {len(winners)} records; {size:,} bytes")
    if size > MAX_SHIPPED_BYTES:
        raise SystemExit(f"that is over the limit of {MAX_SHIPPED_BYTES:,} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log")
    parser.add_argument("--trials", type=int, default=72, help="for each workload")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--no-measure", action="store_true")
    options = parser.parse_args()
    target = parse_target("cpu", options.threads)
    with TuningLog.open(options.log, write=True) as log:
        if not options.no_measure:
            measure(log, target, options.trials)
        train(log, target)


if __name__ == "__main__":
    main()
