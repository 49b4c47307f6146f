"""How `tilewright profile` and `tilewright bench` print an NPU's simulated cycles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.cli.printing import milliseconds, show, show_json, show_on_cpu, table
from tilewright.cli.profiles import shortened

if TYPE_CHECKING:
    from tilewright.driver.npu_profile import Figures, LayerProfile, NpuProfile

HEADINGS = ["step", "layer", "cycles", "share", "MAC util", "DRAM kB", "activ. kB", "largest stall", "nodes"]


def show_simulated_latency(profile: NpuProfile, call: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:
        show_json({**_latency_fields(profile), **call})
    else:
        show(_latency_line(profile))


def show_npu_profile(profile: NpuProfile, call: Mapping[str, Any], *, slowest_first: bool, as_json: bool) -> None:
    layers = sorted(profile.layers, key=lambda layer: -layer.figures.cycles) if slowest_first else profile.layers
    if as_json:
        rows = [{**{k: v for k, v in vars(each).items() if k != "figures"}, **vars(each.figures)} for each in layers]
        hardware = profile.hardware if profile.simulators else None
        show_json({**_latency_fields(profile), **call, **vars(profile.total), "hardware": hardware, "layers": rows})
    else:
        _show_table(profile, layers)


def _latency_fields(profile: NpuProfile) -> dict[str, Any]:
    cycles, host = profile.total.cycles, profile.total.host_cycles
    return {"latency": profile.seconds(cycles), "cycles": cycles, "host_cycles": host, "cpu_steps": profile.cpu_steps}


def _latency_line(profile: NpuProfile) -> str:
    npu, cycles = profile.hardware, profile.total.cycles
    shares = f"cores: {npu.cores}" if profile.simulators else "no step runs on the NPU"
    if profile.simulators and profile.cpu_steps:
        shares += f", steps on the CPU: {profile.cpu_steps}, their cycles: {profile.total.host_cycles:,}"
    return (
        f"{cycles:,} simulated cycles, a simulated {milliseconds(profile.seconds(cycles))} at {npu.clock_mhz} MHz "
        f"({shares})"
    )


def _show_table(profile: NpuProfile, layers: Sequence[LayerProfile]) -> None:
    show("\n".join(table([HEADINGS, *(cells(layer, profile) for layer in layers)], numbers=[0, *range(2, 7)])))
    show("\n".join(["", *summary(profile)]))
    show_on_cpu([(node, x.reason) for x in profile.layers if x.reason for node in x.nodes or [x.name]])


def summary(profile: NpuProfile) -> Iterator[str]:
    total = profile.total
    yield _latency_line(profile)
    if profile.simulators:
        yield f"multiply-adds: {total.offloaded_macs:.1%} on the NPU, at {total.mac_utilization:.1%} of its capacity"
        yield (
            f"DRAM: {total.dram_bytes:,} bytes, of which {total.dram_activation_bytes:,} are activations; "
            f"link: {total.link_bytes:,} bytes"
        )
        shares = {"busy": total.busy["matrix"], **_array_stalls(total)}
        whole = max(sum(shares.values()), 1)
        yield "the arrays' time: " + ", ".join(f"{name} {part / whole:.1%}" for name, part in shares.items() if part)


def _array_stalls(figures: Figures) -> dict[str, int]:
    """The largest first."""
    from tilewright.runtime.npu.counters import ARRAY_STALLS

    return dict(sorted(((cause, figures.stalls[cause]) for cause in ARRAY_STALLS), key=lambda item: -item[1]))


def cells(layer: LayerProfile, profile: NpuProfile) -> list[str]:
    figures, numbers = layer.figures, ["CPU", "-", "-", "-"]
    time = f"{figures.cycles:,}", f"{figures.cycles / max(profile.total.cycles, 1):.1%}"
    if layer.device == "npu":
        cause, stalled = next(iter(_array_stalls(figures).items()))
        numbers = [
            f"{figures.mac_utilization:.1%}" if figures.macs else "-",
            f"{figures.dram_bytes / 1e3:,.1f}",
            f"{figures.dram_activation_bytes / 1e3:,.1f}",
            f"{cause} {stalled / (figures.cycles * profile.hardware.cores):.0%}" if stalled else "-",
        ]
    return [str(layer.step), layer.name, *time, *numbers, shortened(layer.nodes) or "-"]
