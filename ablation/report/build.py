"""Writes the report of a run, a study or a sweep, from its stored files alone."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from ablation.analysis.decisions import extend_command
from ablation.analysis.findings import Findings, JointFindings, draw_findings, verdict_record
from ablation.analysis.grids import full_grid
from ablation.analysis.imported import STAGE, judge_import
from ablation.config import STAGE_GROUPS
from ablation.errors import require
from ablation.records import Evaluation
from ablation.report import (
    answer_sections,
    factors,
    headline,
    imported,
    joint,
    latex,
    outcome_sections,
    record_sections,
)
from ablation.report.document import (
    Block,
    Box,
    Document,
    Figure,
    Scoreboard,
    render_html,
    render_markdown,
)
from ablation.report.loading import JointTables
from ablation.report.scoreboard import scoreboards
from ablation.report.sentences import arm_sentences, hidden_arms, metric_words, next_step, notices, spoken, stage_prefix
from ablation.report.tables import SUMMARIES, Tables, to_csv
from ablation.report.text import counted
from ablation.report.view import AXES, View
from ablation.storage.files import replacing, write_json, write_text
from ablation.study.record.imported import is_imported, read_import
from ablation.study.record.names import shown_names
from ablation.study.record.plan import PLAN
from ablation.study.record.study import Study
from ablation.study.store import Sweep, read_study, read_sweep
from ablation.text import printable


@dataclass(frozen=True)
class Report:
    sentences: list[str]  # the verdicts, as plain text without control characters
    html: Path
    refused: bool  # some runs were not compared, because they differ in what must be frozen
    advice: list[str]  # for each stage with undecided arms, what another look costs, and the command that takes it
    conclusion: str = ""
    scoreboards: tuple[Scoreboard, ...] = ()
    effects: tuple[str, ...] = ()  # a line for each main effect and interaction of a full grid


def write_report(folder: Path, view: View | None = None, out: Path | None = None) -> Report:
    """Each setting's own, and then the joint one if there are several. Returns that of `folder` itself.

    They are written into `out`, or else beside the records. The tables for programs are whole under any `view`.
    """
    view, out = view or View(), (out or folder).absolute()
    if is_imported(folder):
        return _write_imported_report(folder.absolute(), view, out)
    sweep = read_sweep(folder)
    view = _view_of(sweep, view)
    reports = [
        _write_own_report(study, view, out / study.folder.relative_to(sweep.folder)) for study in sweep.studies.values()
    ]
    return write_joint_report(folder, view, out) if sweep.has_settings else reports[0]


def _view_of(sweep: Sweep, view: View) -> View:
    plans = [study.plan for study in sweep.studies.values()]
    grids = filter(None, (full_grid(plan.stage(2)) for plan in plans if view.labels))
    keys = [", ".join(factor.keys) for grid in grids for factor in grid.factors]
    arms = {key: name for plan in plans for key, name in shown_names(plan).items()}
    view = view.among(arms, [*filter(None, sweep.studies), *keys])
    trained = {stage for stage in STAGE_GROUPS if any(plan.trains(stage) for plan in plans)}
    is_of_use = not view.chosen or any(stage in trained for stage, _ in view.chosen)
    require(is_of_use, f"--arms: {', '.join(view.arms)} only went through the gate. Name an arm that trained.")
    return view


def _shown(stored: Findings, view: View) -> Findings:
    findings, label = stored.shown(view.arm_labels, view.chosen), view.other_labels.get
    effects = [
        replace(
            effect,
            key=label(effect.key, effect.key),
            other_key=effect.other_key and label(effect.other_key, effect.other_key),
        )
        for effect in findings.factors
    ]
    return findings if effects == findings.factors else replace(findings, factors=effects)


def _write_own_report(study: Study, view: View, out: Path) -> Report:
    stored = draw_findings(study)
    _write_tables(out, tables := Tables(stored), verdict_record(stored, arm_sentences(stored)))
    if (findings := _shown(stored, view)) is not stored:
        tables = Tables(findings)
    boards, noticed = scoreboards(findings, view.columns), notices(findings)
    for stage, board in boards.items():
        write_text(out / "tables" / f"scoreboard-stage{stage}.tex", latex.table_float(board, stage, noticed))
    document = _document(findings, tables, boards, view)
    page = _write_pages(out, document, view, hidden_arms(findings))
    said, advice = [*noticed, *spoken(findings)], list(_advice(findings.whole))
    effects = tuple(map(factors.effect_sentence, findings.factors))
    return Report(said, page, bool(findings.foreign), advice, document.conclusion, tuple(boards.values()), effects)


def _write_imported_report(folder: Path, view: View, out: Path) -> Report:
    stored = judge_import(read_import(folder))
    view, baseline = view.among({(STAGE, arm): arm for arm in stored.arms}), stored.imported.baseline
    require(view.chosen != {(STAGE, baseline)}, f"--arms: {baseline} is the baseline. Name an arm to set against it.")
    has_axis = view.axis is None or AXES[view.axis].column == stored.imported.axis
    require(has_axis, f"--x: these runs were imported without their {view.axis}. Leave the option out.")
    _write_tables(out, imported.ImportedTables(stored, folder), imported.record(stored))
    whole = stored.labelled(view.arm_labels)
    findings = whole.only([view.arm_labels.get(key, key[1]) for key in view.chosen] or whole.arms)
    board, noticed = imported.board(findings, view.columns), imported.notices(findings)
    write_text(out / "tables" / "scoreboard-stage2.tex", latex.table_float(board, STAGE, noticed))
    document = imported.document(findings, imported.ImportedTables(whole, folder), board)
    page = _write_pages(out, document, view, imported.hidden_arms(findings))
    return Report([*noticed, *imported.sentences(findings).values()], page, False, [], document.conclusion, (board,))


def write_joint_report(folder: Path, view: View | None = None, out: Path | None = None) -> Report:
    """On Slurm each setting's last job writes it. One that read before another's runs ended writes it again."""
    view, out = view or View(), (out or folder).absolute()
    while True:
        stored = JointFindings.of(sweep := read_sweep(folder))
        _write_tables(out, JointTables(stored), joint.record(stored))
        shown = {view.other_labels.get(name, name): _shown(own, view) for name, own in stored.settings.items()}
        document = joint.document(findings := JointFindings(sweep, shown))
        page = _write_pages(out, document, view, max(map(hidden_arms, shown.values())))
        if _endings(sweep.reread()) == _endings(sweep):
            break
    refused = any(own.foreign for own in findings.settings.values())
    advice = [printable(f"{said}\n  {command}", keep="\n") for said, command in joint.advice(findings, sweep.folder)]
    boards, effects = tuple(joint.boards(findings, view.columns)), tuple(joint.effect_sentences(findings))
    return Report(joint.sentences(findings), page, refused, advice, document.conclusion, boards, effects)


def _endings(sweep: Sweep) -> int:
    return sum(bool(attempt.ending) for study in sweep.studies.values() for attempt in study.attempts)


def _write_tables(folder: Path, tables: Mapping[str, pd.DataFrame], verdicts: dict[str, Any]) -> None:
    write_text(folder / "runs.csv", to_csv(tables["runs"]))
    write_json(folder / "verdict.json", verdicts)
    for name in (name for name in tables if name in SUMMARIES):
        write_text(folder / "tables" / f"{name}.csv", to_csv(tables[name]))


def _write_pages(folder: Path, document: Document, view: View, hidden: str) -> Path:
    """A figure may leave the page, so its caption for LaTeX repeats the notice of `hidden` arms."""
    drawings = {}
    for figure in _figures(chain(document.lead, *document.sections.values())):
        drawing = drawings[figure.name] = figure.sketch(view.width)
        write_text(folder / "figures" / f"{figure.name}.svg", drawing.svg)
        write_text(folder / "figures" / f"{figure.name}.tex", latex.figure_float(figure, view.width, hidden))
        with replacing(folder / "figures" / f"{figure.name}.pdf") as scratch:
            scratch.write_bytes(drawing.pdf)
    write_text(folder / "appendix.md", render_markdown(document, appendix=True))
    write_text(folder / "report.md", render_markdown(document))
    write_text(folder / "report.html", render_html(document, drawings))
    return folder / "report.html"


def _document(findings: Findings, tables: Tables, boards: dict[int, Scoreboard], view: View) -> Document:
    study, whole = findings.study, findings.whole
    plan, config = study.plan, study.plan.config
    axis = AXES[view.axis or ("steps" if config.budget.steps else "time")]
    sections = {
        "Verdicts in words": chain(outcome_sections.verdicts(findings), _related(study.folder)),
        "Held-out success": outcome_sections.success(findings, tables),
        "Where the answers differ": answer_sections.differing_answers(findings),
        "Suites": answer_sections.suites(findings),
        "Length": answer_sections.lengths(findings),
        "Tuning": outcome_sections.tuning(findings),
        "Learning": chain(
            outcome_sections.learning(findings, tables, axis), answer_sections.training_signals(findings, tables)
        ),
        "Where the time went": outcome_sections.time(findings),
        "Gate": record_sections.gate(study, tables),
        "Budget": record_sections.budget(study),
        "Runs": record_sections.runs(whole, tables if whole is findings else Tables(whole)),
        "Completions": chain(record_sections.completions(findings), answer_sections.training_samples(findings)),
        "Set-up": record_sections.setup(study),
    }
    items = f" on {_items(study.base.evaluation)}" if study.base else ""
    most_seeds = max(len(wave.seeds) for wave in plan.waves if wave.purpose != "tuning")
    matched_on = counted(config.budget.steps, "step") if config.budget.steps else "device time"
    split = "dev" if all(wave.split == "dev" for wave in plan.waves) else "held-out"  # tuning's waves may come last
    facts = {
        "Metric": f"{split} {metric_words(study)}{items}",
        "Seeds": str(most_seeds) if most_seeds == len(plan.seeds) else f"{len(plan.seeds)} to {most_seeds}",
        "Matched on": matched_on if plan.compares else "",
        "Device-hours": f"{study.spent_hours:,.3g} of {plan.budget_hours:g}",
        "Intervals": f"widened for {plan.settings} settings" if plan.settings > 1 else "",
        "Device": "a CPU worker" if plan.device == "cpu" else "a GPU",
    }
    kind = "two-stage GRPO ablation" if whole.stages[1:] else "GRPO ablation" if plan.compares else "GRPO run"
    return Document(
        title=f"{Path(config.model.name).name} on {config.task.name}",
        subtitle=f"A {kind}, planned on {plan.created[:10]}",
        facts={name: value for name, value in facts.items() if value},
        conclusion=headline.conclusion(findings, boards),
        lead=list(headline.lead(findings, tables, boards, axis)),
        sections={title: blocks for title, section in sections.items() if (blocks := list(section))},
    )


def _items(evaluation: Evaluation) -> str:
    """As the intervals count them."""
    problems, rows = len(evaluation.problem_scores("greedy")), len(evaluation.items)
    return counted(problems, "item") + (f", in {rows:,} variants" if rows > problems else "")


def _advice(findings: Findings) -> Iterator[str]:
    """Unlike the stored files, which may be moved, it names the folder."""
    study = findings.study
    for stage in STAGE_GROUPS:
        if step := next_step(findings, stage):
            sentence, follow_up = step
            command = printable(extend_command([study], str(study.folder), stage, follow_up.hours))
            yield stage_prefix(findings, stage) + sentence + (f"\n  {command}" if follow_up.command else "")


def _related(folder: Path) -> Iterator[Block]:
    """The verdicts of studies kept under related/, such as the same arms at equal steps."""
    for path in sorted(folder.glob(f"related/*/{PLAN}")):
        other = draw_findings(read_study(path.parent)).shown()
        sentences = [*notices(other), *spoken(other)]
        yield from outcome_sections.related(other.study.plan, path.parent.name, sentences)


def _figures(blocks: Iterable[Block]) -> Iterator[Figure]:
    for block in blocks:
        if isinstance(block, Figure):
            yield block
        elif isinstance(block, Scoreboard) and block.figure:
            yield block.figure
        elif isinstance(block, Box):
            yield from _figures(block.blocks)
