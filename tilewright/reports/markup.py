"""The parts of an HTML page that needs no scripts and no network. Users' text enters a page only through `text`."""

import html
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tilewright.reports.units import counted
from tilewright.tuning_logs.readable import printable, read_trace

MAX_LINES = 200

# Should escaping ever fail, the browser still runs and fetches nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def text(raw: str, limit: int = 200) -> str:
    return html.escape(printable(raw, limit))


def document(title: str, body: str, *more_styles: Path) -> str:
    sheets = Path(__file__).with_name("report.css"), *more_styles
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{text(title)}</title>
<style>{"".join(sheet.read_text(encoding="utf-8") for sheet in sheets)}</style>
</head>
<body>
{body}
</body>
</html>
"""


def figures(values: Mapping[str, str]) -> str:
    """A row of cards, each with a value above its label."""
    cards = (f"<section><b>{text(value)}</b>{text(label)}</section>" for label, value in values.items())
    return f'<div class="figures">{"".join(cards)}</div>'


def table(columns: Mapping[str, str], rows: Iterable[Sequence[str]]) -> str:
    """`columns` maps each heading to its style. The cells are HTML."""

    def row(tag: str, cells: Iterable[str]) -> str:
        styled = (f'<{tag} class="{style}">{cell}</{tag}>' for style, cell in zip(columns.values(), cells))
        return f"<tr>{''.join(styled)}</tr>\n"

    return f"<table>{row('th', columns)}{''.join(row('td', cells) for cells in rows)}</table>"


def listing(title: str, lines: Sequence[str]) -> str:
    shown = [text(line, 4000) for line in lines[:MAX_LINES]]
    if len(lines) > MAX_LINES:
        shown.append(f"... and {counted(len(lines) - MAX_LINES, 'more line')}")
    joined = "\n".join(shown)
    return f"<h4>{title}</h4><pre>{joined}</pre>" if lines else ""


def schedule(trace: str) -> str:
    """A schedule's decisions, and then its primitives."""
    readable = read_trace(trace)
    rows = [[text(name), f"<code>{text(str(value))}</code>"] for name, value in readable.decisions.items()]
    decisions = table({"Decision": "wraps", "Value": "wraps"}, rows[:MAX_LINES]) if rows else ""
    return decisions + listing("Steps", readable.steps)
