"""The page's sections, in order. Without an `Anatomy`, each says what it would need the source model for."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.files import PathLike, write_atomically
from tilewright.reports import markup
from tilewright.reports.markup import listing, text
from tilewright.reports.profile import plots
from tilewright.reports.profile.findings import Findings, Row
from tilewright.reports.profile.graph import fused_graph
from tilewright.reports.profile.timeline import timeline
from tilewright.reports.units import counted, duration
from tilewright.runtime.program import Program

if TYPE_CHECKING:
    from tilewright.tools.anatomy import Anatomy, Kernel

MAX_STEPS = 2000  # In the graph and in the table.
MAX_KERNELS = 200  # With their schedules and loops.
MAX_NODES = 50  # Of one kernel.
_CAVEATS = {
    "emulated": "These times are the emulator's, on this machine's CPU. They say nothing of a GPU's speed.",
    "simulated": "These times and cycles are simulated, by the NPU's cycle model. No hardware was measured.",
}


def write_page(path: PathLike, name: str, findings: Findings, anatomy: Anatomy | None) -> None:
    page = markup.document(f"Profile: {name}", _body(name, findings, anatomy), Path(__file__).with_name("page.css"))
    with write_atomically(path) as file:
        file.write(page.encode())


def _body(name: str, findings: Findings, anatomy: Anatomy | None) -> str:
    rows, program = findings.rows, findings.program
    kernels = sorted(anatomy.kernels if anatomy else (), key=lambda kernel: -_share(kernel, rows))
    links = ["#times"] * len(rows)
    for place, kernel in enumerate(kernels[:MAX_KERNELS]):
        for step in kernel.steps:
            links[step] = f"#kernel-{place}"
    figures = {
        f"Latency, {findings.basis}": duration(findings.latency) if findings.latency else "-",
        "Steps": f"{len(rows):,}",
        "Weights": plots.size(program.weights.nbytes),
        "Arena" + ", at typical sizes" * _is_dynamic(program): plots.size(program.arena_bytes),
    }
    caveat = _CAVEATS.get(findings.basis)
    return f"""<h1>Profile of {text(name)}</h1>
<p>{"<br>".join(text(line, 400) for line in findings.summary)}</p>
{f'<p class="notice">{caveat}</p>' if caveat else ""}
{markup.figures(figures)}
{_timeline(findings, links)}
<div class="columns">
<section id="graph"><h2>Fused graph</h2>{_graph(findings, anatomy, links)}</section>
<div>
<section id="roofline"><h2>{_labelled("Roofline", findings)}</h2>{_roofline(findings)}</section>
<section id="memory"><h2>Memory plan</h2>{_memory(findings, anatomy)}</section>
</div>
</div>
<section id="times"><h2>{_labelled("Time per kernel", findings)}</h2>{_times(findings, links)}</section>
<h2>Schedules and loops</h2>
{_kernels(kernels, rows) if anatomy else _needs_source("Schedules and loops need", "holds only the compiled code")}"""


def _is_dynamic(program: Program) -> bool:
    return bool(program.sizing and (program.sizing.dimensions or program.sizing.variables))


def _labelled(title: str, findings: Findings) -> str:
    return f"{title} ({findings.basis})" if findings.basis in _CAVEATS else title


def _needs_source(what: str, holds: str) -> str:
    return f'<p class="notice">{what} the source model: a .twm file {holds}. Profile the source to see them.</p>'


def _left_out(which: str, count: int, most: int) -> str:
    return f"<p>Only the {which} {most:,} of {count:,} are shown.</p>" if count > most else ""


def _timeline(findings: Findings, links: Sequence[str]) -> str:
    if not (profile := findings.npu) or not profile.simulators:
        return ""
    marks = " A red bar is a step on the CPU, with its hand-overs." * bool(profile.cpu_steps)
    return (
        f'<section id="timeline"><h2>{_labelled("Timeline", findings)}</h2>'
        f"<p>Height is the share of time that instructions hold a queue. <code>--trace</code> has each.{marks}</p>"
        f"{timeline(profile, profile.hardware.all_cores, findings.rows, links)}</section>"
    )


def _graph(findings: Findings, anatomy: Anatomy | None, links: Sequence[str]) -> str:
    program = findings.program
    if anatomy:
        reads, caption = (
            anatomy.reads,
            "<p>A box is one kernel. Point at it for its nodes, and click for its loops.</p>",
        )
    else:
        reads = ((),) * (len(program.inputs) + len(findings.rows) + len(program.outputs))
        caption = _needs_source("The edges need", "holds the steps in order, but not which tensors they share")
    drawing = fused_graph(findings, reads, links, MAX_STEPS)
    return f'{caption}{_left_out("first", len(reads), MAX_STEPS)}<div class="scrolls">{drawing}</div>'


def _roofline(findings: Findings) -> str:
    rows, roofs = findings.rows, findings.roofs
    plotted = sum(row.point is not None for row in rows)
    notes = [text(roofs.caption)]
    if plotted:
        notes.append("A larger dot takes more time.")
    if plotted < len(rows) and (plotted or roofs.peak):
        notes.append(f"Left out, with no {roofs.operations} or no bytes: {counted(len(rows) - plotted, 'step')}.")
    return f"<p>{' '.join(notes)}</p>{plots.roofline(rows, roofs) if plotted else ''}"


def _memory(findings: Findings, anatomy: Anatomy | None) -> str:
    program = findings.program
    if not program.arena_bytes:
        return "<p>No tensor passes between kernels, so the arena is empty.</p>"
    if not anatomy:
        holds = "holds the arena's size, and the offsets at which its steps' arguments start"
        # The NPU's programs have their addresses inside their instructions, and dynamic sizes make formulas of them.
        dots = "" if findings.npu or _is_dynamic(program) else plots.arena_offsets(program)
        return _needs_source("The tensors' sizes and lives need", holds) + dots
    total = plots.size(sum(each.nbytes for each in anatomy.tensors))
    on_chip = " One that stays on the chip leaves its place unused." * bool(findings.npu)
    typical = " Bytes and offsets are for typical sizes, and not for this call's." * _is_dynamic(program)
    return (
        f"<p>{counted(len(anatomy.tensors), 'tensor')} of {total} in all share {plots.size(program.arena_bytes)}."
        f"{on_chip}{typical}</p>{plots.memory_plan(anatomy.tensors, len(findings.rows), program.arena_bytes)}"
    )


def _times(findings: Findings, links: Sequence[str]) -> str:
    def cells(row: Row) -> list[str]:
        step, name, *numbers, nodes = map(text, row.cells)
        reason = f"<br>On the CPU, because {text(row.reason)}" if row.reason else ""
        return [step, f'<a href="{links[row.step]}">{name}</a>', *numbers, nodes + reason]

    styles = ["number", "wraps kernel", *["number"] * (len(findings.headings) - 3), "wraps nodes"]
    slowest = sorted(findings.rows, key=lambda row: -row.share)[:MAX_STEPS]
    table = markup.table(dict(zip(findings.headings, styles)), map(cells, slowest))
    return _left_out("slowest", len(findings.rows), MAX_STEPS) + table


def _share(kernel: Kernel, rows: Sequence[Row]) -> float:
    return sum(rows[step].share for step in kernel.steps)


def _kernels(kernels: Sequence[Kernel], rows: Sequence[Row]) -> str:
    def section(place: int, kernel: Kernel) -> str:
        steps = f"step{'s' * (len(kernel.steps) > 1)} {text(', '.join(map(str, kernel.steps)))}"
        nodes = list(dict.fromkeys(node for step in kernel.steps for node in rows[step].nodes))
        named = [f"<code>{text(node)}</code>" for node in nodes[:MAX_NODES]]
        named += [f"and {len(nodes) - MAX_NODES} more"] * (len(nodes) > MAX_NODES)
        return f"""<section id="kernel-{place}">
<h3>{text(kernel.name)}</h3>
<p><b>{_share(kernel, rows):.1%}</b> of the latency &middot; {steps}<br>{", ".join(named)}</p>
<div class="code">
<div><h4>Schedule</h4><p>{text(kernel.origin, 400)}.</p>{markup.schedule(kernel.trace)}</div>
<div>{listing("Loops", kernel.loops.splitlines())}{listing("Expression", kernel.expression.splitlines())}</div>
</div>
</section>
"""

    sections = itertools.starmap(section, enumerate(kernels[:MAX_KERNELS]))
    note = "<p>The slowest first. <code>--dump-ir</code> writes each in full, with its assembly.</p>"
    return note + _left_out("slowest", len(kernels), MAX_KERNELS) + "".join(sections)
