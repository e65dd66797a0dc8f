"""The report of a sweep over a frozen key: in which settings each arm's effect holds."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ablation.analysis.findings import verdict_record
from ablation.analysis.follow_up import extend_command
from ablation.analysis.joint import Effect, JointFindings, draw_joint_findings
from ablation.config import STAGE_GROUPS
from ablation.report import answer_sections, figures
from ablation.report.build import Report, spoken, write_document, write_report
from ablation.report.caveats import all_caveats
from ablation.report.document import Block, Box, Code, Document, Figure, Heading, Text, table
from ablation.report.frames import to_csv
from ablation.report.loading import JointTables
from ablation.report.scoreboard import scoreboards
from ablation.report.sentences import VERDICT_PHRASES, arm_sentences, notices
from ablation.report.tables import SUMMARIES
from ablation.report.text import counted, difference, listed, number, percent, tokens
from ablation.storage.files import write_json, write_text
from ablation.study.budget.estimates import rounded_up
from ablation.study.store import JointStudy, read_joint
from ablation.text.printable import printable

_IN_CONCLUSION = 4  # arms


def write_reports(folder: Path) -> Report:
    """Each setting's own, and the joint one."""
    for study in read_joint(folder).studies.values():
        write_report(study.folder)
    return write_joint_report(folder)


def write_joint_report(folder: Path) -> Report:
    """On Slurm each setting's last job writes it. One that read before another's runs ended writes it again."""
    joint = read_joint(folder)
    while True:
        report, latest = _write(draw_joint_findings(joint)), read_joint(folder)
        if _endings(latest) == _endings(joint):
            return report
        joint = latest


def _endings(joint: JointStudy) -> int:
    return sum(bool(attempt.ending) for study in joint.studies.values() for attempt in study.attempts)


def _write(findings: JointFindings) -> Report:
    joint = findings.joint
    tables = JointTables(joint.folder, findings.settings)
    write_text(joint.folder / "runs.csv", to_csv(tables["runs"]))
    for name in SUMMARIES:
        write_text(joint.folder / "tables" / f"{name}.csv", to_csv(tables[name]))
    write_json(joint.folder / "verdict.json", _verdict_record(findings))
    write_document(joint.folder, _document(findings))
    sentences = [*_notices(findings), *(_sentence(findings, effect) for effect in findings.effects)]
    if not findings.effects:  # each setting has a baseline alone
        sentences += [
            printable(f"With {name}: {sentence}")
            for name, own in findings.settings.items()
            for sentence in spoken(own, arm_sentences(own))
            if sentence not in notices(own)
        ]
    refused = any(own.foreign for own in findings.settings.values())
    advice = [printable(f"{sentence}\n  {command}", keep="\n") for sentence, command in _advice(findings, joint.folder)]
    boards = tuple(
        replace(board, title=f"With {name}. {board.title}")
        for name, own in findings.settings.items()
        for board in scoreboards(own).values()
    )
    return Report(sentences, joint.folder / "report.html", refused, advice, _conclusion(findings), boards)


def _verdict_record(findings: JointFindings) -> dict[str, Any]:
    settings = {name: verdict_record(own, arm_sentences(own)) for name, own in findings.settings.items()}
    return {
        "finished": all(record["finished"] for record in settings.values()),
        "budget_hours": findings.joint.budget_hours,
        "spent_hours": findings.joint.spent_hours,
        "command": findings.joint.plan.command,
        "effects": [
            {
                "stage": effect.stage,
                "arm": effect.arm,
                "baseline": effect.baseline,
                "verdicts": {setting: found.word for setting, found in effect.by_setting.items()},
                "sentence": _sentence(findings, effect),
            }
            for effect in findings.effects
        ],
        "comparisons": [{"setting": name} | found for name, own in settings.items() for found in own["comparisons"]],
        "settings": settings,
    }


def _notices(findings: JointFindings) -> list[str]:
    return [printable(f"With {name}: {notice}") for name, own in findings.settings.items() for notice in notices(own)]


def _sentence(findings: JointFindings, effect: Effect) -> str:
    """Caveats follow it, as they do in each setting's own report."""
    grouped, total = effect.settings_by_verdict, len(findings.settings)

    def figures_of(setting: str) -> str:
        found = effect.by_setting[setting]
        return f"{setting}, {difference(found.difference)}" if found.difference else setting

    def where(names: list[str]) -> str:
        share = "every setting" if len(names) == total else f"{len(names)} of {total} settings"
        return f"in {share}: {'; '.join(map(figures_of, names))}"

    clauses = [f"{VERDICT_PHRASES.get(word, 'has no verdict')} {where(names)}" for word, names in grouped.items()]
    parts = [f"Stage {effect.stage}: against {effect.baseline}, {effect.arm} {'. It '.join(clauses)}."]
    if judged := [found for found in effect.by_setting.values() if found.difference]:
        most = max(max(found.arm_collapse_bound or 0, found.baseline_collapse_bound or 0) for found in judged)
        parts.append(f"That is about runs that do not collapse, and in each setting at most {most:.0%} of runs do.")
    if {"better", "worse"} <= grouped.keys():
        parts.append("So its effect depends on the setting.")
    elif grouped.keys() & {"inconclusive", "mixed"} and len(grouped) > 1:
        parts.append("An undecided setting does not show that the effect is absent there.")
    for setting, found in effect.by_setting.items():
        if caveats := all_caveats(findings.settings[setting], found):
            parts.append(f"With {setting}: {' '.join(caveats)}")
    return printable(" ".join(parts))


def _advice(findings: JointFindings, folder: Path) -> Iterator[tuple[str, str]]:
    for stage in STAGE_GROUPS:
        if hours := findings.follow_up_hours(stage):
            hours = rounded_up(hours, digits=3)
            command = extend_command(findings.joint.studies.values(), str(folder), stage, hours)
            yield f"Stage {stage}: another look at the undecided arms takes {hours:,g} device-hours.", command


def _document(findings: JointFindings) -> Document:
    joint = findings.joint
    first = next(iter(joint.studies.values())).plan
    sections = {"Settings": _settings(findings), "Set-up": _setup(joint)}
    return Document(
        title=f"One study in {counted(len(joint.studies), 'setting')}",
        subtitle=f"A two-stage GRPO ablation, planned on {first.created[:10]}",
        facts={
            "Settings": listed(joint.studies),
            "Device-hours": f"{joint.spent_hours:,.3g} of {joint.budget_hours:.4g}",
            "Device": "a CPU worker" if first.device == "cpu" else "a GPU",
        },
        conclusion=_conclusion(findings),
        lead=list(_verdicts(findings)),
        sections={title: list(blocks) for title, blocks in sections.items()},
    )


def _conclusion(findings: JointFindings) -> str:
    def tally(effect: Effect) -> str:
        counts = listed(f"{word} in {len(names)}" for word, names in effect.settings_by_verdict.items())
        is_weakened = any(all_caveats(findings.settings[name], found) for name, found in effect.by_setting.items())
        return f"{effect.arm} against {effect.baseline}: {counts}{', with a caveat' if is_weakened else ''}"

    if not findings.effects:
        return "Each setting has a baseline alone, so there is nothing to compare within one."
    effects = sorted(
        findings.effects, key=lambda each: [word not in each.settings_by_verdict for word in ("better", "worse")]
    )
    more = f"; and {len(effects) - _IN_CONCLUSION} more below" if effects[_IN_CONCLUSION:] else ""
    opening = "So far, of" if any(own.unfinished_runs for own in findings.settings.values()) else "Of"
    said = "; ".join(map(tally, effects[:_IN_CONCLUSION]))
    return printable(f"{opening} {counted(len(findings.settings), 'setting')}, {said}{more}.")


def _verdicts(findings: JointFindings) -> Iterator[Block]:
    yield from (Text(notice, "notice") for notice in _notices(findings))
    columns: dict[str, Callable[[Any], object]] = {
        "Setting": lambda found: found.arm,
        "Seeds": lambda found: len(found.seeds),
        "Baseline": lambda found: number(found.baseline_success),
        "Arm": lambda found: number(found.arm_success),
        "Difference": lambda found: difference(found.difference),
        "Collapses": lambda found: f"{found.arm_collapses} against {found.baseline_collapses}" if found.seeds else "",
        "Level": lambda found: percent(found.confidence),
        "Verdict": lambda found: found.word or "none",
        "Tokens, at equal success": lambda found: tokens(found.length_difference),
    }
    for index, effect in enumerate(findings.effects, 1):
        words = list(effect.settings_by_verdict)
        rows = [replace(found, arm=setting) for setting, found in effect.by_setting.items()]
        blocks: list[Block] = [Text(_sentence(findings, effect)), table(rows, columns)]
        if drawn := [row for row in rows if row.seeds]:
            margin = next(iter(findings.joint.studies.values())).plan.config.study.margin
            drawing = figures.differences(drawn, dict.fromkeys(effect.by_setting, figures.ARM_COLOUR), margin)
            blocks.append(Figure(f"effect-{index}", "Each dot is a seed, and the band is the margin.", drawing))
        yield Box("card", blocks, effect.arm, words[0] if len(words) == 1 else "differs")
    if findings.effects:
        yield Text(
            "Intervals are widened for the number of settings, arms and looks (Bonferroni), so that all of a stage's "
            "hold together at 95%. An arm is only ever set against the baseline of its own setting.",
            "note",
        )
    for sentence, command in _advice(findings, Path()):
        yield from (Text(sentence), Code(command, "In the study's folder"))


def _settings(findings: JointFindings) -> Iterator[Block]:
    for name, own in findings.settings.items():
        study = own.study
        yield Heading(name)
        yield Box("card", [Text(sentence) for sentence in spoken(own, arm_sentences(own))])
        yield from answer_sections.suites(own)
        yield Text(
            f"It spent {study.spent_hours:,.3g} of its {study.plan.budget_hours:.3g} device-hours. Its whole report is "
            f"{(study.folder / 'report.html').relative_to(findings.joint.folder)}.",
            "note",
        )


def _setup(joint: JointStudy) -> Iterator[Block]:
    yield Code(joint.plan.command, "The command that repeats this study")
    commands = (added.command for study in joint.studies.values() for added in study.plan.additions)
    yield from (Code(command, "It was extended with") for command in dict.fromkeys(commands) if command)
