"""A model exported to C against the same .twm file in Python, in alternating blocks of calls. It needs `cc`."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import tilewright as tw
from benchmarks.models import CASES, positive
from tilewright.export import export

CALLS = 5  # In a block.

# For each line that it is sent, it answers with the seconds of a block's quickest call.
_TIMER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "tw_m.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    tw_m_context *context;
    void *inputs[TW_M_INPUTS], *outputs[TW_M_OUTPUTS];
    if (tw_m_create("tw_m.weights", atoi(argv[1]), &context)) return 1;
    for (int n = 0; n < TW_M_INPUTS; n++) {
        size_t bytes = tw_m_input(n)->bytes;
        if (fread(inputs[n] = malloc(bytes), 1, bytes, fopen(argv[2 + n], "rb")) != bytes) return 1;
    }
    for (int n = 0; n < TW_M_OUTPUTS; n++) outputs[n] = malloc(tw_m_output(n)->bytes);
    while (getchar() != EOF) {
        double best = 1e9;
        for (int call = 0; call < CALLS; call++) {
            double start = now();
            if (tw_m_run(context, (const void *const *)inputs, outputs)) return 1;
            double seconds = now() - start;
            if (seconds < best) best = seconds;
        }
        printf("%.9f\n", best);
        fflush(stdout);
    }
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet50", choices=CASES)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--blocks", type=positive, default=30)
    options = parser.parse_args()
    case = CASES[options.model]
    with tempfile.TemporaryDirectory() as name:
        folder, inputs = Path(name), case.inputs()
        tw.compile(case.path(), shapes=case.shapes(), threads=options.threads, log=False).save(folder / "m.twm")
        model = tw.load(folder / "m.twm", options.threads)
        export(folder / "m.twm", folder)
        (folder / "timer.c").write_text(_TIMER)
        build = ["cc", "-O2", f"-DCALLS={CALLS}", "timer.c", "tw_m.o", "-lm", "-lpthread", "-o", "timer"]
        subprocess.run(build, cwd=folder, check=True)
        files = [f"input{n}" for n in range(len(model.inputs))]
        for file, port in zip(files, model.inputs):
            inputs[port.name].tofile(folder / file)

        def from_python() -> float:
            start = time.perf_counter()
            model.run(inputs)
            return time.perf_counter() - start

        command, pairs = [str(folder / "timer"), str(options.threads), *files], []
        with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as timer:
            assert timer.stdin and timer.stdout
            for _ in range(options.blocks):
                timer.stdin.write(b"\n")
                pairs.append((float(timer.stdout.readline()), min(from_python() for _ in range(CALLS))))
        subprocess.run(["cc", "example.c", "tw_m.o", "-lm", "-lpthread", "-o", "example"], cwd=folder, check=True)
        starts = []
        for _ in range(5):
            start = time.perf_counter()
            subprocess.run([folder / "example", "tw_m.weights", *files], cwd=folder, check=True, capture_output=True)
            starts.append(time.perf_counter() - start)
    in_c, in_python = (statistics.median(times) * 1e3 for times in zip(*pairs))
    ratio = statistics.median(c / python for c, python in pairs)
    print(f"{options.model}: C {in_c:.2f} ms, Python {in_python:.2f} ms; C's time over Python's {ratio:.3f}")
    print(f"the example, from process start to its end: {statistics.median(starts) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
