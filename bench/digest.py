"""The manual's short tables. Rules choose their rows, so a figure that turns into a loss shows up by itself."""

from pathlib import Path
from statistics import median
from typing import Optional

from .report import number, rewrite, table
from .results import Figure, Result

# Each column, and the series that fill it.
COLUMNS = {"Table": ("table", "jsonb table"), "PgQ": ("PgQ",), "Redis": ("Redis",), "WAL": ("WAL",)}
CONTESTANTS = {name for names in COLUMNS.values() for name in names}
# A rate that falls below this share of mqstore's own, under other conditions, counts as a cost.
COSTLY = 0.8


def is_rate(figure: Figure) -> bool:
    return figure.unit.endswith(("/s", "/CPU s"))


def ratio(figure: Figure, against: str) -> Optional[float]:
    ratios = figure.ratios(against)
    return median(ratios) if ratios else None


def head(figure: Figure) -> list[str]:
    return [figure.work, f"{number(median(figure.subject))} {figure.unit}"]


def cell(figure: Figure, names: tuple[str, ...]) -> str:
    """Bold where mqstore loses: a rate that is lower, or a time or size that is higher."""
    for name in names:
        if value := ratio(figure, name):
            loses = value < 1 if is_rate(figure) else value > 1
            return f"**{number(value)} ×**" if loses else f"{number(value)} ×"
    return ""


def against_others(figures: list[Figure]) -> str:
    lines = []
    for figure in figures:
        cells = [cell(figure, names) for names in COLUMNS.values()]
        if (CONTESTANTS & set(figure.samples) and next(iter(figure.samples)) not in CONTESTANTS
                and (not figure.is_minor or any(text.startswith("**") for text in cells))):
            lines.append([*head(figure), *cells])
    return table(["Work", "mqstore", *COLUMNS], lines)


def costs(figures: list[Figure]) -> str:
    """Each figure against its first other series, unless that is a contestant or a release."""
    lines = []
    for figure in filter(is_rate, figures):
        against = next(iter(list(figure.samples)[1:]), "")
        value = ratio(figure, against)
        if value and value < COSTLY and against not in CONTESTANTS and not against.replace(".", "").isdigit():
            lines.append([*head(figure), against, f"{number(value)} ×"])
    return table(["Work", "Result", "Against", "Ratio"], lines)


def write_digest(results: dict[str, Result], page: Path) -> None:
    figures = [figure for result in results.values() for figure in result.figures]
    machines = "; or on ".join(sorted({result.machine for result in results.values()}))
    rewrite(page, f"Measured on {machines}.\n\n{against_others(figures)}\n"
                  f"What lowers a rate by more than a fifth:\n\n{costs(figures)}")
