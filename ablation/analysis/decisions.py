"""What a study should run next: by itself, or when it is asked to."""

from collections.abc import Iterable

from ablation.analysis.comparisons import Comparison, compare_arms, foreign_runs
from ablation.analysis.looks import next_looks
from ablation.analysis.tuning import due_choices
from ablation.study.budget.terms import RunTerms
from ablation.study.record.study import Study
from ablation.study.record.waves import MAX_RUNS, Addition, Wave


def due_addition(study: Study) -> Addition | None:
    """Tuning's choices once they can be made, and then each planned look at stage 2 that the budget covers whole."""
    if study.control.cancelled or study.open_attempts or study.refusal or not study.settlement:
        return None
    if choices := due_choices(study):
        return Addition(choices=choices)
    planned = study.plan.config.study.looks
    if planned == 1 or study.waiting_runs:
        return None
    # Runs that failed may yet be tried again, and would probably fail in the next look too.
    found = compare_arms(study, foreign_runs(study))
    going = [each for each in found if each.stage == 2 and each.look < planned and not each.missing_seeds]
    terms = RunTerms(study, study.settlement)
    addition = Addition(waves=terms.priced(further_looks(study, going)))
    fits = len(study.plan.grown(addition).jobs_of("run")) <= MAX_RUNS
    return addition if addition.waves and fits and terms.hours_for(addition) <= study.uncommitted / 3600 else None


def further_looks(study: Study, comparisons: Iterable[Comparison]) -> tuple[Wave, ...]:
    """The next look at each of these comparisons that more seeds could decide. They are of one stage."""
    plan = study.plan
    still_open = [found for found in comparisons if found.is_open]
    undecided = {found.arm: plan.looks_at(plan.arm(found.stage, found.arm))[-1] for found in still_open}
    baselines = {found.arm: found.baseline for found in still_open}
    sides = {plan.arm(found.stage, name).key for found in still_open for name in (found.arm, found.baseline)}
    runs = (run for run in study.runs if run.job.arm.key in sides and not run.job.is_tuning)
    outdated = {(run.job.arm.name, run.job.seed) for run in runs if study.is_outdated(run.result)}
    return tuple(next_looks(undecided, plan.waves, plan.config.study.looks, baselines, outdated))


def default_stage(study: Study) -> int:
    """The stage that `ablate extend` looks at again, unless it is told another."""
    return 2 if study.plan.stage(2)[1:] or not study.plan.trains(1) else 1
