"""Writes a study's report from its stored files alone."""

from dataclasses import dataclass
from html import escape
from pathlib import Path

from ablation.files import write_json, write_text
from ablation.report.text import difference, printable
from ablation.study.store import read_study
from ablation.study.verdict import compare_arms


@dataclass(frozen=True)
class Report:
    sentences: list[str]
    html: Path
    refused: bool


def write_report(study_dir: Path) -> Report:
    import pandas as pd

    study = read_study(study_dir)
    comparisons = compare_arms(study)
    sentences = [printable(f"{c.arm}: {c.verdict or c.reason} {difference(c.difference)}") for c in comparisons]
    nested = ["traceback", "hardware", "library_versions", "hashes", "config"]
    runs = pd.DataFrame([vars(run.result) for run in study.runs]).drop(columns=nested)
    write_text(study.folder / "runs.csv", runs.to_csv(index=False))
    hours = {"budget_hours": study.plan.config.budget.hours, "spent_hours": study.spent_hours}
    verdict = {"winner": study.winner, "gates": study.gates, "comparisons": comparisons}
    write_json(study.folder / "verdict.json", verdict | hours)
    write_text(study.folder / "report.md", "\n\n".join(sentences))
    write_text(study.folder / "report.html", "".join(f"<p>{escape(line)}</p>" for line in sentences))
    return Report(sentences, study.folder / "report.html", any(c.refused for c in comparisons))
