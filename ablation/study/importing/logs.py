"""Reads scores from a long table, a table with a column for each run, or the log of one run of TRL or verl."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ablation.errors import UsageError, require
from ablation.study.importing.names import TRL_STATE, are_numbered, arm_and_seed, some, success_among, tidy
from ablation.study.importing.options import ImportOptions
from ablation.tasks.cells import plain_name
from ablation.tasks.formats.table import NoHeader, Table
from ablation.tasks.tables import is_saved_data_set, read_tables

MAX_SCORES = 1_000_000

# The first that a table has. W&B's own step counts calls of its logger, so a trainer's comes before it.
_USUAL = {
    "arm": ("arm",),
    "seed": ("seed",),
    "step": ("global_step", "train/global_step", "step", "steps", "_step", "training/global_step", "iteration"),
    "run": ("run", "run_name", "name", "run_id"),
}
_KINDS_OF_ROW = ("split", "phase", "mode", "metric", "tag")
_STUDY_CURVES, _STUDY_RUNS = {"stage", "share", "device_seconds"}, {"stage", "allowance", "held_out_success"}
_NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_BOUNDS = ("__MIN", "__MAX")

Records = list[tuple[int, dict[str, Any]]]


class Score(NamedTuple):
    arm: str  # these two are empty unless a column gave them
    seed: str
    name: str  # of its run, in a header or a cell
    step: float | None
    value: float | None
    is_percent: bool
    row: int


@dataclass
class Log:
    source: str
    name: str  # stands in for the arm or the seed where the table has none
    scores: list[Score] = field(default_factory=list)
    logged_as: str = ""
    of_study: str = ""  # "curves" or "runs", if it is that table of a study's report
    notes: list[str] = field(default_factory=list)
    other_columns: list[str] = field(default_factory=list)


def log_file(path: Path) -> Path:
    """In a folder that TRL wrote, the latest state holds the whole history."""
    if not path.is_dir() or is_saved_data_set(path):
        return path
    states = [state for state in path.glob(f"checkpoint-*/{TRL_STATE}") if state.parent.name[11:].isdecimal()]
    latest = max(states, key=lambda state: int(state.parent.name[11:]), default=path / TRL_STATE)
    found = path / TRL_STATE if (path / TRL_STATE).is_file() else latest
    require(found.is_file(), f"{path} is a folder without a {TRL_STATE}. Name the files in it.")
    return found


def read_logs(path: Path, name: str, options: ImportOptions) -> list[Log]:
    named = (options.arm_column, options.seed_column, options.step_column, *options.success_column)
    known = {plain_name(each) for each in (*filter(None, named), *sum(_USUAL.values(), ("success",)))}

    def is_header(cells: Sequence[str]) -> bool:
        names = set(filter(None, map(plain_name, cells)))
        return len(names) > 1 and not known.isdisjoint(names)

    try:
        tables = read_tables(path, is_header, options.encoding)
    except NoHeader:
        raise UsageError(
            f"{path} has no header row such as `arm,seed,step,success`. Add one, or name its columns with "
            "--arm-column, --seed-column, --step-column and --success-column."
        ) from None
    except UsageError as error:
        raise UsageError(_in_our_words(str(error))) from error
    return [_read(table, table.part if tables[1:] else name, options) for table in tables]


def _in_our_words(message: str) -> str:
    return message.replace("task.encoding", "--encoding")


def _read(table: Table, name: str, options: ImportOptions) -> Log:
    require(not table.faults, f"{some(table.faults[:1])}.")
    log = Log(table.name, name, notes=list(map(_in_our_words, table.warnings)))
    records = _chosen_rows(list(_records(table)), options, log)
    columns = _columns(records)
    roles = {role: _column(role, columns, options, log) for role in _USUAL}
    if log.of_study and not options.step_column:
        roles["step"] = "share" if log.of_study == "curves" else None
    others = [column for column in columns if column not in roles.values()]
    scored = _scored_columns(others, roles, options, log)
    log.other_columns = [column for column in others if column not in scored and not column.endswith(_BOUNDS)]
    require(len(records) * len(scored) <= MAX_SCORES, f"{log.source} has over {MAX_SCORES:,} scores. Keep fewer steps.")
    for row, record in records:
        where = f"{log.source}, row {row}"
        arm, seed, run = (tidy(record.get(roles[role] or "")) for role in ("arm", "seed", "run"))
        for column, run_name in scored.items():
            text = tidy(record.get(column))
            value = _number(text.removesuffix("%"), f"{where}: {column}")
            if len({tidy(record.get(column + end)) for end in _BOUNDS}) > 1:
                raise UsageError(f"{where}: {column} is a mean of several runs or steps. Export the runs ungrouped.")
            blank = [str(roles[role]) for role, cell in (("arm", arm), ("seed", seed)) if roles[role] and not cell]
            step = _step(tidy(record.get(roles["step"])), where, table) if roles["step"] else None
            if blank := blank + ([roles["step"]] if roles["step"] and step is None else []):
                require(value is None, f"{where} has a score but no {blank[0]}. Fill it in, or remove the row.")
            else:
                log.scores.append(Score(arm, seed, run_name or run, step, value, "%" in text + log.logged_as, row))
    return log


def _records(table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    """`read_tables` finds TRL's `log_history` by itself. A line of verl's has its metrics under `data`."""
    for row, record in table.rows:
        require(isinstance(record, dict), f"{table.name}, row {row} is no record with named fields.")
        if isinstance(record.get("data"), dict):
            record = record["data"] | {key: value for key, value in record.items() if key != "data"}
        if any(map(tidy, record.values())):
            yield row, record


def _columns(records: Records) -> list[str]:
    return list(filter(None, dict.fromkeys(column for _, record in records for column in record)))


def _chosen_rows(records: Records, options: ImportOptions, log: Log) -> Records:
    require(records, f"{log.source} has no rows. Of a study that was not judged on its curve, import runs.csv.")
    columns = {plain_name(column): column for column in _columns(records)}

    def values(column: str) -> list[str]:
        return list(dict.fromkeys(tidy(record.get(column)) for _, record in records))

    chosen = {plain_name(key): tidy(value) for key, _, value in (each.partition("=") for each in options.where)}
    for key, value in chosen.items():
        require(key in columns, f"--where: {log.source} has no column {key}. It has: {some(columns.values())}.")
        require(value in values(columns[key]), f"--where: {key} is never {value}, but {some(values(columns[key]))}.")
        records = [(row, record) for row, record in records if tidy(record.get(columns[key])) == value]
    if (names := set(columns.values())) >= _STUDY_CURVES or names >= _STUDY_RUNS:
        log.of_study = "curves" if names >= _STUDY_CURVES else "runs"
        return _of_one_stage(records, options.baseline, log)
    for key in set(_KINDS_OF_ROW) & columns.keys() - chosen.keys() - {plain_name(options.arm_column)}:
        kinds = values(columns[key])
        require(
            len(kinds) == 1 and not re.search("train|reward", kinds[0], re.IGNORECASE),
            f"In {log.source}, {key} is {some(kinds)}. Say which rows are held-out success, with --where {key}=VALUE.",
        )
    return records


def _of_one_stage(records: Records, baseline: str, log: Log) -> Records:
    """A study compares within a stage, and neither tuning runs nor those that differ in what is frozen."""
    records = [(row, record) for row, record in records if record.get("purpose") != "tuning"]
    stages = {tidy(record["stage"]) for _, record in records if tidy(record.get("arm")) == baseline}
    require(len(stages) < 2, f"Both stages of {log.source} have an arm {baseline}. Choose one, as in --where stage=2.")
    kept = [(row, record) for row, record in records if not stages or tidy(record["stage"]) in stages]
    if len(kept) < len(records):
        log.notes.append(f"Of {log.source}, only stage {min(stages)} was read, since that has the baseline.")
    return [(row, {**record, "held_out_success": None} if record.get("differs_in") else record) for row, record in kept]


def _column(role: str, columns: Collection[str], options: ImportOptions, log: Log) -> str | None:
    by_name = {plain_name(column): column for column in columns}
    if not (named := getattr(options, f"{role}_column", None)):
        return next((by_name[name] for name in _USUAL[role] if name in by_name), None)
    require(plain_name(named) in by_name, f"--{role}-column: {log.source} has no {named}. It has: {some(columns)}.")
    return named if named in columns else by_name[plain_name(named)]


def _scored_columns(
    columns: list[str], roles: dict[str, str | None], options: ImportOptions, log: Log
) -> dict[str, str]:
    """Those that hold success, each with the name of its run if it has one of its own."""
    require(columns, f"{log.source} has no column of scores. Add one named success.")
    headers = {
        column: column.rpartition(" - ") for column in columns if " - " in column and not column.endswith(_BOUNDS)
    }
    if headers and not roles["arm"]:  # W&B's "run name - metric"
        metrics = dict.fromkeys(metric for _, _, metric in headers.values() if metric != "_step")
        log.logged_as = success_among(metrics, options, log.source)
        return {column: tidy(run) for column, (run, _, metric) in headers.items() if metric == log.logged_as}
    runs, numbered = (
        [column for column in columns if not column.endswith(_BOUNDS)],
        are_numbered(columns, options.baseline),
    )
    try:
        log.logged_as = success_among(runs, options, log.source)
    except UsageError:
        has_runs = options.baseline in runs or any(arm_and_seed(tidy(run), options, numbered) for run in runs)
        if options.success_column or not has_runs:
            raise
        return {column: tidy(column) for column in runs}
    return {log.logged_as: ""}


def _number(text: str, where: str) -> float | None:
    if text.casefold() in _NO_VALUE:
        return None
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    require(math.isfinite(value), f"{where} is {text[:40]!r}, which is no number. Correct it, or leave it empty.")
    return value


def _step(text: str, where: str, table: Table) -> float | None:
    require(
        table.delimiter != ";" or not re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text),
        f"{where}: the step {text} may have a decimal point or a mark for thousands. Write it without the mark.",
    )
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}([, ']\d{3})+", text)
    step = _number(re.sub(r"\D", "", text) if is_grouped else text, f"{where}: the step")
    require(step is None or step >= 0, f"{where}: the step {text} is below 0. Count steps from 0.")
    return step
