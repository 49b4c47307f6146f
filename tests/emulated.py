"""Running a model that was compiled for AArch64 under qemu-user, through its own interpreter and thread pool.

This shows that the code is right. It says nothing about speed, and on an x86-64 host little about memory ordering,
since emulated threads see the host's stronger order.
"""

import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.fences import POISON
from tilewright import dtypes
from tilewright.runtime import abi
from tilewright.runtime.format import twm
from tilewright.runtime.vm import bytecode
from tilewright.runtime.vm.support import INTERPRET
from tilewright.runtime.vm.translation import Translation

TARGET = "cpu:neoverse-n1"
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"

# driver THREADS STEPS REGISTERS SCRATCH THREAD_SCRATCH BYTES...
# There is a size for each base from the arena on. Base N starts as the file N.in, or else as poison, and each input
# and output ends as N.out. It prints the step that failed, counting from 1, or else 0.
_DRIVER = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

extern int64_t start_routine[], run_routine[], kernels[];
int64_t INTERPRET(int64_t *frame, int64_t *routine);
int32_t tw_parallel_for(void *context, void *task, void *closure, int64_t begin, int64_t end);
void tw_pool_start(void *pool, int64_t threads);
void tw_pool_stop(void *pool);

static void require(int condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "the driver failed to %s\n", what);
        exit(1);
    }
}

/* Memory that ends at a page which faults. */
static char *fenced(size_t bytes, int fill) {
    size_t page = sysconf(_SC_PAGESIZE), room = (bytes / page + 1) * page;
    char *start = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(start != MAP_FAILED && !mprotect(start + page, room, PROT_READ | PROT_WRITE), "allocate");
    return memset(start + page + room - bytes, fill, bytes);
}

static FILE *open_base(int base, const char *suffix, const char *mode) {
    char name[32];
    snprintf(name, sizeof name, "%d.%s", base, suffix);
    return fopen(name, mode);
}

int main(int argc, char **argv) {
    int64_t threads = atol(argv[1]), steps = atol(argv[2]);
    int64_t *context = (int64_t *)fenced(8 * atol(argv[3]), 0), *times = (int64_t *)fenced(8 * steps, 0);
    char **sizes = argv + 6 - ARENA;
    int count = argc - 6 + ARENA;
    char **bases = (char **)(context + BASES);
    context[FRAME] = (int64_t)context;
    context[KERNELS] = (int64_t)kernels;
    context[CLOCK] = (int64_t)times;
    INTERPRET(context, start_routine);
    for (int base = ARENA; base < count; base++) {
        size_t bytes = atol(sizes[base]);
        FILE *file = open_base(base, "in", "rb");
        bases[base] = fenced(bytes, POISON);
        require(!file || (fread(bases[base], 1, bytes, file) == bytes && !fclose(file)), "read");
    }
    context[PARALLEL_FOR] = (int64_t)tw_parallel_for;
    context[SCRATCH] = (int64_t)fenced(atol(argv[4]), POISON);
    context[THREAD_STRIDE] = atol(argv[5]);
    context[THREAD_SCRATCH] = (int64_t)fenced(threads * context[THREAD_STRIDE], POISON);
    if (threads > 1) {
        context[POOL] = (int64_t)fenced(POOL_BYTES + threads * POOL_BYTES_PER_THREAD, 0);
        tw_pool_start((void *)context[POOL], threads);
    }

    unsigned mode = __builtin_aarch64_get_fpcr();
    int64_t failed = INTERPRET(context, run_routine) ? context[STEP] + 1 : 0;
    require(__builtin_aarch64_get_fpcr() == mode, "get its floating-point mode back");
    require(failed || !steps || times[steps - 1] > 0, "get the times of the steps");
    if (threads > 1)
        tw_pool_stop((void *)context[POOL]);

    for (int base = FIRST_PORT; base < count; base++) {
        size_t bytes = atol(sizes[base]);
        FILE *file = open_base(base, "out", "wb");
        require(file && fwrite(bases[base], 1, bytes, file) == bytes && !fclose(file), "write");
    }
    printf("%ld\n", failed);
    return 0;
}
"""


def _missing_tools():
    if missing := [tool for tool in (COMPILER, EMULATOR) if not shutil.which(tool)]:
        return " and ".join(missing)
    # The compiler repeats the bare name of a file that it cannot find.
    found = subprocess.run([COMPILER, "-print-file-name=libc.a"], capture_output=True, text=True).stdout
    return "" if Path(found.strip()).is_absolute() else "a static libc for AArch64"


_MISSING = _missing_tools()
needs_emulator = pytest.mark.skipif(
    bool(_MISSING),
    reason=f"emulating AArch64 needs {_MISSING} (Debian: qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross)",
)


class StepFailed(Exception):
    """A kernel met an index out of range. The message is the name of its step."""


def run_emulated(source, feeds, threads=(1, 3), **options):
    """Compile `source` for NEON, and return its outputs, which must be the same on each number of threads."""
    model = tw.compile(source, TARGET, threads=max(threads), log=False, **options)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save(folder / "model.twm")
        program = twm.read(folder / "model.twm")
        link(program, folder)
        first, *others = [execute(program, folder, feeds, count) for count in threads]
    for count, outputs in zip(threads[1:], others):
        for found, wanted in zip(outputs, first):
            assert found.tobytes() == wanted.tobytes(), f"{threads[0]} and {count} threads disagree"
    return first


def link(program, folder):
    """Make the executable `model` in `folder`."""
    objects = {"driver": _driver_object(), "support": program.support, **program.kernels}
    for name, code in objects.items():
        (folder / f"{name}.o").write_bytes(code)
    lines = [
        '.section .note.GNU-stack, "", %progbits',
        ".data",
        ".balign 8",
        ".global start_routine, run_routine, kernels",
    ]
    code = Translation(program).asm.finish()
    lines += ["words:", *(f".quad {word}" for word in code.words), "kernels:", *(f".quad {x}" for x in code.kernels)]
    lines += [f".set {name}_routine, words + {8 * code.routines[name]}" for name in ("start", "run")]
    (folder / "plan.s").write_text("\n".join([*lines, ""]))
    _call([COMPILER, "-static", "-pthread", "plan.s", *(f"{name}.o" for name in objects), "-lm", "-o", "model"], folder)


def execute(program, folder, feeds, threads):
    """The outputs of the program that is linked in `folder`, for arrays given by input name."""
    inputs = [np.asarray(feeds[port.name]) for port in program.inputs]
    assert [(x.shape, x.dtype.name) for x in inputs] == [(port.shape, port.dtype) for port in program.inputs]
    outputs = [np.empty(port.shape, dtypes.to_numpy(port.dtype)) for port in program.outputs]
    weights = np.pad(program.weights, (0, -program.weights.nbytes % abi.ALIGNMENT))
    given = {abi.WEIGHTS: weights} | dict(enumerate(inputs, abi.FIRST_PORT))
    for base, array in given.items():
        (folder / f"{base}.in").write_bytes(array.tobytes())

    counts = threads, len(program.steps), Translation(program).asm.finish().registers
    blocks = program.scratch_bytes, program.thread_scratch_bytes, program.arena_bytes, weights.nbytes
    numbers = *counts, *map(abi.aligned, blocks), *(array.nbytes for array in (*inputs, *outputs))
    cpu = "max" if "bf16" in program.machine.features else program.machine.name
    if failed := int(_call([EMULATOR, "-cpu", cpu, "./model", *map(str, numbers)], folder)):
        raise StepFailed(program.steps[failed - 1].name)

    after = [(folder / f"{abi.FIRST_PORT + n}.out").read_bytes() for n in range(len(inputs) + len(outputs))]
    assert after[: len(inputs)] == [array.tobytes() for array in inputs], "an input was written"
    return [np.frombuffer(data, like.dtype).reshape(like.shape) for data, like in zip(after[len(inputs) :], outputs)]


@cache
def _driver_object():
    constants = {name: value for name, value in vars(abi).items() if name.isupper()} | {
        "POISON": POISON,
        "INTERPRET": INTERPRET,
    }
    constants |= {name: getattr(bytecode, name) for name in ("BASES", "FRAME", "KERNELS", "CLOCK", "STEP")}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "driver.c").write_text(_DRIVER)
        _call([COMPILER, "-O1", "-c", "driver.c", *(f"-D{key}={value}" for key, value in constants.items())], folder)
        return (folder / "driver.o").read_bytes()


def _call(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command[0]} ended with {done.returncode}:\n{done.stderr}"
    return done.stdout
