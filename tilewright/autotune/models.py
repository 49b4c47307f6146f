"""Running and timing whole models for the tuner, on a user's samples or on made-up inputs."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from tilewright.autotune.calibration import Batch
from tilewright.autotune.samples import made_up_calls
from tilewright.dtypes import Array
from tilewright.runtime.model import Model, bind, link
from tilewright.runtime.program import Program
from tilewright.runtime.vm.executable import Executable


def run_model(program: Program, threads: int, calls: Sequence[Batch]) -> list[list[Array]]:
    """Each call starts from the first state."""
    if not calls:
        executable = link(program, threads)
        return [executable.run(inputs) for inputs in made_up_calls(program, np.random.default_rng(0))]
    model, results = Model.of(program, threads), []
    for call in calls:
        model.reset()
        results.append(model.run(call))
    return results


def time_models(programs: Sequence[Program], threads: int, seconds: float, calls: Sequence[Batch]) -> list[Array]:
    """The mean over the calls, or the sum over made-up ones."""
    rng, models = np.random.default_rng(0), [link(program, threads) for program in programs]
    given = [bind(model, call)[1] for model in [Model.of(programs[0], threads)] for call in calls]
    inputs = given or made_up_calls(programs[0], rng)

    def time_steps(model: Executable) -> Array:
        return np.asarray(sum(model.time_steps(each) for each in inputs) / max(len(given), 1))

    rounds: list[list[Array]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < end:
        rounds.append([np.empty(0)] * len(models))
        for position in rng.permutation(len(models)):
            # The first run brings the model's weights as near as they will be in use. A long one gains nothing by that.
            first = time_steps(models[position])
            rounds[-1][position] = first if first.sum() > 0.03 and len(rounds) > 1 else time_steps(models[position])
    return [np.array(times) for times in zip(*rounds)]
