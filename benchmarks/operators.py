"""Every family of operators, at small and large sizes drawn from a seed, beside ONNX Runtime and the roofline.

python -m benchmarks.operators [--seed 0] [--draws 4] [FAMILY or FAMILY:DRAW ...]
python -m benchmarks.operators --widths

Speed is ONNX Runtime's time over ours, untuned, and the worst comes first. Roofline is the least time that the
arithmetic and the bytes of our kernels allow, over ours. With --widths, each number of channels, group width and head
size is timed beside the next multiple of 16, and the figure is its time over that one's.
"""

import argparse
import statistics
import sys
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns, time_block
from benchmarks.models import positive
from benchmarks.operator_cases import FAMILIES, Draw
from benchmarks.reference import onnxruntime_session, relative_error
from tilewright.driver.roofline import RooflineMeter
from tilewright.runtime.model import bind
from tilewright.tools.profile.kernels import least_nanoseconds

BLOCK_SECONDS, ROUNDS = 0.015, 3
NOTICEABLE_SECONDS = 50e-6  # A shorter case mostly times the call.
WIDTHS = {
    "conv": (20, 24, 40, 57, 72, 100),
    "grouped_conv": (4, 8, 12, 20, 24, 40, 56),
    "depthwise": (20, 24, 40, 57, 72, 100),
    "attention": (20, 26, 36, 40, 56, 72),
}


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    speed: float
    roofline: float
    error: float

    def __str__(self):
        figures = f"{self.speed:6.2f}x {self.roofline:9.0%} {self.seconds * 1e6:9.0f} {self.error:8.0e}"
        return f"{figures}  {self.name}"


def drawn(family, seed, number, *fixed):
    """Odd draws are large."""
    draw = Draw(np.random.default_rng([seed, zlib.crc32(family.encode()), number]), large=number % 2 == 1)
    words = FAMILIES[family](draw, *fixed)
    return f"{family}:{number} {words}", draw.model(), draw.feeds


def in_turns(runs):
    return take_turns({name: partial(time_block, run, BLOCK_SECONDS) for name, run in runs.items()}, 0, ROUNDS)


def measure(case, options, roofline):
    name, source, feeds = case
    model = tw.compile(source, options.target, threads=options.threads, log=False)
    session = onnxruntime_session(source.SerializeToString(), options.threads)
    runs = {"ours": partial(model.run, feeds), "peer": partial(session.run, None, feeds)}
    error, times = relative_error(runs["ours"](), runs["peer"]()), in_turns(runs)
    seconds, least = statistics.median(times["ours"]), float("nan")
    with suppress(tw.UnsupportedError):  # A model that is compiled for its values has no one program.
        program = bind(model, feeds)[0].program
        level = roofline.level(program.weights.nbytes)
        least = sum(least_nanoseconds(step, roofline, level)[0] or 0 for step in program.steps) * 1e-9
    return Row(name, seconds, median_ratio(times["peer"], times["ours"]), least / seconds, error)


def compare_widths(family, number, options):
    for width in WIDTHS[family]:
        cases = {size: drawn(family, options.seed, number, size) for size in (width, -(-width // 16) * 16)}
        runs = {
            size: partial(tw.compile(source, options.target, threads=options.threads, log=False).run, feeds)
            for size, (_, source, feeds) in cases.items()
        }
        yield median_ratio(*in_turns(runs).values()), cases[width][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=positive, default=4, help="of each family")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--widths", action="store_true")
    options = parser.parse_args()
    wanted = [
        (family, number)
        for family, _, own in (
            each.partition(":") for each in options.families or (WIDTHS if options.widths else FAMILIES)
        )
        for number in ([int(own)] if own else range(options.draws))
    ]
    if options.widths:
        for ratio, name in sorted((x for case in wanted for x in compare_widths(*case, options)), reverse=True):
            print(f"{ratio:5.2f}  {name}")
        return

    roofline, rows = RooflineMeter(options.threads).measure(), []
    for family, number in wanted:
        rows.append(measure(drawn(family, options.seed, number), options, roofline))
        print(rows[-1], file=sys.stderr)
    print("  speed  roofline        us    error", *sorted(rows, key=lambda row: row.speed), sep="\n")
    long = [row.speed for row in rows if row.seconds > NOTICEABLE_SECONDS]
    print(
        f"geometric mean {statistics.geometric_mean(row.speed for row in rows):.2f}x; "
        f"{sum(speed < 0.9 for speed in long)} of the {len(long)} cases over 50 us are under 0.9x"
    )


if __name__ == "__main__":
    main()
