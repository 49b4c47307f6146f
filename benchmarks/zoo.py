"""Speed on 27 architectures from vision, detection, speech, text and generation, worst first.

Each is timed as in `benchmarks.latency`, which explains the columns. The held-out third must not be profiled.
"""

import argparse
import sys

from benchmarks.latency import (
    EXTRAS,
    RIVALS,
    Options,
    add_timing_arguments,
    describe,
    measure,
    print_row,
    print_summary,
)
from benchmarks.models import add_case_arguments, chosen_cases
from benchmarks.zoo_cases import SETS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_arguments(parser, default="profiled", sets=SETS)
    add_timing_arguments(parser, seconds=1.0, rounds=3)
    arguments = vars(parser.parse_args())
    cases, as_json = chosen_cases(arguments.pop("cases"), SETS), arguments.pop("json")
    arguments["without"] += ["torch", *EXTRAS]
    options = Options(**arguments)
    if set(RIVALS) <= set(options.without):
        parser.error(f"keep one of {' and '.join(RIVALS)} to compare with")

    print(describe(options), file=sys.stderr)
    rows = []
    for case in cases:
        rows.append(measure(case, options))
        print(f"{case.name}: {', '.join(f'{x:.2f}x {name}' for name, x in rows[-1].speedups.items())}", file=sys.stderr)
    rows.sort(key=lambda row: row.speedups["untuned"])
    for row in () if as_json else rows:
        print_row(row, with_heading=row is rows[0])
    print_summary(rows, options, as_json)


if __name__ == "__main__":
    main()
