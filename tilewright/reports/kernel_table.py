"""The table of a measured profile, which the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tilewright.reports.units import milliseconds
from tilewright.runtime.device import EMULATED

if TYPE_CHECKING:
    from tilewright.tools.profile.kernels import KernelProfile, Profile

HEADINGS = ["step", "kernel", "ms", "share", "GFLOP/s", "GB/s", "roofline", "bound", "nodes"]
UNTIMED_HEADINGS = [
    "step",
    "kernel",
    "transactions",
    "MB moved",
    "useful",
    "conflicts",
    "registers",
    "spills",
    "occupancy",
]
UNTIMED = "not timed: counted by the emulator on two blocks of each launch, and by ptxas if it is installed"
NODES_WIDTH = 72


def cells(kernel: KernelProfile) -> list[str]:
    figures = [(kernel.gflops, ".1f"), (kernel.gbps, ".1f"), (kernel.roofline_share, ".0%")]
    return [
        str(kernel.step),
        kernel.name,
        f"{kernel.seconds * 1e3:.4f}",
        f"{kernel.share:.1%}",
        *("-" if figure is None else format(figure, form) for figure, form in figures),
        (kernel.bound or "-") + f", in {kernel.arithmetic}" * bool(kernel.arithmetic),
        shortened(kernel.nodes) or "-",
    ]


def untimed_rows(kernels: Sequence[KernelProfile]) -> list[list[str]]:
    """None at all unless they are a GPU's, and something is known of them."""
    rows = []
    for kernel in kernels:
        if (x := kernel.untimed) and (x.transactions, x.registers) != (None, None):
            figures = {**vars(x), "moved_bytes": x.moved_bytes and x.moved_bytes / 1e6}.values()
            forms = zip(figures, (",", ".3f", ".0%", ",", "", "", ".0%"))
            rows.append([str(kernel.step), kernel.name, *("-" if n is None else format(n, form) for n, form in forms)])
    return rows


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
    if device == EMULATED:
        return "emulated, which says nothing of a GPU's speed"
    return f"on the {device}" if device else f"threads: {threads}"


def shortened(names: Sequence[str]) -> str:
    """The first name and as many more as fit. A long name is a path, whose end says the most."""
    count = min(len(names), 1)
    while count < len(names) and len(", ".join(names[: count + 1])) <= NODES_WIDTH:
        count += 1
    text = ", ".join(names[:count])
    if len(text) > NODES_WIDTH:
        text = "..." + text[3 - NODES_WIDTH :]
    return f"{text} (+{len(names) - count} more)" if count < len(names) else text
