"""The `ablate extend` command that takes the next look at a stage's undecided arms."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ablation.analysis.comparisons import Comparison
from ablation.analysis.decisions import default_stage, further_looks
from ablation.stats.intervals import Spread
from ablation.study.budget.estimates import rounded_up
from ablation.study.budget.terms import RunTerms
from ablation.study.record.study import Study
from ablation.study.record.waves import MAX_RUNS, Addition, Wave


@dataclass(frozen=True, kw_only=True)
class FollowUp:
    look: int
    seeds: int  # that this arm would be judged on
    items: int
    after_results: bool  # those seeds would all be new
    detectable: float | None  # the difference that it would probably detect, by the spread seen so far
    runs: int  # these three cover all of the stage's undecided arms
    hours: float
    command: str | None  # to be run in the study's folder; None if one study cannot hold so many runs
    rule_changed: bool = False  # the scoring rule has changed, so that look could use none of the runs so far


def plan_follow_ups(study: Study, comparisons: Sequence[Comparison]) -> dict[str, FollowUp]:
    """By arm, for the comparisons of one stage. A study that has not finished has none."""
    waves = further_looks(study, comparisons)
    if not (waves and study.settlement and study.base) or study.open_attempts or study.waiting_runs:
        return {}
    terms = RunTerms(study, study.settlement)
    addition = Addition(waves=terms.priced(waves))
    runs = len(study.plan.grown(addition).jobs_of("run"))
    # What the study has overspent must be made good first.
    hours = rounded_up(terms.hours_for(addition) + max(0.0, -study.uncommitted) / 3600, digits=3)
    spreads = {found.arm: found.spread for found in comparisons}
    return {
        arm: FollowUp(
            look=wave.look,
            seeds=len(wave.seeds),
            items=len(study.base.evaluation.items),
            after_results=wave.look > study.plan.config.study.looks,
            rule_changed=wave.rule_changed,
            detectable=_detectable(spreads[arm], wave),
            runs=runs - len(study.runs),
            hours=hours,
            command=extend_command([study], ".", wave.stage, hours) if runs <= MAX_RUNS else None,
        )
        for wave in waves
        for arm in wave.judged
    }


def extend_command(studies: Iterable[Study], folder: str, stage: int, hours: float) -> str:
    flags = [] if all(default_stage(study) == stage for study in studies) else ["--stage", str(stage)]
    return shlex.join(["ablate", "extend", folder, f"budget.hours={hours:g}", *flags])


def _detectable(seen: Spread | None, look: Wave) -> float | None:
    return replace(seen, seeds=len(look.seeds)).detectable(look.confidence) if seen else None
