"""How steady the NPU's planner is: small networks on seeded descriptions, at O1 and O2, and with one resource doubled.

All cycles are simulated, so the figures do not depend on the host.
"""

import argparse
import random
from concurrent.futures import ProcessPoolExecutor

import tilewright as tw
from tests.targets.npu.networks import tall_network, window_network

CHOICES = {
    "cores": (1, 2, 3, 4, 8),
    "chips": (1, 1, 1, 2),
    "array_rows": (8, 16, 32),
    "array_columns": (8, 16, 32),
    "scratchpad_bytes": (1 << 13, 1 << 15, 1 << 17),
    "accumulator_bytes": (1 << 12, 1 << 14, 1 << 16),
    "vector_lanes": (8, 32),
    "dram_bytes_per_cycle": (4, 16, 64),
    "dram_latency": (20, 100),
    "link_bytes_per_cycle": (1, 8, 64),
    "chip_link_bytes_per_cycle": (2, 16),
}
RESOURCES = [name for name in CHOICES if "bytes" in name]


def description(rng: random.Random) -> dict:
    return {name: rng.choice(values) for name, values in CHOICES.items()}


def target_of(fields: dict) -> str:
    return "npu:" + ",".join(f"{name}={value}" for name, value in fields.items())


def ratios(seed: int) -> tuple[str, float, float]:
    """The resource that is doubled, O2's cycles over O1's, and the cycles with twice of it over those without."""
    fields, (model, feeds) = description(random.Random(seed)), (window_network, tall_network)[seed % 2](seed)
    resources = [name for name in RESOURCES if fields["chips"] > 1 or not name.startswith("chip")]
    name = resources[seed // 2 % len(resources)]

    def cycles(level: int, given: dict) -> int:
        compiled = tw.compile(model, target_of(given), opt_level=level, log=False, threads=1)
        compiled.run(feeds)  # The simulator checks for races and uninitialised reads.
        total = tw.profile(compiled).total
        return total.cycles - total.host_cycles

    usual = cycles(2, fields)
    return name, usual / cycles(1, fields), cycles(2, fields | {name: 2 * fields[name]}) / usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(ratios, range(parser.parse_args().seeds)))
    print(f"O2 over O1: at most {max(row[1] for row in rows):.3f}")
    for name in RESOURCES:
        found = {seed: ratio for seed, (doubled, _, ratio) in enumerate(rows) if doubled == name}
        over = {seed: round(ratio, 3) for seed, ratio in found.items() if ratio > 1.02}
        print(f"twice the {name}: at most {max(found.values(), default=1):.3f} of {len(found)}; over 1.02: {over}")


if __name__ == "__main__":
    main()
