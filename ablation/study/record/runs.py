"""One planned training run, as a study's readers see it."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ablation.config import Metric
from ablation.errors import UsageError
from ablation.metrics import METRICS, StepRecord
from ablation.records import CHECKPOINT, SAMPLES, STEPS, Evaluation
from ablation.storage.files import read_lines, safetensors_header
from ablation.storage.migrations import migrated
from ablation.study.record.ledger import Attempt
from ablation.study.record.plan import Job
from ablation.study.record.results import CURVE, HELD_OUT, Curve, RunResult, read_record


@dataclass(frozen=True)
class Run:
    job: Job
    folder: Path
    result: RunResult  # a run that has not finished, or not started, is "interrupted"
    attempts: tuple[Attempt, ...]
    share: float | None  # of the study's allowance, used
    mismatch: str | None  # why a completed run's budget or hardware was not the others'
    item_count: int  # of distinct problems

    @property
    def matched(self) -> bool:
        return self.mismatch is None

    @cached_property
    def steps(self) -> list[StepRecord]:
        return [StepRecord(**line) for line in _step_lines(self.folder)]

    @cached_property
    def samples(self) -> list[dict[str, Any]]:
        """Groups of training completions, from steps spread over the run."""
        return read_lines(self.folder / SAMPLES)

    @cached_property
    def evaluation(self) -> Evaluation | None:
        return read_record(Evaluation, self.folder / HELD_OUT) if self.result.status == "completed" else None

    @cached_property
    def curve(self) -> Curve | None:
        """Held-out success on the way, if the metric is the curve."""
        return read_record(Curve, self.folder / CURVE) if self.evaluation else None

    def scores(self, metric: Metric) -> list[float] | None:
        """Held-out success on each problem: 0 if the run diverged, and None if its pair is missing."""
        if self.result.diverged:
            return [0.0] * self.item_count
        if not self.evaluation:
            return None
        if metric == "curve":
            return self.evaluation.by_problem(self.curve.scores()) if self.curve else None
        return self.evaluation.problem_scores(metric)


def summarise_steps(folder: Path) -> dict[str, Any]:
    """The fields of `RunResult` that come from the steps."""
    lines = _step_lines(folder)
    if not lines:
        return {"steps": 0}
    summary: dict[str, Any] = {"steps": len(lines)}
    for name, row in METRICS.items():
        if row.over_run and (values := _known(lines, name)):
            summary[name] = row.over_run(values)
    if watched := sum(_known(lines, "watched_seconds")):
        summary["cpu_share"] = sum(_known(lines, "cpu_seconds")) / watched
        summary["lost_share"] = min(1.0, sum(_known(lines, "lost_seconds")) / watched)
    scores = tuple(sorted({score for line in lines for score in line.get("graded_scores", ())}))
    first, *later = (line.get("constant_terms", {}).items() for line in lines)
    constant = dict(term for term in first if all(term in step for step in later))
    return summary | {"graded_scores": scores, "constant_terms": constant}


def checkpointed_seconds(folder: Path) -> float:
    """The allowance used at a run's checkpoint. 0 if it has none, or a damaged one, which its worker will report."""
    return float(_checkpoint_state(folder).get("device_seconds", 0.0))


def holds_trained_weights(folder: Path) -> bool:
    """Whether a run has only its final evaluation left."""
    return bool(_checkpoint_state(folder).get("trained"))


def _checkpoint_state(folder: Path) -> dict[str, Any]:
    path = folder / CHECKPOINT
    try:
        start, end = safetensors_header(path)["state"]["data_offsets"]
        with path.open("rb") as file:
            file.seek(8 + int.from_bytes(file.read(8), "little") + start)
            return migrated(json.loads(file.read(end - start)), path)
    except (FileNotFoundError, UsageError, ValueError, KeyError):
        return {}


def _known(lines: list[dict[str, Any]], name: str) -> list[Any]:
    """A step that was stored without the metric has its default."""
    default = getattr(StepRecord, name, None)
    return [value for line in lines if (value := line.get(name, default)) is not None]


def _step_lines(folder: Path) -> list[dict[str, Any]]:
    return [line for line in read_lines(folder / STEPS) if isinstance(line, dict) and "step" in line]
