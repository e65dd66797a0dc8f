"""The sections that let a reader check the study: gate, budget, runs, failures, completions and set-up."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ablation.analysis.findings import Findings
from ablation.config import FROZEN_GROUPS
from ablation.gate.results import Check, GateResult
from ablation.records import Example
from ablation.report import figures
from ablation.report.document import Block, Box, Code, Figure, Heading, TableBlock, Text, clipped, folded_if_long, table
from ablation.report.scoreboard import stage_settings, written
from ablation.report.sentences import stage_prefix
from ablation.report.tables import Tables
from ablation.report.text import ABSENT, counted, listed, number
from ablation.storage.schema import flat, to_plain
from ablation.study.planning.arms import warnings_of_added
from ablation.study.record.runs import Run
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm

_EXAMPLE_PROBLEMS, _EXAMPLE_ARMS = 3, 12
_SPENT_ON = {
    "base": "The base model's evaluation",
    "gate": "Gate",
    "timing": "Timing",
    "training": "Training",
    "evaluation": "Evaluations",
    "restarts": "Restarts",
    "failures": "Failed attempts",
}


def gate(study: Study, tables: Tables) -> Iterator[Block]:
    options = [job.option for job in study.plan.jobs_of("gate")]
    if not options:
        return
    yield Text("The gate checks that each stage-1 option is still the same algorithm as the plain reference.")
    checks = (job for job in study.plan.jobs.values() if job.kind != "run")
    if reused := [job.option or "the timing" for job in checks if study.reused_from(job)]:
        yield Text(f"Reused from an earlier study, which had the same code and settings: {listed(reused)}.")
    if len(tables.gate):
        caption = "Dots are checks that passed, and crosses those that failed. The line is the bound."
        yield Figure("gate", caption, figures.gate_errors(tables.gate))
    headings = ["Option", "Result", "Checks passed", "Worst check", "Error", "Bound"]
    yield TableBlock(headings, [[option, *_gate_cells(study.gates.get(option))] for option in options])
    failed = [
        [option, *_check_cells(check), _check_detail(check)]
        for option, result in study.gates.items()
        for check in result.checks
        if not check.passed
    ]
    if failed:
        yield Heading("Failed checks")
        yield folded_if_long(
            counted(len(failed), "check"), TableBlock(["Option", "Check", *headings[-2:], "Detail"], failed)
        )
    if reached := [[option, result.reach] for option, result in study.gates.items() if result.sizes]:
        yield TableBlock(["Option", "Sizes reached, not all in one case"], reached)
    unchecked = [[option, note] for option, result in study.gates.items() for note in result.notes]
    if unchecked:
        yield TableBlock(["Option", "Not checked"], unchecked)
    yield Text("Every check is in tables/gate.csv.", "note")


def _gate_cells(result: GateResult | None) -> list[str]:
    if not result or not result.checks:
        return ["failed" if result else "no result", ABSENT, "", ABSENT, ABSENT]
    worst = max(result.checks, key=lambda c: (not c.passed, (c.error or 0.0) / c.bound if c.bound else 0.0))
    verdict = ("passed" if result.passed else "failed") + (", in the interpreter" if result.interpreted else "")
    return [verdict, f"{sum(check.passed for check in result.checks)}/{len(result.checks)}", *_check_cells(worst)]


def _check_cells(check: Check) -> list[str]:
    return [f"{check.case}, {check.tensor}, {check.precision}", number(check.error, ".1e"), number(check.bound, ".1e")]


def _check_detail(check: Check) -> str:
    return clipped(check.detail) + (f" Its batch is kept in {check.replay}." if check.replay else "")


def budget(study: Study) -> Iterator[Block]:
    plan, total = study.plan, study.plan.budget_seconds
    device = "Without a GPU, a worker is one device." if plan.device == "cpu" else "A GPU is one device."
    yield Text(f"Device time is wall time multiplied by the devices held. {device} Time in a queue is free.")
    if (settled := study.settlement) and not settled.refusal:
        steps = f", and stops after {counted(n, 'step')}" if (n := plan.config.budget.steps) else ""
        yield Text(
            f"A run's allowance is {settled.allowance:,.1f} device-seconds, start-up included{steps}. "
            f"Its evaluation has another {settled.evaluation_reserve:,.1f}."
        )
    spent = {_SPENT_ON.get(kind, kind): seconds for kind, seconds in study.spending.items()}
    columns = {
        "Spent on": lambda row: row[0],
        "Device-seconds": lambda row: number(row[1], ",.1f"),
        "Device-hours": lambda row: number(row[1] / 3600, ",.4f"),
        "Of the budget": lambda row: number(row[1] / total, ".1%"),
    }
    yield table([*spent.items(), ("In all", study.spent_hours * 3600), ("Budget", total)], columns)


def runs(findings: Findings, tables: Tables) -> Iterator[Block]:
    study = findings.study
    statuses = Counter(run.result.status for run in study.runs)
    unmatched = sum(not run.matched for run in study.runs)
    tally = ", ".join(f"{count} {status}" for status, count in statuses.items())
    marked = {
        "Not matched": unmatched,
        "Reused, and charged nothing": sum(bool(run.result.reused_from) for run in study.runs),
    }
    marks = "".join(f" {mark}: {count}." for mark, count in marked.items() if count)
    yield Text(f"{counted(len(study.runs), 'run')}: {tally}.{marks}")
    yield from _failures(study)
    yield Heading("Every run")
    columns = {
        "Stage": lambda run: run.result.stage,
        "Arm": lambda run: run.result.arm,
        "Seed": lambda run: run.result.seed,
        "Status": lambda run: run.result.status,
        "Steps": lambda run: run.result.steps,
        "Device-seconds, evaluation included": lambda run: number(run.result.device_seconds, ",.1f"),
        "Allowance used": lambda run: number(run.share or None, ".0%"),
        "Success": lambda run: number(run.result.held_out_success),
        "Note": lambda run: _run_note(findings, run),
    }
    yield folded_if_long(counted(len(study.runs), "run"), table(study.runs, columns), rows=24)
    if study.attempts:
        attempts = {
            "Job": lambda row: row.job,
            "Attempt": lambda row: row.attempt,
            "Status": lambda row: row.status,
            "Device-seconds": lambda row: number(row.device_seconds, ",.1f"),
            "Cause": lambda row: clipped(row.cause) if isinstance(row.cause, str) else "",
        }
        yield Heading("Every attempt")
        yield folded_if_long(counted(len(study.attempts), "attempt"), table(tables.attempts.itertuples(), attempts))
    if len(tables.outcomes):
        counts = tables.outcomes.pivot_table("completions", ["stage", "arm", "split"], "outcome", "sum", 0, sort=False)
        rows = [[str(key[0] or ABSENT), *key[1:], *(f"{n:,}" for n in row)] for key, *row in counts.itertuples()]
        yield Heading("Verifier outcomes")
        yield Box(
            "fold", [TableBlock(["Stage", "Arm", "Split", *counts.columns], rows)], "Completions, summed over seeds"
        )


def _run_note(findings: Findings, run: Run) -> str:
    differs = findings.foreign.get(run.job.name)
    collapsed = run.job.seed in findings.arms[run.job.arm.stage, run.job.arm.name].collapsed_seeds
    was_evaluated = run.result.status == "completed" and run.job.split == "held_out"
    metric = findings.study.plan.config.study.metric
    notes = [
        differs and f"Not compared: it differs from the study in {', '.join(differs)}.",
        run.result.reused_from and f"Reused from {run.result.reused_from}.",
        run.job.is_tuning
        and f"Tuning{', a short run' if run.job.is_short else ''}: a dev success of {number(run.result.dev_success)}.",
        "Diverged, and scores 0." if run.result.diverged else collapsed and "Collapsed.",
        run.mismatch and f"Not matched. {run.mismatch}",
        was_evaluated and not run.evaluation and "Its held_out.json is missing.",
        was_evaluated and run.evaluation and not run.scores(metric) and "Its curve.json is missing.",
        run.result.cause and clipped(run.result.cause),
    ]
    return " ".join(str(note) for note in notes if note)


def _failures(study: Study) -> Iterator[Block]:
    failures = [
        (f"{attempt.reservation.job}, attempt {attempt.reservation.number}", ending.cause, ending.traceback)
        for attempt in study.attempts
        if (ending := attempt.ending) and ending.status == "failed"
    ]
    failures += [
        (run.job.name, run.result.cause, run.result.traceback)
        for run in study.runs
        if run.result.diverged and not study.has_failed(run.job)
    ]
    failures += [
        (f"timing of {arm}", timing.error.strip().rpartition("\n")[2], timing.error)
        for arm, timing in study.timings.items()
        if timing.error
    ]
    if failures:
        yield Heading("Failures")
    for title, cause, traceback in failures:
        trace = [Box("fold", [Code(clipped(traceback))], "Traceback")] if traceback else []
        yield Box("card", [Text(clipped(cause or "No cause was recorded.")), *trace], title, "failed")


def completions(findings: Findings) -> Iterator[Block]:
    study = findings.study
    if not study.base or not study.base.evaluation.examples:
        return
    after: dict[tuple[int, str], tuple[str, Any]] = {}
    for run in findings.comparable_runs:
        if run.evaluation:
            label = study.plan.label(stage_prefix(findings, run.job.arm.stage, ",") + run.job.arm.name)
            shown = f"{label or 'After training'}, seed {run.job.seed}", run.evaluation
            after.setdefault((run.job.arm.stage, run.job.arm.name), shown)
    models = [("Before training", study.base.evaluation), *list(after.values())[-_EXAMPLE_ARMS:]]
    yield Text(
        "Greedy completions of the first held-out problems, each from an arm's first completed seed. "
        "The tokens that end or pad a text are not shown."
    )
    for index, problem in enumerate(study.base.evaluation.examples[:_EXAMPLE_PROBLEMS]):
        answers = [
            Code(clipped(example.completion), label, _judged(example))
            for label, evaluation in models
            for example in evaluation.examples[index : index + 1]
        ]
        asked = [Code(clipped(problem.prompt), "Prompt"), Code(clipped(problem.answer), "Answer")]
        yield Box("fold" if index else "card", [Box("grid", [*asked, *answers])], f"Problem {index + 1}")


def _judged(example: Example) -> str:
    return "right" if example.correct else "cut off" if example.truncated else "wrong"


def setup(study: Study) -> Iterator[Block]:
    plan = study.plan
    yield Code(plan.command, f"The command that repeats this {plan.noun}")
    yield from (Code(added.command, "It was changed with") for added in plan.additions if added.command)
    yield from (Code(warning, "The plan warned") for warning in (*plan.warnings, *warnings_of_added(plan.arms)))
    yield Heading("Arms")
    arms = {"Stage": lambda arm: arm.stage, "Arm": lambda arm: arm.name, "Settings": lambda arm: _changes(study, arm)}
    yield folded_if_long(counted(len(plan.arms), "arm"), table(plan.arms, arms))
    yield Heading("Frozen for every run")
    frozen = [[group, written(plan, flat(to_plain(getattr(plan.config, group))))] for group in FROZEN_GROUPS]
    yield TableBlock(["Group", "Settings"], frozen)
    hashes = [[name.removeprefix(f"{plan.working_dir}/"), sha] for name, sha in (plan.hashes | plan.sources).items()]
    yield Box("fold", [TableBlock(["Of", "SHA-256"], hashes)], "Hashes")
    yield Heading("Hardware and versions")
    finished = [run.result for run in study.runs if run.result.hardware]
    machines = [result.hardware for result in finished] or ([study.base.hardware] if study.base else [])
    versions = [result.library_versions for result in finished] or [plan.library_versions]
    revisions = [{"model revision": result.model_revision} for result in finished if result.model_revision]
    tables = [
        TableBlock(["Hardware", ""], _tally(machines)),
        TableBlock(["Version of", ""], _tally(versions + revisions)),
    ]
    yield Box("grid", tables)


def _changes(study: Study, arm: Arm) -> str:
    """All the settings of a stage's first arm, and of another those that differ from the first's."""
    first = study.plan.stage(arm.stage)[0]
    own, usual = (flat(stage_settings(study.plan, side)) for side in (arm, first))
    return written(study.plan, {key: value for key, value in own.items() if arm is first or usual.get(key) != value})


def _tally(records: list[dict[str, Any]]) -> list[list[str]]:
    """Each key's value, or where runs differ, each value with its number of runs. Host names stay out of a paper."""
    rows = []
    for key in dict.fromkeys(key for record in records for key in record if key != "host"):
        values = [record[key] for record in records if key in record]
        counts = Counter(", ".join(map(str, v)) or "none" if isinstance(v, list) else str(v) for v in values)
        several = "; ".join(f"{value} ({counted(count, 'run')})" for value, count in counts.items())
        rows.append([key, several if len(counts) > 1 else next(iter(counts))])
    return rows
