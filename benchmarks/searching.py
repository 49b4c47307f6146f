"""Running the tuner on one kernel, without a model around it."""

import math

from benchmarks.workloads import MODEL_WEIGHT_BYTES
from tilewright.autotune.preparation import prepare
from tilewright.autotune.tuner import Tuner


def search(graph, target, devices, log, settings, trials):
    """Tune the graph's one task for some trials, and return its state."""
    winners = {key: next(iter(log.winners(key, target.key)), None) for key in graph.tasks}
    [state], model = prepare(graph, target, log, settings, winners, MODEL_WEIGHT_BYTES)
    Tuner([state], devices, log, model).run(math.inf, trials)
    return state
