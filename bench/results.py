"""What a scenario measured, and its JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Optional

Samples = dict[str, list[float]]


@dataclass
class Target:
    """A bound on a figure's subject, or with `against` on its ratio to that series."""

    against: Optional[str] = None
    at_least: Optional[float] = None
    at_most: Optional[float] = None


@dataclass
class Figure:
    """One sample a round for each series. The first series is the subject."""

    work: str
    unit: str
    samples: Samples
    targets: list[Target] = field(default_factory=list)
    # The manual then shows it only if mqstore loses.
    is_minor: bool = False

    @property
    def subject(self) -> list[float]:
        return next(iter(self.samples.values()))

    def ratios(self, against: str) -> list[float]:
        """Round by round, so that the machine's drift cancels."""
        return [ours / theirs for ours, theirs in zip(self.subject, self.samples.get(against, [])) if theirs]

    def holds(self, target: Target) -> Optional[bool]:
        """None if the other contestant did not run."""
        values = self.ratios(target.against) if target.against else self.subject
        if not values:
            return None
        value = median(values)
        return ((target.at_least is None or value >= target.at_least)
                and (target.at_most is None or value <= target.at_most))


@dataclass
class Result:
    figures: list[Figure]
    # Messages a second at each `curve_step_s`, for the chart.
    curves: Samples = field(default_factory=dict)
    curve_step_s: float = 0
    machine: str = ""
    commit: str = ""
    duration_s: float = 0

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        rounded = json.loads(json.dumps(asdict(self)), parse_float=lambda text: float(f"{float(text):.6g}"))
        path.write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")

    @staticmethod
    def load(path: Path) -> "Result":
        fields = json.loads(path.read_text(encoding="utf-8"))
        figures = [Figure(**{**figure, "targets": [Target(**target) for target in figure["targets"]]})
                   for figure in fields["figures"]]
        return Result(**{**fields, "figures": figures})
