"""Running the tuner on one kernel, without a model around it."""

import math

from benchmarks.workloads import MODEL_WEIGHT_BYTES
from tilewright.autotune.preparation import Tasks
from tilewright.autotune.tuner import Tuner


def search(graph, target, devices, log, settings, trials):
    """Tune the graph's one task for some trials, and return its state."""
    tasks = Tasks(target, log, settings, lambda x: next(iter(log.winners(x.key, target.key)), None), MODEL_WEIGHT_BYTES)
    tuner = Tuner(devices, log, tasks.model)
    [state] = tuner.states = tasks.states(graph)
    tuner.run(math.inf, trials)
    return state
