"""The fuzzer of `fuzz.py`, run in processes of its own so that a crash is reported with its seed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.schedule import fuzz
from tests.schedule.random_kernels import Program
from tests.schedule.random_schedules import Scheduler
from tilewright import ScheduleError
from tilewright.schedule import Schedule, Stage

SWEEP, CHUNK = 20_000, 250
PRIMITIVES = {name for kind in (Schedule, Stage) for name, f in vars(kind).items() if hasattr(f, "is_primitive")}
# The fuzzer compares exactly, and those round in their own way. Each has cases of its own.
PRIMITIVES -= {"winograd", "narrow", "library_gemm"}


def python(*arguments, stdin=None, **environment):
    command, root = [sys.executable, *map(str, arguments)], Path(__file__).parents[2]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=root, env=os.environ | environment)


def run_seeds(first, stop):
    process = python("-m", "tests.schedule.fuzz", first, stop)
    last_line = process.stdout.rstrip().rpartition("\n")[2]
    assert process.returncode == 0, f"exit status {process.returncode} at {last_line}\n{process.stderr}"
    counts = json.loads(last_line)
    assert counts["compiled"] + counts["refused"] == stop - first
    assert counts["compiled"] >= 0.7 * (stop - first), "so many refusals could hide faults"
    return counts


def test_a_slice_of_random_cases():
    assert set(run_seeds(0, 300)["primitives"]) == PRIMITIVES - {"decided"}


@pytest.mark.full
@pytest.mark.parametrize("first", range(0, SWEEP, CHUNK))
def test_random_cases(first):
    assert run_seeds(first, first + CHUNK)["failed"] == 0


# A trace names its intrinsics, so the new process declares them, by scheduling expressions that it then drops.
REPLAY = """
import json, sys
from tests.schedule import fuzz

texts = []
for seed, trace in json.load(sys.stdin):
    program = fuzz.Program(seed)
    schedule, arguments = fuzz.start(program)
    if "tensorize" in trace:
        fuzz.Scheduler(schedule, seed, arguments).run()
    texts.append(fuzz.replayed_source(program, trace).text)
json.dump(texts, sys.stdout)
"""


def test_every_primitive_replays_to_identical_code_in_a_new_process():
    unseen, cases, expected = set(PRIMITIVES), [], []
    for seed in range(300):
        program = Program(seed)
        schedule, arguments = fuzz.start(program)
        schedule.sample_choice([1, 2], default=2)
        Scheduler(schedule, seed, arguments).run()
        used = {step[0] for step in schedule.steps}
        if unseen & used:
            try:
                expected.append(fuzz.source(program, schedule, arguments).text)
            except ScheduleError:
                continue
            cases.append((seed, schedule.trace))
            if not (unseen := unseen - used):
                break
    assert not unseen
    process = python("-c", REPLAY, stdin=json.dumps(cases[::-1]), PYTHONHASHSEED="12345")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == expected[::-1]
