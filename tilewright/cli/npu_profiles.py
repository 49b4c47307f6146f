"""How `tilewright profile` and `tilewright bench` print an NPU's simulated cycles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.cli.printing import show, show_json, show_on_cpu, show_result, table
from tilewright.reports.npu_table import HEADINGS, cells, latency_line, summary

if TYPE_CHECKING:
    from tilewright.runtime.cycles import LayerProfile, NpuProfile


def show_simulated_latency(profile: NpuProfile, call: Mapping[str, Any], *, as_json: bool) -> None:
    show_result(latency_line(profile), as_json, **{**_latency_fields(profile), **call})


def show_npu_profile(profile: NpuProfile, call: Mapping[str, Any], *, slowest_first: bool, as_json: bool) -> None:
    layers = sorted(profile.layers, key=lambda layer: -layer.figures.cycles) if slowest_first else profile.layers
    if as_json:
        rows = [{**{k: v for k, v in vars(each).items() if k != "figures"}, **vars(each.figures)} for each in layers]
        hardware = profile.hardware if profile.simulators else None
        whole = {key: getattr(profile, key) for key in ("utilization", "limit", "loads", "energy", "energy_parts")}
        whole |= {**_latency_fields(profile), **call, **vars(profile.total)}
        show_json({**whole, "hardware": hardware, "layers": rows})
    else:
        _show_table(profile, layers)


def _latency_fields(profile: NpuProfile) -> dict[str, Any]:
    cycles, host = profile.total.cycles, profile.total.host_cycles
    fields = {"latency": profile.seconds(cycles), "cycles": cycles, "host_cycles": host, "cpu_steps": profile.cpu_steps}
    return fields if profile.interval is None else fields | {"interval": profile.interval}


def _show_table(profile: NpuProfile, layers: Sequence[LayerProfile]) -> None:
    show("\n".join(table([HEADINGS, *(cells(layer, profile) for layer in layers)], numbers=[0, *range(2, 7)])))
    show("\n".join(["", *summary(profile)]))
    show_on_cpu([(node, x.reason) for x in profile.layers if x.reason for node in x.nodes or [x.name]])
