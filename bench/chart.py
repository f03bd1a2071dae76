"""The SVG chart: bars for the races between contestants, and curves for the long run."""

import math
import textwrap
from html import escape
from statistics import median

from .results import Figure, Result

WIDTH = 900
MARGIN = 20
PANEL_WIDTH = (WIDTH - 2 * MARGIN) // 3
PANEL_HEIGHT = 190
CURVES_HEIGHT = 320
INK = "#222222"
# Distinct under the common kinds of colour blindness.
COLOURS = {"mqstore": "#0072b2", "table": "#d55e00", "PgQ": "#009e73", "WAL": "#999999", "Redis": "#cc79a7",
           "jsonb table": "#e69f00", "1.1": "#56b4e9"}


def text(x: float, y: float, words: str, anchor: str = "start", bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{weight}>{escape(words)}</text>'


def line(points: list[tuple[float, float]], colour: str, width: float = 1, dashed: bool = False) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    dashes = ' stroke-dasharray="5 4"' if dashed else ""
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"{dashes}/>'


def short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def bars(figure: Figure, left: float, top: float) -> list[str]:
    parts = [text(left, top + 14 * row, words, bold=True) for row, words in enumerate(textwrap.wrap(figure.work, 38))]
    start = left + 74
    scale = (PANEL_WIDTH - 136) / max(max(values) for values in figure.samples.values())
    for row, (name, values) in enumerate(figure.samples.items()):
        y = top + 44 + 21 * row
        parts += [text(start - 6, y + 4, name, "end"),
                  f'<rect x="{start}" y="{y - 8}" width="{median(values) * scale:.1f}" height="16" '
                  f'fill="{COLOURS[name]}"/>',
                  line([(start + min(values) * scale, y), (start + max(values) * scale, y)], INK),
                  text(start + max(values) * scale + 5, y + 4, short(median(values)))]
    return parts


def ticks(highest: float) -> list[float]:
    """Round values from 0 to at least `highest`."""
    power = 10 ** math.floor(math.log10(highest / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= highest)
    return [step * count for count in range(math.ceil(highest / step) + 1)]


def curves(result: Result, top: float) -> list[str]:
    left, right, bottom = MARGIN + 45, WIDTH - 190, top + CURVES_HEIGHT - 55
    rates = ticks(max(max(values) for values in result.curves.values()))
    times = ticks(result.curve_step_s * max(len(values) for values in result.curves.values()))

    def point(seconds: float, rate: float) -> tuple[float, float]:
        return left + (right - left) * seconds / times[-1], bottom - (bottom - top - 20) * rate / rates[-1]

    parts = [text(MARGIN, top, "Sending and consuming beside an open REPEATABLE READ transaction", bold=True),
             text((left + right) / 2, bottom + 36, "seconds of work beside the transaction", "middle")]
    for rate in rates:
        parts += [line([point(0, rate), point(times[-1], rate)], "#dddddd"),
                  text(left - 6, point(0, rate)[1] + 4, short(rate), "end")]
    parts += [text(point(seconds, 0)[0], bottom + 18, f"{seconds:g}", "middle") for seconds in times]
    for row, (name, values) in enumerate(result.curves.items()):
        colour, dashed, y = COLOURS[name.partition(",")[0]], "without" in name, top + 30 + 20 * row
        points = [point((step + 0.5) * result.curve_step_s, rate) for step, rate in enumerate(values)]
        parts += [line(points, colour, 2, dashed), line([(right + 15, y), (right + 40, y)], colour, 2, dashed),
                  text(right + 46, y + 4, name)]
    return parts


def chart(results: list[Result]) -> str:
    races = [figure for result in results for figure in result.figures
             if figure.unit == "msg/s" and "mqstore" in figure.samples and set(figure.samples) <= set(COLOURS)
             and set(figure.samples) != {"mqstore", "1.1"}]
    parts = [text(MARGIN, 24, "Messages a second. A bar is the median round; its line spans the slowest and the "
                              "fastest. Each panel has its own scale.")]
    height = 56
    for place, figure in enumerate(races):
        parts += bars(figure, MARGIN + PANEL_WIDTH * (place % 3), height + PANEL_HEIGHT * (place // 3))
    height += PANEL_HEIGHT * math.ceil(len(races) / 3)
    for result in results:
        if result.curves:
            parts += curves(result, height)
            height += CURVES_HEIGHT
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
                      f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="{INK}">',
                      '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
