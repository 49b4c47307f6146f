"""How good the cost model and the search are, on workloads that the starting model was not trained on.

    python -m benchmarks.search_quality ranking   # the starting model against measured times
    python -m benchmarks.search_quality search    # guided search, with no default and no transfer, against random

Each workload gets a pool of random candidates, timed in turns with its default schedule. Because the least of many
noisy timings is too low, every schedule that is compared as "the best" is timed again, thoroughly.
"""

import argparse
import math
import random
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.searching import search
from benchmarks.workloads import HELD_OUT, MODEL_WEIGHT_BYTES, kernel
from tilewright.autotune.cost_model import CostModel
from tilewright.autotune.devices import Request, make_workload
from tilewright.autotune.local import LocalDevices
from tilewright.autotune.preparation import Settings
from tilewright.autotune.search import Search
from tilewright.autotune.space import Space
from tilewright.targets import parse_target
from tilewright.tuning_logs import TuningLog

RANDOM_TRIALS, GUIDED_TRIALS, SEEDS, COMPARED = 512, 128, 3, 5
SEARCHED_POOL, RANKED_POOL, TIMINGS = 600, 64, 5
ROW = "{:6.1%} {:6.1%} {:6.3f} {:18.1%}"


class Pool:
    """Times are ratios to the default schedule's."""

    def __init__(self, graph, target, devices, size, timings):
        [task] = graph.tasks.values()
        self._devices, self._workload, self._retimed = devices, make_workload(task, target, MODEL_WEIGHT_BYTES), {}
        self.candidates = Search(Space(task, target, target.schedule, random.Random(0)), None).propose(size)
        self.timings = np.array([self._time(self.candidates, thorough=False) for _ in range(timings)])
        self.times = np.median(self.timings, axis=0)

    def _time(self, candidates, thorough):
        requests = [Request(self._workload, c.trace, self._workload.default_trace, 1, thorough) for c in candidates]
        outcomes = dict(self._devices.measure(requests, math.inf))
        return [outcomes[request].seconds or math.inf for request in requests]

    def retime(self, candidate):
        if candidate.trace not in self._retimed:
            self._retimed[candidate.trace] = statistics.median(self._time([candidate], True)[0] for _ in range(3))
        return self._retimed[candidate.trace]

    def best(self, positions):
        """The best of these as a tuner would pick it, by a second timing, and then timed afresh."""
        shortlist = [self.candidates[n] for n in positions]
        return self.retime(shortlist[np.argmin(self._time(shortlist, thorough=True))])

    def fastest(self, positions, count):
        return sorted(positions, key=lambda n: self.times[n])[:count]


def ordered_pairs(scores, times):
    """The share of pairs that the scores order rightly. A tie in score counts as half right."""
    first, second = np.triu_indices(len(times), 1)
    agreement = np.sign(scores[first] - scores[second]) * np.sign(times[second] - times[first])
    return (agreement.mean() + 1) / 2


def judge_ranking(target, devices):
    """The starting model ranks a pool that it has seen nothing of, against the median of several timings."""
    model, rows = CostModel(transfer=True), []
    print(f"{'workload':38} {'pairs':>6} {'in 2x':>6} {'top 5':>6} {'two timings agree':>18}")
    for name, define in HELD_OUT:
        pool = Pool(kernel(define), target, devices, RANKED_POOL, TIMINGS)
        scores, near = model.predict([c.features for c in pool.candidates]), pool.times <= 2 * pool.times.min()
        top = pool.best(np.argsort(-scores)[:5]) / pool.best(pool.fastest(range(len(scores)), 5))
        pairs = ordered_pairs(scores, pool.times), ordered_pairs(scores[near], pool.times[near])
        rows.append((*pairs, top, ordered_pairs(-pool.timings[0], pool.timings[1])))
        print(f"{name:38}", ROW.format(*rows[-1]), flush=True)
    print(f"{'mean':38}", ROW.format(*np.mean(rows, axis=0)))


def judge_search(target, devices):
    """Random search's result for a seed is the best of 512 drawn from one pool. Guided search runs for real."""
    ratios = []
    for name, define in HELD_OUT[:COMPARED]:
        graph = kernel(define)
        pool = Pool(graph, target, devices, SEARCHED_POOL, 1)
        for seed in range(SEEDS):
            with tempfile.TemporaryDirectory() as folder, TuningLog.open(Path(folder, "log.db"), write=True) as log:
                settings = Settings(seed, transfer=False, defaults=False)
                guided = search(graph, target, devices, log, settings, GUIDED_TRIALS).incumbent
            drawn = random.Random(seed).sample(range(len(pool.times)), min(RANDOM_TRIALS, len(pool.times)))
            ratios.append(pool.retime(guided) / pool.best(pool.fastest(drawn, 4)))
        print(f"{name:38}", *(f"{ratio:.3f}" for ratio in ratios[-SEEDS:]), flush=True)
    print(f"time after {GUIDED_TRIALS} guided trials over that after {RANDOM_TRIALS} random: {np.median(ratios):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["ranking", "search"])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    with closing(LocalDevices()) as devices:
        (judge_ranking if options.what == "ranking" else judge_search)(parse_target("cpu", options.threads), devices)


if __name__ == "__main__":
    main()
