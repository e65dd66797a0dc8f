"""What a user may say about the logs, where they do not say it themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ablation.config import StudyConfig
from ablation.errors import require


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """Each is a flag of `ablate import-runs`."""

    baseline: str
    arm_column: str | None = None
    seed_column: str | None = None
    step_column: str | None = None
    success_column: Sequence[str] = ()  # several, where trainers call it differently
    where: Sequence[str] = ()
    names: str | None = None
    scale: Literal["share", "percent"] | None = None
    duplicates: Literal["first", "last", "mean"] | None = None
    encoding: str | None = None
    metric: Literal["final", "curve"] | None = None
    margin: float = StudyConfig.margin
    at: float | Literal["end"] | None = None
    stopped: Literal["missing", "diverged"] = "missing"
    pairing: Literal["auto", "shared", "none"] | None = None

    def __post_init__(self) -> None:
        require(0 <= self.margin < 1, f"--margin is a difference in success such as 0.02, not {self.margin}.")
        require(all("=" in each for each in self.where), "--where takes COLUMN=VALUE, as in --where split=test.")
        pattern = self.names or "{arm}"
        require(
            pattern.count("{arm}") == 1 and pattern.count("{seed}") <= 1,
            "--names takes a pattern with one {arm} and at most one {seed}, as in '{arm}_run{seed}'.",
        )
