"""What a plan need not pay for: the runs that it holds twice, and those that `study.reuse` offers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ablation.config import RunConfig
from ablation.errors import UsageError, require
from ablation.study.planning.arms import changed
from ablation.study.record.identity import differences, in_words
from ablation.study.record.plan import Job, Plan, group_hashes
from ablation.study.record.reuse import Reuse, identity_of
from ablation.study.record.runs import Run
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm
from ablation.study.store import read_sweep

_MAX_SOURCES = 64
_EXPLAINED_ARMS = 12


def read_sources(config: RunConfig) -> list[Study]:
    """A sweep over a frozen key offers each of its settings."""
    named = config.study.reuse
    folders = [named] if isinstance(named, str) else named
    require(len(folders) <= _MAX_SOURCES, f"study.reuse names {len(folders)} studies, and takes {_MAX_SOURCES}.")
    try:
        sources = [study for name in folders for study in read_sweep(Path(name).expanduser()).studies.values()]
    except UsageError as error:
        raise UsageError(f"study.reuse lists the folders of earlier studies. {error}") from error
    for study in sources:
        require(study.plan.compares, f"study.reuse takes studies, and {study.folder} holds a single run. Leave it out.")
    return sources


def with_their_allowance(arms: Sequence[Arm], sources: Sequence[Study]) -> tuple[list[Arm], list[str]]:
    """Runs compare only at one length, so a plan that sets none takes the nearest study's. Also returns a note."""
    budget = arms[0].config.budget
    settled = [(study, study.settlement) for study in sources if study.settlement and not study.settlement.refusal]
    if budget.steps or budget.run_hours or not settled:
        return list(arms), []
    own = group_hashes(arms[0].config)
    # The settings of a sweep have an allowance each.
    study, settlement = max(settled, key=lambda pair: len(own.items() & pair[0].plan.hashes.items()))
    steps = study.plan.config.budget.steps
    budget = replace(budget, steps=steps, run_hours=None if steps else settlement.allowance / 3600)
    length = f"budget.steps={steps}" if steps else f"budget.run_hours={budget.run_hours:.4g}"
    note = f"Each run gets {length}, as in {study.folder}."
    return [changed(arm, lambda config: replace(config, budget=budget)) for arm in arms], [note]


def with_reuse(plan: Plan, study: Study) -> Plan:
    """`study` is `plan` as it would be stored."""
    allowance = plan.config.budget.run_seconds
    unsettled = Reuse(study, None, allowance)
    checks = {
        job.name: found for job in plan.jobs.values() if job.kind != "run" and (found := unsettled.earlier_check(job))
    }
    able = [arm.name for arm in plan.trainable_implementations]
    known = checks["timing"].study.winner if "timing" in checks else None
    winners = [known] if known in able else able if plan.reuse else able[:1]
    outcomes = [Reuse(study, winner, allowance) for winner in winners]
    # Whoever wins stage 1, as many runs are twins. Those of other studies count only if they are there for any winner.
    copied = set.intersection(*(set(reuse.finished) for reuse in outcomes))
    twins = outcomes[0].awaiting - copied
    notes = [*_twin_notes(plan, twins), *(_source_notes(outcomes, copied, twins) if plan.reuse else ())]
    if checks:
        notes.append(f"Reused checks, which passed before: {', '.join(checks)}.")
    return replace(plan, free_jobs=(*checks, *sorted(copied | twins)), reuse_notes=(*plan.reuse_notes, *notes))


def _twin_notes(plan: Plan, twins: set[str]) -> Iterator[str]:
    for (stage, name), count in Counter((plan.jobs[job].arm.stage, plan.jobs[job].arm.name) for job in twins).items():
        other = "stage 1's winner" if name == plan.stage(stage)[0].name else "another arm"
        yield f"Reused: {count} run(s) of {name} are those of {other}."


def _source_notes(outcomes: list[Reuse], copied: set[str], twins: set[str]) -> Iterator[str]:
    plan, unpaid = outcomes[0].study.plan, copied | twins
    by_arm: dict[str, list[Job]] = defaultdict(list)
    for job in plan.paid_jobs:
        if job.kind == "run":
            by_arm[job.arm.key].append(job)
    explained = 0
    for jobs in by_arm.values():
        arm, paid = jobs[0].arm, [job for job in jobs if job.name not in unpaid]
        sources = Counter(outcomes[0].finished[job.name].study.folder for job in jobs if job.name in copied)
        yield from (f"Reused: {count} run(s) of {arm.name}, from {folder}." for folder, count in sources.items())
        if paid and (explained := explained + 1) <= _EXPLAINED_ARMS:
            yield f"To be trained: {len(paid)} run(s) of {arm.name}. {_why_not(outcomes, paid[-1])}"


def _why_not(outcomes: list[Reuse], job: Job) -> str:
    """By the earlier run that comes nearest to `job`."""
    wanted = [reuse.wanted(job, config) for reuse in outcomes for config in reuse.configs(job)]
    offered = [(study, run) for study in outcomes[0].sources for run in _one_of_each_kind(study, job)]
    if not offered:
        return "No earlier study has a finished run of this kind."
    pairs = ((study, run, identity_of(study, run), own) for study, run in offered for own in wanted)
    study, run, before, now = min(pairs, key=lambda pair: (len(differences(*pair[2:])), pair[1].job.seed != job.seed))
    nearest = f"{run.job.arm.name} in {study.folder}"
    if differences(before, now):
        return f"The nearest is {nearest}, which differs in {in_words(before, now)}."
    if run.job.seed != job.seed:
        return f"{nearest} is the same, but has no finished run on seed {job.seed}."
    if len(wanted) > 1:
        return f"Those of {nearest} are taken instead, if stage 1's winner and tuning's choice are as they were there."
    return f"That of {nearest} cannot stand in: {run.mismatch or 'it lacks a file, or a module of yours has changed.'}"


def _one_of_each_kind(study: Study, job: Job) -> list[Run]:
    """A finished run of each arm and candidate, on the seed of `job` if there is one."""
    kind = job.split, job.is_short
    runs = (run for run in study.runs if run.result.is_final and (run.job.split, run.job.is_short) == kind)
    ordered = sorted(runs, key=lambda run: run.job.seed == job.seed)
    return list({(run.job.arm.key, run.job.candidate): run for run in ordered}.values())


def why_the_baseline_runs_again(study: Study, baseline: Arm) -> str | None:
    """For an arm that is about to be added, if no run of its baseline can be compared with it."""
    reuse = Reuse.of(study)
    for run in (run for run in study.runs_of(baseline) if run.result.is_final):
        before, now = identity_of(study, run), reuse.wanted(run.job, study.config_of(run.job))
        if differences(before, now):
            return (
                f"Runs of {baseline.name} are not reused where they differ from a new one: in {in_words(before, now)}."
            )
    return None
