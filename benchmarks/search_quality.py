"""How good the cost model and the search are, on workloads that the starting model was not trained on.

    python -m benchmarks.search_quality

Each workload gets a pool of random candidates, timed in turns with its default schedule. The starting model ranks
the pool without having seen any of it. Random search's result for a seed is the best of 512 candidates drawn from
the pool; guided search runs for real, with no default schedule and no transfer. Because the least of many noisy
timings is too low, every schedule that is compared as "the best" is timed again, thoroughly.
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
from tilewright.autotune.contests import Settings, make_workload
from tilewright.autotune.cost_model import CostModel, starting_model
from tilewright.autotune.devices import Request
from tilewright.autotune.local import LocalDevices
from tilewright.autotune.search import Search
from tilewright.autotune.space import Space
from tilewright.targets import parse_target
from tilewright.tuning_logs import TuningLog

RANDOM_TRIALS, GUIDED_TRIALS, SEEDS, COMPARED = 512, 128, 3, 5
LARGE_POOL, SMALL_POOL = 600, 96


class Pool:
    """Times are ratios to the default schedule's."""

    def __init__(self, graph, target, devices, size):
        [task] = graph.tasks.values()
        self._devices, self._workload, self._retimed = devices, make_workload(task, target, MODEL_WEIGHT_BYTES), {}
        self.candidates = Search(Space(task, target, target.schedule, random.Random(0)), None).propose(size)
        self.times = np.array(self._time(self.candidates, thorough=False))

    def _time(self, candidates, thorough):
        requests = [Request(self._workload, c.trace, self._workload.default_trace, 1, thorough) for c in candidates]
        outcomes = dict(self._devices.measure(requests, math.inf))
        return [outcomes[request].seconds or math.inf for request in requests]

    def retime(self, candidate):
        if candidate.trace not in self._retimed:
            self._retimed[candidate.trace] = statistics.median(self._time([candidate], True)[0] for _ in range(3))
        return self._retimed[candidate.trace]

    def best(self, positions, finalists):
        """The best of these as a tuner would pick it, by a second timing of the fastest few, and then timed afresh."""
        fastest = [self.candidates[n] for n in sorted(positions, key=lambda n: self.times[n])[:finalists]]
        return self.retime(fastest[np.argmin(self._time(fastest, thorough=True))])


def ordered_pairs(scores, times):
    """The share of pairs that the scores order rightly. A tie in score counts as half right."""
    first, second = np.triu_indices(len(times), 1)
    agreement = np.sign(scores[first] - scores[second]) * np.sign(times[second] - times[first])
    return (agreement.mean() + 1) / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-search", action="store_true", help="judge only the cost model, on small pools")
    options = parser.parse_args()
    target, model, rankings, ratios = parse_target("cpu", options.threads), CostModel(starting_model()), [], []
    print(f"{'workload':38} {'pool':>5} {'pairs':>6} {'in 2x':>6} {'top 5':>6}   guided / random, by seed")
    with closing(LocalDevices()) as devices, tempfile.TemporaryDirectory() as folder:
        for number, (name, define) in enumerate(HELD_OUT):
            graph, seeds = kernel(define, target), range(SEEDS if number < COMPARED and not options.no_search else 0)
            pool = Pool(graph, target, devices, LARGE_POOL if seeds else SMALL_POOL)
            scores, everyone = model.predict([c.features for c in pool.candidates]), range(len(pool.candidates))
            top = min(pool.retime(pool.candidates[n]) for n in np.argsort(-scores)[:5])
            near = pool.times <= 2 * pool.times.min()
            best = min(top, pool.best(everyone, 8))
            rankings.append(
                (ordered_pairs(scores, pool.times), ordered_pairs(scores[near], pool.times[near]), top / best)
            )
            found = []
            for seed in seeds:
                with TuningLog.open(Path(folder) / f"{number}-{seed}.db", write=True) as log:
                    settings = Settings(seed, transfer=False, defaults=False)
                    guided = search(graph, target, devices, log, settings, GUIDED_TRIALS).incumbent
                drawn = random.Random(seed).sample(everyone, min(RANDOM_TRIALS, len(everyone)))
                found.append(pool.retime(guided) / pool.best(drawn, 4))
            ratios += found
            row = "{:6.1%} {:6.1%} {:6.3f}".format(*rankings[-1])
            print(f"{name:38} {len(everyone):5} {row}   {' '.join(f'{ratio:.3f}' for ratio in found)}", flush=True)
    print(f"{'mean':44}", "{:6.1%} {:6.1%} {:6.3f}".format(*np.mean(rankings, axis=0)))
    if ratios:
        print(
            f"guided ({GUIDED_TRIALS} trials) / random ({RANDOM_TRIALS}), median time: {statistics.median(ratios):.3f}"
        )


if __name__ == "__main__":
    main()
