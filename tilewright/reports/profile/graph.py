"""The fused graph, drawn as a list in the order of execution. An edge that skips rows runs in a lane to their left."""

from collections.abc import Sequence

from tilewright.reports.markup import text
from tilewright.reports.profile.findings import Findings, Row
from tilewright.reports.profile.plots import tooltip
from tilewright.runtime.ports import Port

WIDTH, PITCH, BOX = 520, 28, 19
LANE, MAX_LANES_WIDTH = 10, 110
BOX_RIGHT, TIME_RIGHT, BAR_LEFT = 372, 432, 440
CHARACTER = 6.7  # The width of one in a box.
_ARROW = '<marker id="tip" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="5" markerHeight="5" orient="auto">'


def fused_graph(findings: Findings, reads: Sequence[Sequence[int]], links: Sequence[str], most: int) -> str:
    """Draws the first `most` vertices. `links` has the address of each step's kernel."""
    inputs, rows, outputs = findings.program.inputs, findings.rows, findings.program.outputs
    reads = reads[:most]
    lanes = _lanes(reads)
    count = max(lanes.values(), default=0) + 1
    lane = min(LANE, MAX_LANES_WIDTH / count)
    left = 4 + count * lane

    def edge(source: int, reader: int) -> str:
        top, bottom = source * PITCH, reader * PITCH
        if reader == source + 1:
            path = f"M{left + 24:.1f} {top + BOX}V{bottom}"
        else:
            x = left - 12 - lanes[source] * lane
            path = f"M{left:.1f} {top + BOX - 5}H{x:.1f}V{bottom + 6}H{left:.1f}"
        return f'<path class="edge" data-from="{source}" data-to="{reader}" d="{path}"/>'

    def box(label: str, style: str) -> str:
        fits = int((BOX_RIGHT - left - 12) / CHARACTER)
        shown = text(label, fits if len(label) <= fits else fits - len(" ... "))
        return (
            f'<rect class="{style}" x="{left:.1f}" width="{BOX_RIGHT - left:.1f}" height="{BOX}" rx="4"/>'
            f'<text class="name" x="{left + 6:.1f}" y="13.5">{shown}</text>'
        )

    def port(each: Port) -> str:
        return f"<title>{text(str(each))}</title>{box(str(each), 'port')}"

    slowest = max((row.share for row in rows), default=0) or 1

    def step(row: Row) -> str:
        length = (WIDTH - BAR_LEFT - 1) * row.share / slowest
        style = "host" if row.reason else "box"
        return (
            f'<a href="{links[row.step]}">{tooltip(row)}{box(f"{row.step} {row.name}", style)}'
            f'<text class="left" x="{TIME_RIGHT}" y="13.5">{row.time}</text>'
            f'<rect class="solid" x="{BAR_LEFT}" y="4" width="{length:.1f}" height="11" rx="2"/></a>'
        )

    vertices = [*map(port, inputs[:most]), *map(step, rows[:most]), *map(port, outputs[:most])][:most]
    return (
        f'<svg viewBox="0 -1 {WIDTH} {len(vertices) * PITCH}" role="img" aria-label="The fused graph">'
        f'{_ARROW}<polygon points="0,0 6,3 0,6"/></marker>'
        + "".join(edge(source, reader) for reader, sources in enumerate(reads) for source in sources)
        + "".join(f'<g transform="translate(0 {n * PITCH})">{vertex}</g>\n' for n, vertex in enumerate(vertices))
        + "</svg>"
    )


def _lanes(reads: Sequence[Sequence[int]]) -> dict[int, int]:
    """The lane of each vertex that is read from afar. Short spans take the inner lanes, so that few edges cross."""
    last = {source: reader for reader, sources in enumerate(reads) for source in sources if reader > source + 1}
    taken: list[set[int]] = [set() for _ in reads]
    lanes = {}
    for source in sorted(last, key=lambda source: last[source] - source):
        span = taken[source : last[source]]
        used = set().union(*span)
        lanes[source] = next(lane for lane in range(len(used) + 1) if lane not in used)
        for lanes_in_row in span:
            lanes_in_row.add(lanes[source])
    return lanes
