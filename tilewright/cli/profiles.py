"""How `tilewright profile` prints its result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.cli.printing import milliseconds, show, show_json, table, warn

if TYPE_CHECKING:
    from tilewright.driver.profile import KernelProfile, Profile

HEADINGS = ["step", "kernel", "ms", "share", "GFLOP/s", "GB/s", "roofline", "bound", "nodes"]
NODES_WIDTH = 72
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


def summary(profile: Profile, threads: int) -> Iterator[str]:
    latency, roofline = profile.latency, profile.roofline
    yield (
        f"latency {milliseconds(latency)}, kernels {milliseconds(profile.kernel_seconds)} "
        f"({profile.kernel_seconds / latency:.1%}) (runs: {profile.runs}, {timed_on(profile.device, threads)})"
    )
    if roofline:
        reading = ", ".join(f"{level.name} {level.gbps:.1f} GB/s" for level in roofline.levels)
        yield f"roofline: compute {roofline.gflops:.1f} GFLOP/s, {reading}"
    if profile.ran is not None and any(kernel.nbytes is None for kernel in profile.kernels):
        yield "a kernel that takes its sizes as it runs has no count of its flops and bytes"


def timed_on(device: str | None, threads: int) -> str:
    if device == "emulator":
        return "emulated, which says nothing of a GPU's speed"
    return f"on the {device}" if device else f"threads: {threads}"


def cells(kernel: KernelProfile) -> list[str]:
    figures = [(kernel.gflops, ".1f"), (kernel.gbps, ".1f"), (kernel.roofline_share, ".0%")]
    return [
        str(kernel.step),
        kernel.name,
        f"{kernel.seconds * 1e3:.4f}",
        f"{kernel.share:.1%}",
        *("-" if figure is None else format(figure, form) for figure, form in figures),
        kernel.bound or "-",
        shortened(kernel.nodes) or "-",
    ]


def shortened(names: Sequence[str]) -> str:
    """The first name and as many more as fit. A long name is a path, whose end says the most."""
    count = min(len(names), 1)
    while count < len(names) and len(", ".join(names[: count + 1])) <= NODES_WIDTH:
        count += 1
    text = ", ".join(names[:count])
    if len(text) > NODES_WIDTH:
        text = "..." + text[3 - NODES_WIDTH :]
    return f"{text} (+{len(names) - count} more)" if count < len(names) else text
