"""What weakens a verdict, in the words that stand beside it."""

from statistics import fmean

from ablation.analysis.arms import ArmSummary
from ablation.analysis.comparisons import Comparison
from ablation.analysis.findings import Findings
from ablation.analysis.other_metrics import against_the_base_model, against_the_baseline
from ablation.analysis.scoring import rules_of
from ablation.report.scoring_warnings import contrast_caveats
from ablation.report.text import counted, listed, number
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm

_MOSTLY_USED = 0.9  # of the allowance


def all_caveats(findings: Findings, found: Comparison) -> list[str]:
    """Also why there is no verdict, if so."""
    study = findings.study
    doubts = [] if found.refused or not found.seeds else run_caveats(study, found)
    suites = (row for row in findings.suites if (row.stage, row.arm) == (found.stage, found.arm))
    opposite = {"better": "worse", "worse": "better"}.get(str(found.word))
    if contrary := [row.suite for row in suites if opposite and row.verdict == opposite]:
        doubts.append(f"On {listed(contrary)}, {found.arm} was {opposite} instead.")
    return [*filter(None, [found.reason]), *doubts]


def arm_caveats(findings: Findings, arm: ArmSummary) -> list[str]:
    """What weakens an arm's own success, and its gain over the base model."""
    if arm.success is None:
        return []
    study = findings.study
    runs = [run for run in study.runs_of(study.plan.arm(arm.stage, arm.arm)) if run.job.seed in arm.seeds]
    name, rules = study.plan.called(arm.arm), rules_of(runs)
    if len(rules) > 1:
        return [f"The success of {name} averages runs of {len(rules)} scoring rules, so it is given no gain."]
    if study.base and not study.base_for(*rules):
        return [f"Another rule scored the base model, so {name} is given no gain over it."]
    return [
        f"Against the base model, the final {move.metric} success of {name} moved the other way: "
        f"it {'rose' if move.after > move.before else 'fell'} from {number(move.before)} to {number(move.after)}."
        for move in against_the_base_model(study, runs)
    ]


def run_caveats(study: Study, found: Comparison) -> list[str]:
    arm, baseline = study.plan.arm(found.stage, found.arm), study.plan.arm(found.stage, found.baseline)
    caveats = [
        f"The final {move.metric} success of {arm.name} moved the other way: {number(move.after)} against "
        f"{number(move.before)} for {baseline.name}."
        for move in (against_the_baseline(study, found) if found.difference else ())
    ]
    caveats += contrast_caveats(study, arm, baseline)
    if found.after_results:
        what = "look" if found.look > study.plan.config.study.looks else "arm"
        caveats.append(f"This {what} was decided on after results were seen, so it is judged on new seeds alone.")
    if found.rule_changed:
        caveats.append(
            f"The scoring rule changed during the study, so {baseline.name} was run again, and no run from before the "
            "change counts in this comparison."
        )
    if found.identical_steps and not found.empty:
        caveats.append(
            "Every step that both arms took was identical, so only the number of steps made this difference."
        )
    if found.missing_seeds and found.seeds:
        caveats.append(f"The pair is missing for {_seeds(found.missing_seeds)}.")
    if found.unmatched_seeds:
        runs = study.runs_of(baseline) + study.runs_of(arm)
        first = next(run for run in runs if run.mismatch and run.job.seed in found.unmatched_seeds)
        caveats.append(
            f"Runs are not matched in budget or hardware on {_seeds(found.unmatched_seeds)}, "
            f"such as {first.job.name}: {first.mismatch}"
        )
    if found.difference and not study.plan.config.budget.steps:
        caveats += filter(None, (_unused_time(study, side) for side in (arm, baseline)))
    return caveats


def _unused_time(study: Study, arm: Arm) -> str | None:
    runs = [run for run in study.runs_of(arm) if run.result.status == "completed" and run.matched]
    if not runs or (share := fmean(run.share or 0.0 for run in runs)) >= _MOSTLY_USED:
        return None
    steps = fmean(run.result.steps for run in runs)
    return f"Only whole steps count, so {arm.name} used {share:.0%} of its allowance, for {steps:.1f} steps on average."


def _seeds(seeds: tuple[int, ...]) -> str:
    return counted(len(seeds), "seed") if len(seeds) > 8 else f"seed{'s' if seeds[1:] else ''} {listed(seeds)}"
