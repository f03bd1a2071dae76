"""The Markdown tables, and the page that holds them."""

import math
import re
from pathlib import Path
from statistics import median
from typing import Iterable, Optional

from .chart import chart
from .results import Figure, Result, Target

BEGIN = "<!-- results: rewritten by make bench -->"
END = "<!-- end of results -->"
VERDICTS = {True: "yes", False: "**no**", None: "not measured"}


def number(value: float) -> str:
    """Three significant digits, or all of a whole number below 10,000."""
    if value == 0 or (abs(value) < 10_000 and value == int(value)):
        return f"{value:,.0f}"
    digits = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, digits):,.{max(digits, 0)}f}"


def summary(values: list[float], unit: str = "") -> str:
    """The median, then the lowest and the highest round."""
    spread = f" ({number(min(values))}–{number(max(values))})" if len(values) > 1 else ""
    return f"{number(median(values))} {unit}".strip() + spread if values else ""


def comparison(figure: Figure, against: Optional[str]) -> list[str]:
    if against not in figure.samples:
        return [against or "", ""]
    return [f"{against}: {summary(figure.samples[against])}", summary(figure.ratios(against), "×")]


def bound(figure: Figure, target: Target) -> str:
    limit = f"≥ {target.at_least:,g}" if target.at_least is not None else f"≤ {target.at_most:,g}"
    return f"{limit} {'×' if target.against else figure.unit}".strip()


def rows(figure: Figure, tails: list[list[str]]) -> list[list[str]]:
    """Names the work and its result once, on the first of its lines."""
    head = [figure.work, summary(figure.subject, figure.unit)]
    return [(["", ""] if line else head) + tail for line, tail in enumerate(tails)]


def target_rows(figure: Figure) -> list[list[str]]:
    return rows(figure, [[*comparison(figure, target.against), bound(figure, target), VERDICTS[figure.holds(target)]]
                         for target in figure.targets])


def other_rows(figure: Figure) -> list[list[str]]:
    judged = [target.against for target in figure.targets]
    tails = [comparison(figure, name) for name in list(figure.samples)[1:] if name not in judged]
    return rows(figure, tails if tails or judged else [["", ""]])


def table(header: list[str], lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines]) if lines else ""


def tables(results: Iterable[Result]) -> tuple[str, str]:
    """The figures that have a target, and the rest."""
    figures = [figure for result in results for figure in result.figures]
    header = ["Work", "Result", "Against", "Ratio"]
    return (table([*header, "Target", "Holds"], [row for figure in figures for row in target_rows(figure)]),
            table(header, [row for figure in figures for row in other_rows(figure)]))


def machines(results: dict[str, Result]) -> str:
    scenarios: dict[str, list[str]] = {}
    for name, result in results.items():
        scenarios.setdefault(result.machine, []).append(f"`{name}`")
    return table(["Measured on", "Scenarios"],
                 [[machine, ", ".join(names) if len(scenarios) > 1 else "all"] for machine, names in scenarios.items()])


def rewrite(page: Path, generated: str) -> None:
    """Replaces what is between the page's markers, and keeps its prose."""
    text = page.read_text(encoding="utf-8") if page.exists() else f"{BEGIN}{END}\n"
    text, found = re.subn(f"{BEGIN}.*{END}", lambda _: f"{BEGIN}\n\n{generated}\n{END}", text, flags=re.DOTALL)
    if not found:
        raise RuntimeError(f"{page} has lost the lines {BEGIN} and {END}")
    page.write_text(text, encoding="utf-8")


def write_report(results: dict[str, Result], page: Path) -> None:
    """Rewrites the full tables, and the chart beside them."""
    picture = page.with_suffix(".svg")
    picture.write_text(chart(list(results.values())), encoding="utf-8")
    verdicts = [figure.holds(target) for result in results.values() for figure in result.figures
                for target in figure.targets]
    targets, others = tables(results.values())
    rewrite(page, f"{machines(results)}\n"
                  f"![Rates of each contestant, and over time beside an open transaction]({picture.name})\n\n"
                  f"### Targets\n\n{verdicts.count(True)} of {len(verdicts)} hold.\n\n{targets}\n"
                  f"### Other figures\n\n{others}")
