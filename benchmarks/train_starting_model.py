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

import tilewright as tw
from benchmarks.models import CASES
from benchmarks.searching import search
from benchmarks.workloads import kernel, training_set
from tilewright.autotune.cost_model import STARTING_MODEL, CostModel
from tilewright.autotune.local import LocalDevices
from tilewright.autotune.preparation import Settings
from tilewright.files import write_atomically
from tilewright.relay_like.planning.precision import with_precision
from tilewright.runtime.host import usable_cores
from tilewright.targets import parse_target
from tilewright.targets.cpu import features, rules
from tilewright.targets.lowered import new_schedule
from tilewright.tuning_logs import TuningLog, shipped

MAX_SHIPPED_BYTES = 2_000_000
MODELS = ("resnet18", "resnet50", "mobilenetv2", "minilm", "dinov2")


def workloads(every=1):
    """The kernels of the training set. Some are there in a narrow arithmetic too."""
    graphs = [kernel(define) for _, define in training_set()[::every]]
    narrowed = [with_precision(graph, ("int16", "int8")[n % 3 == 0]) for n, graph in enumerate(graphs[::6])]
    return list({next(iter(graph.tasks)): graph for graph in graphs + narrowed}.values())


def measure(log, target, trials, every):
    """Random trials show the model what is slow."""
    with closing(LocalDevices()) as devices:
        for graph in tqdm(workloads(every)):
            search(graph, target, devices, log, Settings(strategy="random"), trials)


def tune_models(path, target, seconds):
    """Guided trials show it what is best, on the kernels that users' models have most often."""
    for case in map(CASES.__getitem__, MODELS if seconds else ()):
        tw.tune(case.path(), shapes=case.shapes(1), threads=target.threads, seconds=seconds, log=path)


def write_compressed(path, data):
    with write_atomically(path) as file:
        file.write(gzip.compress(data, mtime=0))


def shipped_entry(info, trial, target):
    """With the machine, so that a test anywhere can ask the rules what they would make of it."""
    task = {"task": info.key, "name": info.name, "flops": info.flops, "descriptor": info.descriptor}
    machine = {
        "cpu": vars(target.cpu) | {"features": sorted(target.cpu.features), "missing": []},
        "threads": target.threads,
    }
    return task | machine | {"target": trial.target, "rule": trial.rule, "trace": trial.trace, "seconds": trial.seconds}


def with_features(log, targets):
    """Features of this machine's trials are worked out anew, so changing them needs no new measurements."""
    tasks = {key: task for every in (1, 4) for graph in workloads(every) for key, task in graph.tasks.items()}
    for trial in log.trials():
        if trial.rule == rules.VERSION and trial.features:
            if trial.target in targets and trial.task in tasks:
                yield trial, targets[trial.target].features(new_schedule(tasks[trial.task]).replay(trial.trace))
            elif len(trial.features) == features.COUNT:
                yield trial, trial.features


def train(log):
    """The records of other chips stay, as long as they are of these rules."""
    targets = {target.key: target for target in (parse_target("cpu", n) for n in range(1, usable_cores() + 1))}
    model, trials = CostModel(), list(with_features(log, targets))
    for trial, found in trials:
        model.add(f"{trial.task} {trial.target}", found, trial.seconds)
    trees = model.train(rounds=500, max_depth=7, eta=0.04, subsample=0.8, min_child_weight=2)
    write_compressed(STARTING_MODEL, bytes(trees.save_raw("json")))

    tasks, firsts = {info.key: info for info in log.tasks()}, {}
    for trial, _ in trials:
        firsts.setdefault((trial.task, trial.target), trial.trace)  # A task begins with its default.
    winners = [x for x in log.standing_winners() if x.rule == rules.VERSION and x.target in targets]
    entries = [
        shipped_entry(tasks[x.task], x, targets[x.target])
        for x in winners
        if firsts.get((x.task, x.target), x.trace) != x.trace
    ]
    entries += [x for x in shipped.entries() if x["rule"] == rules.VERSION and x["target"] not in targets]
    write_compressed(shipped.PATH, json.dumps(entries).encode())
    size = STARTING_MODEL.stat().st_size + shipped.PATH.stat().st_size
    print(f"trained on {len(trials)} trials; {len(entries)} records; {size:,} bytes")
    if size > MAX_SHIPPED_BYTES:
        raise SystemExit(f"that is over the limit of {MAX_SHIPPED_BYTES:,} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log")
    parser.add_argument("--trials", type=int, default=60, help="for each workload")
    parser.add_argument("--every", type=int, choices=[1, 4], default=1, help="take only every so many workloads")
    parser.add_argument("--model-seconds", type=float, default=20, help="for each of some common models, or 0")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--no-measure", action="store_true")
    options = parser.parse_args()
    target = parse_target("cpu", options.threads)
    with TuningLog.open(options.log, write=True) as log:
        if not options.no_measure:
            measure(log, target, options.trials, options.every)
            tune_models(options.log, target, options.model_seconds)
        train(log)


if __name__ == "__main__":
    main()
