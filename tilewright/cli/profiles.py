"""How `tilewright profile` prints its result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.cli.printing import show, show_json, table, warn
from tilewright.reports.kernel_table import HEADINGS, UNTIMED, UNTIMED_HEADINGS, cells, summary, untimed_rows

if TYPE_CHECKING:
    from tilewright.tools.profile.kernels import KernelProfile, Profile

TOLERANCE = 0.05  # Of the latency: kernels that add up to more than that beyond it are worth a warning.


def show_profile(
    profile: Profile, threads: int, call: Mapping[str, Any], *, slowest_first: bool, as_json: bool
) -> None:
    kernels = sorted(profile.kernels, key=lambda kernel: -kernel.seconds) if slowest_first else profile.kernels
    if (excess := -profile.overhead / profile.latency) > TOLERANCE:
        warn(f"the kernels add up to {excess:.0%} more than the latency; time more runs, or a quieter machine")
    if as_json:
        _show_json(profile, kernels, threads, call)
    else:
        _show_table(profile, kernels, threads)


def _show_json(profile: Profile, kernels: Sequence[KernelProfile], threads: int, call: Mapping[str, Any]) -> None:
    levels = [
        {**vars(level), "capacity": level.capacity if math.isfinite(level.capacity) else None}
        for level in (profile.roofline.levels if profile.roofline else ())
    ]
    show_json(
        {
            "latency": profile.latency,
            "kernel_seconds": profile.kernel_seconds,
            "overhead": profile.overhead,
            "runs": profile.runs,
            "threads": threads,
            "device": profile.device,
            **call,
            "roofline": profile.roofline and {"gflops": profile.roofline.gflops, "levels": levels},
            "kernels": kernels,
        }
    )


def _show_table(profile: Profile, kernels: Sequence[KernelProfile], threads: int) -> None:
    latency = profile.latency
    rest = ["", "(call overhead)", f"{profile.overhead * 1e3:.4f}", f"{profile.overhead / latency:.1%}", *[""] * 5]
    show("\n".join(table([HEADINGS, *map(cells, kernels), rest], numbers=[0, *range(2, 7)])))
    show("\n".join(["", *summary(profile, threads)]))
    if rows := untimed_rows(kernels):
        show("\n".join(["", UNTIMED, *table([UNTIMED_HEADINGS, *rows], numbers=[0, *range(2, 9)])]))
