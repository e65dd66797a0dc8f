"""Settings of the budget and the study."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from ablation.errors import require


@dataclass(frozen=True, kw_only=True)
class BudgetConfig:
    hours: float  # device-hours for everything launched
    steps: int | None = None  # stop each run after so many steps; `hours` still caps it
    contingency: float = 0.05  # the share of `hours` set aside for restarts
    restarts: int = 3  # how often a job that made no progress starts again unasked
    watchdog_seconds: float = 1800.0  # a run that finishes no step for so long is ended

    def __post_init__(self) -> None:
        require(0 < self.hours < math.inf, f"budget.hours must be above 0, not {self.hours}.")
        require(self.steps is None or self.steps >= 1, f"budget.steps must be at least 1 or null, not {self.steps}.")
        require(
            0 <= self.contingency <= 0.9,
            f"budget.contingency is a share of the budget, from 0 to 0.9, not {self.contingency}.",
        )
        require(self.restarts >= 0, f"budget.restarts must be at least 0, not {self.restarts}.")
        require(
            0 < self.watchdog_seconds < math.inf,
            f"budget.watchdog_seconds must be above 0, not {self.watchdog_seconds}.",
        )

    @property
    def device_seconds(self) -> float:
        return self.hours * 3600


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    metric: Literal["sampled", "greedy"] = "sampled"
    margin: float = 0.02  # differences in success inside it are "equivalent"
    seeds: tuple[int, ...] = ()  # none means the `seed` key
    stage1: dict[str, tuple[str, ...]] = field(default_factory=dict)  # an arm's name -> its overrides
    stage2: dict[str, tuple[str, ...]] = field(default_factory=dict)
    timing_repeats: int = 5
    workers: int | None = None  # jobs at once on this machine; null chooses by GPUs, or by cores and memory
    wait: bool = True  # on Slurm, follow the study after submitting it
    step_sbatch: dict[str, Any] = field(default_factory=dict)  # sbatch options of the job that moves a study on

    def __post_init__(self) -> None:
        require(0 <= self.margin < 1, f"study.margin must be at least 0 and below 1, not {self.margin}.")
        require(self.timing_repeats >= 2, f"study.timing_repeats must be at least 2, not {self.timing_repeats}.")
        require(self.workers is None or self.workers >= 1, f"study.workers must be at least 1, not {self.workers}.")
