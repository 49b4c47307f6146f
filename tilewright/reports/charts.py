"""The report's charts, as SVG. They hold only numbers, and take their colours from the page's style sheet."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tilewright.reports.series import Convergence, Point
from tilewright.reports.units import duration

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 74, WIDTH - 26, 10, HEIGHT - 44


@dataclass(frozen=True)
class Scale:
    """An axis: the range of values that it spans, and its labelled ticks."""

    low: float
    high: float
    logarithmic: bool
    ticks: dict[float, str]

    def place(self, value: float, start: float, end: float) -> float:
        """Where a value lies between two coordinates."""
        low, high, at = (math.log(x) if self.logarithmic else x for x in (self.low, self.high, value))
        return round(start + (end - start) * (at - low) / (high - low), 1)


def log_scale(values: Sequence[float], label: Callable[[float], str]) -> Scale:
    """A logarithmic axis around the values, with the roundest ticks that still number three or more."""
    low, high = min(values) / 1.15, max(values) * 1.15
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    for mantissas in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), [tenths / 10 for tenths in range(10, 100)]):
        ticks = [tick for decade in decades for m in mantissas if low <= (tick := m * 10.0**decade) <= high]
        if len(ticks) >= 3:
            break
    return Scale(low, high, True, {tick: label(tick) for tick in ticks[:: math.ceil(len(ticks) / 7)]})


def count_scale(count: int) -> Scale:
    step = next(m * 10**power for power in range(19) for m in (1, 2, 5) if count <= 6 * m * 10**power)
    return Scale(0, count, False, {tick: f"{tick:,}" for tick in range(0, count + 1, step)})


@dataclass(frozen=True)
class Plot:
    x: Scale
    y: Scale

    def at(self, point: Point) -> str:
        return f"{self.x.place(point[0], LEFT, RIGHT)} {self.y.place(point[1], BOTTOM, TOP)}"

    def dots(self, points: Iterable[Point], style: str) -> str:
        # A stroke of no length with round caps is a dot, in a third of the bytes of a <circle>.
        return f'<path class="{style}" d="{"".join(f"M{self.at(point)}h0" for point in points)}"/>'

    def line(self, points: Iterable[Point], style: str) -> str:
        return f'<path class="{style}" d="M{"L".join(map(self.at, points))}"/>'

    def svg(self, x_title: str, y_title: str, *marks: str) -> str:
        parts = []
        for tick, label in self.x.ticks.items():
            x = self.x.place(tick, LEFT, RIGHT)
            parts.append(f'<path class="grid" d="M{x} {TOP}V{BOTTOM}"/><text x="{x}" y="{BOTTOM + 17}">{label}</text>')
        for tick, label in self.y.ticks.items():
            y = self.y.place(tick, BOTTOM, TOP)
            parts.append(f'<path class="grid" d="M{LEFT} {y}H{RIGHT}"/>')
            parts.append(f'<text class="left" x="{LEFT - 7}" y="{y}" dy="4">{label}</text>')
        return (
            f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{y_title} against {x_title}">{"".join(parts)}'
            f'<path class="axis" d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}"/>'
            f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 6}">{x_title}</text>'
            f'<text transform="translate(12 {(TOP + BOTTOM) // 2}) rotate(-90)">{y_title}</text>{"".join(marks)}</svg>'
        )


def convergence_chart(curve: Convergence, trials: int) -> str:
    # A running job may have added trials since they were counted.
    last = max(trials, int(curve.measured[-1][0]))
    times = [seconds for _, seconds in curve.measured + curve.improvements]
    plot = Plot(count_scale(last), log_scale(times, duration))
    ends = [number for number, _ in curve.improvements[1:]] + [last]
    stairs = [(x, seconds) for (start, seconds), end in zip(curve.improvements, ends) for x in (start, end)]
    marks = plot.dots(curve.measured, "dots"), plot.line(stairs, "best"), plot.dots(curve.improvements[-1:], "record")
    return plot.svg("trial", "time", *marks)


def error_chart(confirmed: Sequence[Point], others: Sequence[Point]) -> str:
    """Of errors and times. An error of 0, which is float32's, stands at the left edge."""
    least = min([error for error, _ in (*confirmed, *others) if error] or [1e-3]) / 10
    sure, unsure = ([(error or least, seconds) for error, seconds in points] for points in (confirmed, others))
    errors, times = zip(*sure, *unsure)
    plot = Plot(log_scale([*errors, 10 * least], "{:.0e}".format), log_scale(times, duration))
    return plot.svg("relative error", "time", plot.dots(unsure, "dots"), plot.dots(sure, "record"))


def prediction_chart(points: Sequence[Point]) -> str:
    scale = log_scale([seconds for point in points for seconds in point], duration)
    plot = Plot(scale, scale)
    diagonal = plot.line([(scale.low, scale.low), (scale.high, scale.high)], "ideal")
    return plot.svg("measured", "predicted", plot.dots(points, "dots predicted"), diagonal)
