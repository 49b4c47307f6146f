"""Random programs under random schedules, against NumPy. A case must be right, or raise `ScheduleError`.

python -m tests.schedule.fuzz 0 20000     run these seeds, and print how many compiled and were refused
python -m tests.schedule.fuzz 17          run one, and show its program, trace and loops
"""

import faulthandler
import gc
import itertools
import json
import sys
import traceback
from collections import Counter
from unittest import mock

import llvmlite.binding as llvm
import numpy as np

import tilewright as tw
from tests import fences
from tests.kernels import RUNNABLE_TARGETS
from tests.schedule.random_kernels import Program
from tests.schedule.random_schedules import Scheduler
from tilewright.driver import kernel as kernel_module
from tilewright.targets import parse_target
from tilewright.te import loops
from tilewright.te.evaluate import can_evaluate, evaluate

THREADS = 3
PATIENCE = 120  # Seconds after which a case counts as hung.


def start(program):
    """The plain schedule of newly built expressions, and the kernel's arguments."""
    tensors = program.tensors()
    arguments = [tensors[name] for name in (*program.sizes[0], *program.inputs, *program.outputs)]
    return tw.create_schedule([tensors[name] for name in program.outputs]), arguments


def target_for(program):
    has_halves = "'float16'" in str(program)
    targets = [each for each in RUNNABLE_TARGETS if not (has_halves and each == "cpu:x86-64-v2")]
    return targets[program.seed // 2 % len(targets)]


def source(program, schedule, arguments):
    return parse_target(target_for(program), THREADS).generate(tw.lower(schedule, arguments))


def replayed_source(program, trace):
    schedule, arguments = start(program)
    return source(program, schedule.replay(trace), arguments)


def run_case(seed, show=lambda text: None):
    """Returns the primitives that the case used if it compiled, and None if any part of it was refused."""
    program = Program(seed)
    show(program)
    runs = [program.arrays(sizes) for sizes in program.sizes]
    schedule, arguments = start(program)
    if not program.sizes[0] and can_evaluate(arguments):
        _check_evaluate(program, arguments, runs[0])
    refusals = Scheduler(schedule, seed, arguments).run()
    show("\n".join([*map(str, schedule.steps), *refusals]))
    try:
        function = tw.lower(schedule, arguments)
    except tw.ScheduleError as error:
        show(error)
        return None
    show(function)

    kernel = _build(function, schedule, arguments, target_for(program))
    llvm.parse_assembly(kernel.llvm_ir).verify()
    assert replayed_source(program, schedule.trace).text == kernel.llvm_ir, "the trace replays to other code"
    for arrays, at_end in itertools.product(runs, (False, True)):
        _check_run(program, kernel, arrays, at_end)
    allocations = [stmt for stmt in loops.statements(function.body) if isinstance(stmt, loops.Allocate)]
    if any(buffer.dims for stmt in allocations for buffer in stmt.buffers):
        # Checking the intermediate buffers changes the code, so that gets a build of its own.
        checked = _build(fences.with_checks(function), schedule, arguments, "cpu")
        for arrays in runs:
            _check_run(program, checked, arrays, at_end=True)
    if seed % 16 == 0:
        foreign = parse_target(("cpu:x86-64-v4", "cpu:neoverse-n1")[seed // 16 % 2], THREADS)
        assert foreign.compile(foreign.generate(function))
    return None if refusals else {step[0] for step in json.loads(schedule.trace)["steps"]}


def _build(function, schedule, arguments, target):
    with mock.patch.object(kernel_module, "lower", return_value=function):
        return tw.build(schedule, arguments, target, threads=THREADS)


def _check_evaluate(program, arguments, arrays):
    inputs = {tensor: arrays[name] for name, tensor in zip(program.inputs, arguments)}
    for name, result in zip(program.outputs, evaluate(arguments[len(inputs) :], inputs)):
        _assert_same(result, arrays[name], f"te.evaluate of {name}")


def _check_run(program, kernel, arrays, at_end):
    inputs = {name: fences.fenced_copy(arrays[name], at_end=at_end) for name in program.inputs}
    outputs = {name: fences.fenced(arrays[name].shape, arrays[name].dtype, at_end=at_end) for name in program.outputs}
    with fences.fenced_scratch(at_end=at_end):
        kernel._idle.clear()  # A context that it kept has scratch memory full of right answers.
        kernel(*[arrays[symbol] for symbol in program.sizes[0]], *inputs.values(), *outputs.values())
    for name, array in (inputs | outputs).items():
        _assert_same(array, arrays[name], name)


def _assert_same(actual, expected, what):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    if not ((actual == expected) | ((actual != actual) & (expected != expected))).all():
        raise AssertionError(f"{what} differs at {np.argwhere(actual != expected)[:8].tolist()}\n{actual}\n{expected}")


def main(first, stop=None):
    """Each seed is printed before it runs, so the last line of a process that crashed names the case."""
    faulthandler.enable()
    gc.freeze()  # The collector need not keep visiting the imported modules.
    counts, primitives = Counter(compiled=0, refused=0, failed=0), Counter()
    for seed in range(first, first + 1 if stop is None else stop):
        print(f"seed {seed}:", end=" ", flush=True)
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        try:
            used = run_case(seed, print) if stop is None else run_case(seed)
            outcome = "refused" if used is None else "compiled"
            primitives.update(used or ())
        except Exception:
            outcome = "failed"
            print(f"seed {seed} failed:\n{traceback.format_exc(-3)}", file=sys.stderr)
        counts[outcome] += 1
        print(outcome)
    print(json.dumps({**counts, "primitives": dict(primitives.most_common())}))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
