"""The machine's float32 FMA peak: a loop of independent multiply-adds that never touch memory."""

import numpy as np

import tilewright as tw
from tilewright import te
from tilewright.targets.cpu.hardware import host

STEPS, CHAINS, TASKS_PER_THREAD = 20_000, 12, 8


class Peak:
    def __init__(self, threads):
        lanes, tasks = host().vector_bytes // 4, TASKS_PER_THREAD * threads
        start = te.placeholder((CHAINS, lanes), name="start")

        def spin(b, ins, outs):
            with b.for_range(0, tasks, kind="parallel") as task:
                b.call_llvm(_chains(lanes), "chains", outs[0], ins[0], task)

        out = te.extern((tasks, lanes), [start], spin)
        self._kernel = tw.build(tw.create_schedule(out), [start, out], threads=threads)
        self._arrays = np.full((CHAINS, lanes), 0.5, np.float32), np.empty((tasks, lanes), np.float32)
        self._flops = 2 * lanes * CHAINS * STEPS * tasks

    def gflops(self, seconds=0.05):
        return self._flops / self._kernel.time(*self._arrays, seconds=seconds) / 1e9


def _chains(lanes):
    """Each chain is x = x * a + a, from a start of its own, so that no compiler can merge two."""
    vector, each = f"<{lanes} x float>", range(CHAINS)
    fma = f"@llvm.fmuladd.v{lanes}f32"
    lines = [
        f"declare {vector} {fma}({vector}, {vector}, {vector})",
        "define void @chains(ptr %out, ptr %start, i64 %task) {",
        "entry:",
        *(
            f"%at{n} = getelementptr {vector}, ptr %start, i64 {n}\n%s{n} = load {vector}, ptr %at{n}, align 4"
            for n in each
        ),
        "br label %loop\nloop:",
        "%i = phi i64 [0, %entry], [%next, %loop]",
        *(f"%x{n} = phi {vector} [%s{n}, %entry], [%y{n}, %loop]" for n in each),
        *(f"%y{n} = call {vector} {fma}({vector} %x{n}, {vector} %s0, {vector} %s0)" for n in each),
        f"%next = add i64 %i, 1\n%more = icmp slt i64 %next, {STEPS}\nbr i1 %more, label %loop, label %done\ndone:",
        f"%sum0 = fadd {vector} %y0, %y0",
        *(f"%sum{n} = fadd {vector} %sum{n - 1}, %y{n}" for n in each[1:]),
        f"%row = getelementptr {vector}, ptr %out, i64 %task",
        f"store {vector} %sum{CHAINS - 1}, ptr %row, align 4\nret void\n}}",
    ]
    return "\n".join(lines)
