"""Settings of the budget and the study."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class BudgetConfig:
    hours: float
    steps: int | None = None


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    metric: Literal["sampled", "greedy"] = "sampled"
    margin: float = 0.02
