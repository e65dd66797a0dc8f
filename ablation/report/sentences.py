"""The verdicts in words: for each arm, what changed, what stayed fixed, and whether the final model improved."""

from collections.abc import Iterator
from statistics import fmean

from ablation.analysis.arms import ArmSummary
from ablation.analysis.comparisons import Comparison, runs_of
from ablation.analysis.findings import ArmKey, Findings
from ablation.config import STAGE_GROUPS
from ablation.printable import printable
from ablation.report.text import bounds, counted, listed, number, percent, ratio, signed
from ablation.stats import POWER, Interval
from ablation.study.budget.estimates import USEFUL_STEPS
from ablation.study.record.plan import Arm
from ablation.study.record.study import Study
from ablation.training.support import as_run

_MOSTLY_USED = 0.9  # of the allowance
_MOSTLY_TRUNCATED = 0.5


def arm_sentences(findings: Findings) -> dict[ArmKey, str]:
    """In the plan's order. Caveats follow an arm's sentence, so that nobody can quote one without the other."""
    sentences = {}
    for key, summary in findings.arms.items():
        comparison = findings.comparisons.get(key)
        parts = _compared(findings.study, comparison) if comparison else _baseline(findings, summary)
        sentences[key] = printable(" ".join(parts))
    return sentences


def notices(findings: Findings) -> list[str]:
    """What a reader must know before any verdict."""
    study, found = findings.study, []
    if study.refusal:
        found.append(f"Nothing could train. {study.refusal}")
    elif (unfinished := findings.unfinished_runs) and not study.plan.single:
        failed = sum(run.result.status == "failed" for run in unfinished)
        retry = f", of which {failed} failed and would be tried again with --retry-failed" if failed else ""
        found.append(
            f"This study is unfinished, so its verdicts may change. `ablate resume` finishes it. "
            f"Runs without a result: {len(unfinished)} of {len(study.runs)}{retry}."
        )
    if findings.foreign:
        found.append(
            f"Left out of every comparison, mean and figure, for differing from the study in what must be frozen: "
            f"{counted(len(findings.foreign), 'run')}."
        )
    if (budget := study.plan.config.budget.hours) < study.spent_hours:
        found.append(f"It spent {study.spent_hours:.4g} device-hours, which is over its budget of {budget:g}.")
    return list(map(printable, [*found, *_obstacles(findings)]))


def _obstacles(findings: Findings) -> Iterator[str]:
    """What kept every arm from learning, and no number of seeds would cure."""
    trained = [arm for arm in findings.arms.values() if arm.steps is not None]
    if trained and not findings.study.plan.config.budget.steps and all((a.steps or 0) < USEFUL_STEPS for a in trained):
        yield f"No arm took {USEFUL_STEPS} steps a run, which is too few to learn from. Raise budget.hours."
    if (least := min((arm.truncation_rate or 0.0 for arm in trained), default=0.0)) > _MOSTLY_TRUNCATED:
        yield (
            f"In every arm, {least:.0%} or more of the training completions were cut off and earned nothing. "
            "Raise decoding.max_tokens, or show short answers with task.shots=2."
        )


def winner_sentence(study: Study) -> str | None:
    if not study.settlement or not study.winner or not study.plan.trains(1):
        return None
    later = ", and stage 2 runs on it" if study.plan.trains(2) else ""
    return printable(f"The stage-1 winner, chosen by cost alone, is {study.winner}{later}. {study.settlement.reason}")


def follow_up_sentence(findings: Findings, comparison: Comparison) -> str | None:
    if comparison.verdict != "inconclusive" or not comparison.spread or comparison.reason:
        return None
    margin = findings.study.plan.config.study.margin
    needed = findings.follow_ups.get((comparison.stage, comparison.arm))
    if not needed:
        return f"No number of seeds would resolve a difference of the margin, {margin:g}. Declare a wider study.margin."
    more_items = needed.items > comparison.spread.items
    return (
        f"To resolve a difference of {margin:g} with {percent(POWER)} power, repeat the study with about "
        f"{needed.seeds:,} new seeds{f' and {needed.items:,} held-out items' if more_items else ''}: "
        f"{needed.hours:,g} device-hours. "
        f"That is a rough figure, from the spread of {counted(comparison.spread.seeds, 'seed')}."
        + (" The task's held-out split must be that large." if more_items else "")
        + ("" if needed.command else " One study cannot hold so many runs: declare a wider study.margin.")
    )


def _baseline(findings: Findings, summary: ArmSummary) -> list[str]:
    study = findings.study
    arm = study.plan.arm(summary.stage, summary.arm)
    subject = "The run" if study.plan.single else arm.name
    if arm.stage == 1 and (exclusion := study.exclusion(arm)):
        return [f"{subject} did not train.", exclusion]
    if not study.plan.trains(arm.stage):
        state = "passed the gate" if study.passed(arm) else "has not been through the gate yet"
        return [f"{listed(arm.gates)} {state}; with one implementation, stage 1 is the gate alone."]
    if study.plan.single and (result := study.runs[0].result).status != "completed":
        state = {"failed": "diverged, and scores 0" if result.diverged else "failed"}.get(
            result.status, "is unfinished"
        )
        return [f"The run {state}.", result.cause or ""]
    if summary.success is None:
        return [f"{subject} has no result that can be compared."]
    sentence = f"{subject} reached a held-out {study.plan.config.study.metric} success of {number(summary.success)}"
    if summary.steps is not None:
        sentence += f" in {counted(round(summary.steps), 'step')}"
    if summary.mean_gain is not None:
        interval = f"95% interval {bounds(summary.gain)}, " if summary.gain else ""
        sentence += (
            f" against the base model's {number(summary.success - summary.mean_gain)}, "
            f"a change of {signed(summary.mean_gain)} "
            f"({interval}{counted(len(summary.seeds), 'seed')}{'' if summary.gain else ', too few for an interval'})"
        )
    caveats = ["It ran in Triton's interpreter, so its times say nothing of speed."] if summary.interpreted else []
    if summary.collapsed_seeds:
        caveats.append(f"{counted(len(summary.collapsed_seeds), 'run')} collapsed.")
    return [f"{sentence}.", *caveats]


def _compared(study: Study, found: Comparison) -> list[str]:
    arm, baseline = study.plan.arm(found.stage, found.arm), study.plan.arm(found.stage, found.baseline)
    subject = f"{arm.name} passed the gate and" if found.gate_passed else arm.name
    if found.refused or not (found.seeds or found.step_cost):
        return [f"{subject} has no verdict against {baseline.name}.", str(found.reason)]
    own, usual = as_run(arm.config), as_run(baseline.config)
    changed = [group for group in STAGE_GROUPS[arm.stage] if getattr(own, group) != getattr(usual, group)]
    fixed = [*(group for group in STAGE_GROUPS[2] if group not in changed), "model", "task", "evaluation"]
    fixed = fixed if arm.stage == 1 else ["implementation", *fixed]
    opening = f"{subject} differs from {baseline.name} only in its {listed(changed)}, with the {listed(fixed)} fixed"
    clauses = [*_quantities(found), _success(study, found)]
    return [f"{opening}: {'; '.join(clauses)}.", *filter(None, [found.reason]), *_caveats(study, arm, baseline, found)]


def _quantities(found: Comparison) -> list[str]:
    """Those whose interval excludes "no change", by how much; then the rest, by name."""
    moved, level = [], []
    for name, cost in ("rollout cost", found.rollout_cost), ("update cost", found.update_cost):
        if cost and (way := _way(cost, 1)):
            moved.append(f"{name} per step {way} to {ratio(cost)}")
        elif cost:
            level.append(name)
    if (contrast := found.contrast_difference) and (way := _way(contrast, 0)):
        moved.append(f"reward contrast {way} by {number(abs(contrast.mean))} ({bounds(contrast)})")
    elif contrast:
        level.append("reward contrast")
    return [*([listed(moved)] if moved else []), *([f"no change could be shown in {listed(level)}"] if level else [])]


def _way(interval: Interval, unchanged: float) -> str | None:
    return "fell" if interval.high < unchanged else "rose" if interval.low > unchanged else None


def _success(study: Study, found: Comparison) -> str:
    settings, steps = study.plan.config.study, study.plan.config.budget.steps
    if not found.difference:
        return "there is no verdict on held-out success"
    budget = f"at an equal {counted(steps, 'step')}" if steps else "at equal device time"
    verdict = {
        "better": "was better",
        "worse": "was worse",
        "equivalent": f"was equivalent within \N{PLUS-MINUS SIGN}{settings.margin:g}",
    }.get(str(found.verdict), "was inconclusive")
    return (
        f"held-out {settings.metric} success {'at unmatched budgets' if found.unmatched_seeds else budget} {verdict}, "
        f"{number(found.arm_success)} against {number(found.baseline_success)}, a difference of "
        f"{signed(found.difference.mean)} ({percent(found.confidence)} interval {bounds(found.difference)}, "
        f"{counted(len(found.seeds), 'seed')})"
    )


def _caveats(study: Study, arm: Arm, baseline: Arm, found: Comparison) -> list[str]:
    caveats = []
    if found.difference and found.difference.low == found.difference.high and not found.reason:
        caveats.append("Every seed and item gave the same difference, so the interval has no width; others might not.")
    if found.missing_seeds and found.seeds:
        caveats.append(f"The pair is missing for {_seeds(found.missing_seeds)}.")
    if found.unmatched_seeds:
        runs = runs_of(study, baseline) + runs_of(study, arm)
        first = next(run for run in runs if run.mismatch)
        caveats.append(
            f"Runs are not matched in budget or hardware on {_seeds(found.unmatched_seeds)}, "
            f"such as {first.job.name}: {first.mismatch}"
        )
    if found.difference and not study.plan.config.budget.steps:
        caveats += filter(None, (_unused_time(study, side) for side in (arm, baseline)))
    if found.arm_collapses or found.baseline_collapses:
        counts = {arm.name: found.arm_collapses, found.baseline: found.baseline_collapses}
        collapsed = listed(f"{counted(count, 'run')} of {name}" for name, count in counts.items() if count)
        caveats.append(f"{collapsed} collapsed, and with collapses an interval from few seeds is unreliable.")
    return caveats


def _unused_time(study: Study, arm: Arm) -> str | None:
    runs = [run for run in runs_of(study, arm) if run.result.status == "completed" and run.matched]
    if not runs or (share := fmean(run.share or 0.0 for run in runs)) >= _MOSTLY_USED:
        return None
    steps = fmean(run.result.steps for run in runs)
    return f"Only whole steps count, so {arm.name} used {share:.0%} of its allowance, for {steps:.1f} steps on average."


def _seeds(seeds: tuple[int, ...]) -> str:
    return counted(len(seeds), "seed") if len(seeds) > 8 else f"seed{'s' if seeds[1:] else ''} {listed(seeds)}"
