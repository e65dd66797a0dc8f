"""A stage at a glance: a row for each arm, with the settings in which it differs and what weakens its verdict."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ablation.analysis.arms import ArmSummary
from ablation.analysis.comparisons import Comparison
from ablation.analysis.findings import Findings
from ablation.config import LORA, STAGE_GROUPS
from ablation.config.options import BY_NAME
from ablation.config.run import TRAINERS_OWN
from ablation.report.document import Cell, Scoreboard, ScoreRow, clipped
from ablation.report.sentences import all_caveats, arm_caveats, metric_words, stage_prefix, tuning_sentences
from ablation.report.text import ABSENT, bounds, factor, listed, number, percent, signed
from ablation.report.view import COLUMNS
from ablation.stats.intervals import Interval
from ablation.stats.ratios import ROUGH, is_rough
from ablation.storage.schema import flat, to_plain
from ablation.study.record.plan import Plan
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm

TITLES = {1: "Stage 1: the implementation varies", 2: "Stage 2: the way of training varies"}
ROUGH_COSTS = f"A cost is left out where its interval spans more than a factor of {ROUGH}."

_SHIPPED = ("ablation.", "ablation_", "torch.", *BY_NAME)
_IDENTITY = ("name", "_target_", "import_path")


def scoreboards(findings: Findings, columns: Sequence[str] = ()) -> dict[int, Scoreboard]:
    """Of the stages that are judged on held-out items."""
    stages = {wave.stage for wave in findings.study.plan.waves if wave.split == "held_out"}
    return {stage: _scoreboard(findings, stage, columns) for stage in findings.stages if stage in stages}


def numbered(caveats: Mapping[str, Sequence[str]]) -> tuple[list[str], dict[str, tuple[int, ...]]]:
    """The notes, and each arm's marks. Caveats that differ only in the name of their arm become one note."""

    def unnamed(arm: str, caveat: str) -> str:
        pattern = rf"(?<![\w=.]){re.escape(arm)}(?![\w=]|\.\w)"
        return re.sub(pattern, lambda found: "this arm" if found.start() else "This arm", caveat)

    arms_with = Counter(each for arm, own in caveats.items() for each in {unnamed(arm, caveat) for caveat in own})
    said = {
        arm: [general if arms_with[general := unnamed(arm, caveat)] > 1 else caveat for caveat in own]
        for arm, own in caveats.items()
    }
    notes = list(dict.fromkeys(note for own in said.values() for note in own))
    return notes, {arm: tuple(sorted({notes.index(note) + 1 for note in own})) for arm, own in said.items()}


def shown_columns(rows: Sequence[ScoreRow], chosen: Sequence[str]) -> tuple[list[str], str]:
    """The headings that have something to show, and for the caption what was said in none of them."""
    cells = {Scoreboard.KEYS: [row.keys for row in rows]}
    cells |= {heading: [row.figures[heading].text for row in rows] for heading in rows[0].figures}
    filled = [heading for heading, own in cells.items() if set(own) - {"", ABSENT}]
    headings = [heading for heading in map(COLUMNS.get, dict.fromkeys(chosen or COLUMNS)) if heading in filled]
    if "Collapses" not in filled or ("collapses" in chosen):
        return headings, ""
    if fallen := [f"{row.collapses.text} for {row.arm}" for row in rows if row.collapses.text[:1] not in "0"]:
        return (
            headings,
            "" if "Collapses" in headings else f" Among these arms, the runs that collapsed were {listed(fallen)}.",
        )
    return [heading for heading in headings if heading != "Collapses"], " No run of these arms collapsed."


def verdict_word(found: Comparison) -> str:
    if found.dropped and not found.word:
        return "dropped"
    return (
        "refused" if found.refused else "failed the gate" if found.gate_passed is False else found.word or "no verdict"
    )


def _scoreboard(findings: Findings, stage: int, chosen: Sequence[str]) -> Scoreboard:
    arms = findings.stage(stage)
    notes, marks = numbered({arm.arm: _caveats(findings.whole, arm) for arm in arms})
    rows = [_row(findings.whole, arm, marks[arm.arm]) for arm in arms]
    columns, collapses = shown_columns(rows, chosen)
    title = TITLES[stage] if stage_prefix(findings, stage) else "Each arm against its baseline" if arms[1:] else ""
    return Scoreboard(title, rows, notes, _caption(findings, stage, chosen, columns) + collapses, columns)


def _caveats(findings: Findings, arm: ArmSummary) -> list[str]:
    found = findings.comparisons.get((arm.stage, arm.arm))
    caveats = [*(all_caveats(findings, found) if found else ()), *arm_caveats(findings, arm)]
    # A baseline that was badly tuned flatters the arm.
    sides = [arm, *([findings.arms[arm.stage, found.baseline]] if found and found.difference else [])]
    for side in sides if arm.stage == 2 else ():
        warnings = tuning_sentences(findings, side.arm)[1:]
        caveats += (warning.replace("Warning: ", f"In tuning {side.arm}, ") for warning in warnings)
    if found and found.difference and any(side.seeds != found.seeds for side in sides):
        caveats.append(
            f"Success covers all of an arm's seeds, and this difference only the {len(found.seeds)} that it was judged "
            f"on, where it was {number(found.arm_success)} against {number(found.baseline_success)}."
        )
    return caveats


def _row(findings: Findings, arm: ArmSummary, marks: tuple[int, ...]) -> ScoreRow:
    plan, found = findings.study.plan, findings.comparisons.get((arm.stage, arm.arm))
    name = plan.called(arm.arm)
    contrast, interval = Cell(number(arm.contrast_rate, ".2f")), arm.success_interval
    success = Cell(number(arm.success), f"{number(interval.low)} to {number(interval.high)}" if interval else "")
    diverged = f"{len(arm.diverged_seeds)} diverged" if arm.diverged_seeds else ""
    collapses = Cell(f"{len(arm.collapsed_seeds)} of {len(arm.seeds)}" if arm.seeds and plan.compares else "", diverged)
    own = contrast, success, collapses
    if not found:
        chosen = [result.candidate for result in findings.tuning.get(arm.arm, ()) if result.chosen and arm.stage == 2]
        verdict = Cell("baseline" if len(findings.stage(arm.stage)) > 1 else "")
        return ScoreRow(name, ", ".join(chosen), Cell(""), Cell(""), *own, Cell(""), verdict, marks)
    keys = ", ".join(
        key for group in differences(findings.study, plan.arm(arm.stage, arm.arm)).values() for key in group
    )
    difference = Cell(signed(found.difference.mean), bounds(found.difference)) if found.difference else Cell(ABSENT)
    is_ladder = found.baseline != plan.stage(arm.stage)[0].name
    word = "gated only" if arm.interpreted and found.gate_passed else verdict_word(found)
    verdict = Cell(word, f"against {found.baseline}" if is_ladder else "")
    costs = _cost(found.rollout_cost), _cost(found.update_cost)
    return ScoreRow(name, keys, *costs, *own, difference, verdict, marks)


def _cost(ratio: Interval | None) -> Cell:
    if not ratio or is_rough(ratio):
        return Cell(ABSENT)
    if ratio.low == ratio.high:  # the two arms share that part, which was timed once
        return Cell(factor(ratio.mean))
    return Cell(factor(ratio.mean), " to ".join(factor(end)[:-1] for end in (ratio.low, ratio.high)))


def _caption(findings: Findings, stage: int, chosen: Sequence[str], columns: list[str]) -> str:
    study, plan = findings.study, findings.study.plan
    success = f"Success is held-out {metric_words(study)}"
    success += (
        f"; the base model's is {number(study.base.evaluation.success(plan.config.study.metric))}."
        if study.base
        else "."
    )
    compared = [found for found in findings.comparisons.values() if found.stage == stage]
    if not compared:
        return success
    fixed = fixed_groups(study, plan.stage(stage))
    if stage == 2 and study.winner and plan.trains(1):
        fixed[fixed.index("implementation")] = f"implementation ({study.winner})"
    if steps := plan.config.budget.steps:
        fixed.append(f"steps ({steps:,} a run)")
    elif study.settlement and not study.settlement.refusal:
        fixed.append(f"allowance ({study.settlement.allowance:,.0f} device-seconds a run)")
    costed = any(heading.endswith(" cost") for heading in columns)
    wanted = [name.replace("-", "_") for name in chosen or COLUMNS if name.endswith("-cost")]
    costs = filter(None, (getattr(found, name) for found in compared for name in wanted))
    rough = f" {ROUGH_COSTS}" if any(map(is_rough, costs)) else ""
    relative = f"{'Costs of a step and differences' if costed else 'Differences'} are against the baseline"
    if any(found.baseline != plan.stage(stage)[0].name for found in compared):
        relative += ", or against the arm that a verdict names"
    has_collapses = any(found.difference and found.judged_pairs < len(found.seeds) for found in compared)
    without = " Success covers all runs, and a difference those that did not collapse." if has_collapses else ""
    return f"Fixed for every arm: the {listed(fixed)}. {success} {relative}.{without}{_levels(compared)}{rough}"


def _levels(compared: list[Comparison]) -> str:
    seed_counts: dict[str, set[int]] = defaultdict(set)
    for found in compared:
        if found.difference:
            seed_counts[percent(found.confidence)].add(len(found.seeds))
    levels = " or ".join(
        f"{level} on {' or '.join(map(str, sorted(counts)))} seeds" for level, counts in seed_counts.items()
    )
    return f" Their intervals are at {levels}, and that of an arm's own success at 95%." if levels else ""


def baseline_column(findings: Findings) -> dict[str, Callable[[Any], object]]:
    """For a table of differences whose rows have a `stage` and an `arm`, if the study has a ladder."""
    if not any(arm.against for arm in findings.study.plan.arms):
        return {}
    return {"Baseline": lambda row: found.baseline if (found := findings.comparisons.get((row.stage, row.arm))) else ""}


def stage_settings(plan: Plan, arm: Arm) -> dict[str, dict[str, Any]]:
    """By group, as it trains: with what tuning chose, and with what TRL replaces."""
    config = plan.tuned_config(arm).as_run()
    stages = [arm.stage] if plan.stage(1) else STAGE_GROUPS  # without a stage 1, it has its own implementation
    return {group: to_plain(part) for stage in stages for group, part in config.stage_settings(stage).items()}


def differences(study: Study, arm: Arm) -> dict[str, list[str]]:
    """For each group that differs from the baseline's, the keys that do, as overrides.

    An option is named where it brings other code. Where it only sets keys, as dr_grpo does, those keys are.
    """
    plan, found = study.plan, {}
    usual = stage_settings(plan, study.baseline_of(arm))
    given = {override.lstrip("+").partition("=")[0] for override in arm.overrides}
    for group, own in stage_settings(plan, arm).items():
        is_other_code = own.get("_target_") != usual[group].get("_target_")
        before = flat(usual[group], f"{group}.")
        changed = {
            key: value
            for key, value in flat({name: own[name] for name in own if name not in _IDENTITY}, f"{group}.").items()
            if (key in before or key in given or not is_other_code) and before.get(key) != value
        }
        # TRL's own kernel, update and engine come with it.
        named = [f"{group}={own['name']}"] if is_other_code and own["name"] != TRAINERS_OWN else []
        if named or changed or is_other_code:
            found[group] = named + [written(plan, {key: value}) for key, value in changed.items()]
    return found


def fixed_groups(study: Study, arms: list[Arm]) -> list[str]:
    """What all of a stage's `arms` have in common, in words."""
    plan, stage, varied = study.plan, arms[0].stage, {group for arm in arms for group in differences(study, arm)}
    own = [group.replace(LORA, "adapter") for group in stage_settings(plan, arms[0]) if group not in varied]
    own = [group for group in own if group != "adapter" or plan.config.model.lora.rank]
    return ["model", "task", "evaluation", *(STAGE_GROUPS[2] if stage == 1 else ["implementation"]), *own]


def written(plan: Plan, settings: dict[str, Any]) -> str:
    """Classes are named only where they are the user's own: a shipped option's name says which it is.

    Planning makes paths whole. They are shown from its working folder, as the user gave them.
    """
    kept = {key: _without_folders(value) for key, value in settings.items() if (key, value) != ("reward._target_", "")}
    shown = {
        key.removesuffix(".name"): value if key.endswith("name") else json.dumps(value, ensure_ascii=False)
        for key, value in kept.items()
        if not key.endswith("import_path") and not (key.endswith("_target_") and str(value).startswith(_SHIPPED))
    }
    text = ", ".join(f"{key}={value}" for key, value in shown.items())
    return clipped(re.sub(rf'(?<=["=]){re.escape(plan.working_dir)}/', "", text))


def _without_folders(value: Any) -> Any:
    """Of the reward's functions."""
    if isinstance(value, list):
        return [{k: v for k, v in e.items() if k != "import_path"} if isinstance(e, dict) else e for e in value]
    return value
