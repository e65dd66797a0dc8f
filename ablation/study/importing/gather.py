"""Joins the scores of all logs into runs, settles where they are compared, and stores that."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np

from ablation.errors import UsageError, require, suggest
from ablation.storage.files import write_json
from ablation.study.importing.logs import MAX_SCORES, Log, Score, log_file, read_logs
from ablation.study.importing.names import are_numbered, arm_and_seed, as_seed, file_names, is_doubtful, is_reward, some
from ablation.study.importing.options import ImportOptions
from ablation.study.record.imported import IMPORTED, Imported, ImportedRun, Seed, is_imported, read_import
from ablation.tasks.cells import plain_name

MAX_ARMS, MAX_RUNS = 100, 5_000

_LEAST_PERCENT = 5  # scores that never pass it may be sums of rewards
_MUCH_EARLIER = 0.75  # of the step at which an arm could be compared
_WIDEST_GAP = 0.5  # of the steps compared: no score is interpolated across more
_PICKS: dict[str, Callable[[list[float]], float]] = {"first": itemgetter(0), "last": itemgetter(-1), "mean": fmean}

Found = dict[tuple[str, Seed], list[tuple[Log, Score]]]


def gather(files: Sequence[str], options: ImportOptions, command: str) -> Imported:
    """Each of `files` is a path, or NAME=PATH."""
    logs = [log for path, name in _named(files) for log in read_logs(path, name, options)]
    require(sum(len(log.scores) for log in logs) <= MAX_SCORES, f"An import takes at most {MAX_SCORES:,} scores.")
    found = _by_run(logs, options)
    arms = list(dict.fromkeys(arm for arm, _ in found))
    require(
        len(arms) <= MAX_ARMS and len(found) <= MAX_RUNS,
        f"There are {len(arms):,} arms and {len(found):,} runs, and an import takes {MAX_ARMS} and {MAX_RUNS:,}.",
    )
    require(
        options.baseline in arms,
        f"--baseline: there is no arm '{options.baseline}'. {suggest(options.baseline, arms)} "
        f"Arms come from --arm-column, or from names as --names says.{_other_columns(logs)}",
    )
    require(arms[1:], f"All runs are of {options.baseline}, so there is nothing to compare. Add another arm's runs.")
    are_percent, axis = _are_percent(found, options), _axis(logs, options)
    runs = [_run(arm, seed, scores, are_percent, options.duplicates) for (arm, seed), scores in found.items()]
    require(any(run.steps for run in runs), "No run has a score. Name the column that has them with --success-column.")
    metric = options.metric or ("curve" if all(log.of_study == "curves" for log in logs) else "final")
    require(axis or (metric == "final" and not options.at), "Without steps, --metric curve and --at mean nothing.")
    logged_as = tuple(dict.fromkeys(log.logged_as for log in logs if log.logged_as))
    require(
        options.success_column or len(set(map(plain_name, logged_as))) < 2,
        f"The logs call their success {some(logged_as)}, which may be different test sets or measures. "
        "If they are one, give each name with --success-column.",
    )
    notes = [note for log in logs for note in log.notes]
    notes += ["The scores were read as percentages."] if are_percent else []
    return Imported(
        runs=tuple(sorted(runs, key=lambda run: (run.arm != options.baseline, arms.index(run.arm), _order(run.seed)))),
        baseline=options.baseline,
        metric=metric,
        margin=options.margin,
        axis=axis,
        marks=_marks([run for run in runs if run.steps], metric, options) if axis and options.at != "end" else (),
        pairing=options.pairing or ("shared" if all(log.of_study for log in logs) else "auto"),
        stopped=options.stopped,
        logged_as=logged_as,
        doubted=tuple(filter(is_doubtful, logged_as)),
        notes=tuple(notes),
        command=command,
    )


def store(imported: Imported, folder: Path) -> None:
    """A folder that holds this very import is left as it is, so that a command that was killed can be repeated."""
    require(not folder.is_file(), f"--out: {folder} is a file. Name a new folder.")
    if not (is_imported(folder) and read_import(folder) == imported):
        taken = folder.exists() and any(not path.match(f".{IMPORTED}.*.partial") for path in folder.iterdir())
        require(not taken, f"--out: {folder} is not empty, and nothing in it is overwritten. Name a new folder.")
        write_json(folder / IMPORTED, imported)


def _named(files: Sequence[str]) -> Iterator[tuple[Path, str]]:
    given = [file.partition("=")[::2] if "=" in file and not Path(file).exists() else ("", file) for file in files]
    paths = [log_file(Path(path).expanduser()) for _, path in given]
    for (label, _), path, name in zip(given, paths, file_names(paths), strict=True):
        yield path, label or name


def _order(seed: Seed) -> tuple[bool, Seed]:
    return isinstance(seed, str), seed


def _by_run(logs: list[Log], options: ImportOptions) -> Found:
    numbered = are_numbered({score.name or log.name for log in logs for score in log.scores}, options.baseline)
    found: Found = defaultdict(list)
    for log in logs:
        _require_real_seeds(log)
        known: dict[tuple[str, str, str], tuple[str, Seed | None]] = {}
        for score in log.scores:
            if (key := score[:3]) not in known:
                known[key] = _identify(log, score, options, numbered)
            arm, seed = known[key]
            found[arm, f"{log.name}:{score.row}" if seed is None else seed].append((log, score))
    return found


def _require_real_seeds(log: Log) -> None:
    """A sheet often ends in rows such as `mean` and `std`."""
    seeds = dict.fromkeys(as_seed(score.seed) for score in log.scores if score.seed)
    words = [seed for seed in seeds if isinstance(seed, str)]
    require(
        len(words) in (0, len(seeds)),
        f"The seeds of {log.source} are numbers, except for {some(words)}. If those rows are summaries, remove them. "
        "If they are runs, number them.",
    )


def _identify(log: Log, score: Score, options: ImportOptions, numbered: bool) -> tuple[str, Seed | None]:
    """Columns come first, then the run's name, then the file's. Without a seed, each row is a run of its own."""
    name = score.name or log.name
    said = arm_and_seed(name, options, numbered)
    is_listed = score.step is None and not log.other_columns and bool(score.arm)
    if score.arm and (score.seed or score.name):
        return score.arm, as_seed(score.seed) if score.seed else said[1] if said and said[1] is not None else name
    if score.seed:
        return said[0] if said and said[0] else name, as_seed(score.seed)
    if said:
        return score.arm or said[0] or log.name, name if said[1] is None else said[1]
    if is_listed:
        return score.arm, None
    raise UsageError(
        f"Cannot tell which {'seed' if score.arm else 'arm and seed'} {name!r} is, in {log.source}. Name the columns "
        "with --arm-column and --seed-column, give a pattern such as --names '{arm}_run{seed}', or name each file, "
        f"as in grpo-seed0=FILE.{_other_columns([log])}"
    )


def _axis(logs: list[Log], options: ImportOptions) -> Literal["step", "share", ""]:
    def axis(log: Log) -> Literal["step", "share", ""]:
        if all(score.step is None for score in log.scores):
            return ""
        return "share" if log.of_study == "curves" and options.step_column in (None, "share") else "step"

    sources = {axis(log): log.source for log in logs if log.scores}
    require(
        len(sources) == 1,
        f"{' and '.join(sources.values())} do not both count steps. Name their column with --step-column.",
    )
    return next(iter(sources))


def _are_percent(found: Found, options: ImportOptions) -> bool:
    """Of the scores without a percent sign."""
    if options.scale:
        return options.scale == "percent"
    tops = {key: max(0.0 if score.is_percent else score.value or 0.0 for _, score in own) for key, own in found.items()}
    if not (above := [key for key, top in tops.items() if top > 1]):
        return False
    high, below = max(above, key=tops.__getitem__), [key for key, top in tops.items() if 0 < top <= 1]
    beside = f", while {below[0][0]} (seed {below[0][1]}) stays within 1" if below else ""
    require(
        not below and tops[high] > _LEAST_PERCENT and not is_reward(found[high][0][0].logged_as),
        f"Cannot tell whether the scores are percentages: {high[0]} (seed {high[1]}) reaches {tops[high]:g}{beside}. "
        "If they all are, give --scale percent. Otherwise, success must be a share from 0 to 1 in every file.",
    )
    return True


def _run(arm: str, seed: Seed, scores: list[tuple[Log, Score]], are_percent: bool, pick: str | None) -> ImportedRun:
    points: dict[float, list[tuple[float, str]]] = defaultdict(list)  # at each step, the scores and their rows
    for log, score in scores:
        if score.value is None:
            continue
        value, where = score.value / (100 if are_percent or score.is_percent else 1), f"{log.source}, row {score.row}"
        require(
            0 <= value <= 1,
            f"{where}: {score.value:g} is no success, which lies from 0 to 1, or to 100 under --scale percent. "
            "Name the right column with --success-column.",
        )
        seen = points[score.step or 0.0]
        seen.append((value, where))
        if not pick and abs(seen[0][0] - value) > 1e-9:
            at = "" if score.step is None else f" at step {score.step:g}"
            raise UsageError(
                f"{arm} (seed {seed}) has two scores{at}: {seen[0][0]:g} in {seen[0][1]}, and {value:g} in {where}. "
                "If it was evaluated twice, choose --duplicates first, last or mean. If a column tells them apart, use "
                f"--where COLUMN=VALUE, --arm-column, --seed-column or --step-column.{_other_columns([log])}"
            )
    steps, source = tuple(sorted(points)), ", ".join(dict.fromkeys(log.source for log, _ in scores))
    success = tuple(_PICKS[pick or "first"]([value for value, _ in points[step]]) for step in steps)
    return ImportedRun(arm=arm, seed=seed, source=source, steps=steps, success=success)


def _other_columns(logs: list[Log]) -> str:
    columns = dict.fromkeys(column for log in logs for column in log.other_columns)
    return f" The columns that were not read are {some(columns)}." if columns else ""


def _marks(runs: list[ImportedRun], metric: str, options: ImportOptions) -> tuple[float, ...]:
    """The same for every run. A curve's are the evaluations of the run that has the fewest, after step 0."""
    end = options.at if isinstance(options.at, float) else _last_shared_step(runs, options.baseline)
    runs = [run for run in runs if run.steps[-1] >= end]
    require(runs, f"--at: no run reached step {end:g}.")
    marks = [end]
    if metric == "curve":
        start = max(run.steps[0] for run in runs)
        fewest = min(([step for step in run.steps if step and start <= step < end] for run in runs), key=len)
        marks = [*fewest, end]
        require(marks[1:], "A curve needs two scores after step 0 of every run. Use --metric final.")
    for run in runs:
        for mark, after in zip(marks, np.searchsorted(run.steps, marks), strict=True):
            require(
                run.steps[after] == mark or (after and run.steps[after] - run.steps[after - 1] <= _WIDEST_GAP * end),
                f"{run.name} has no score near step {mark:g}, where the runs would be compared. Choose a step with "
                "--at STEP or, if they were matched on time, take each at its own end with --at end.",
            )
    return tuple(marks)


def _last_shared_step(runs: list[ImportedRun], baseline: str) -> float:
    """Unless one run, or a third arm, would cut a comparison far short."""
    ends = {run.arm: run.steps[-1] for run in sorted(runs, key=lambda run: run.steps[-1])}
    usual = ends.pop(baseline, max(ends.values()))
    possible, least = min(usual, max(ends.values(), default=usual)), min(run.steps[-1] for run in runs)
    early = [f"{run.name} at {run.steps[-1]:g}" for run in runs if run.steps[-1] < _MUCH_EARLIER * possible]
    require(
        not early,
        f"Some runs stopped long before step {possible:g}: {some(early)}. Choose:\n"
        f"  --at {possible:g}: they are missing, and a verdict that they could overturn is withheld\n"
        f"  --at {possible:g} --stopped diverged: they score 0, and count as collapses\n"
        f"  --at {least:g}: every run is compared at that step\n"
        "  --at end: each run is taken at its own end, as runs that were matched on time should be",
    )
    require(least, "Some runs have a score only at step 0, before any training. Evaluate them later too.")
    return least
