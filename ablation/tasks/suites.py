"""Further held-out sets. Each is read as a task's files are, and is kept apart from all that trains or tunes."""

from dataclasses import dataclass, replace

from ablation.config import TaskConfig
from ablation.config.task import AnswerLists, ChoiceAnswers
from ablation.errors import UsageError, require
from ablation.storage.schema import from_plain
from ablation.tasks.columns import Columns, Reading
from ablation.tasks.from_files import data_set_tables, read_splits
from ablation.tasks.items import SUITE, TaskData, listing
from ablation.tasks.splitting import check_overlap, deal_variants, normalise, shuffle_evaluated

_ROLES = ("prompt", "answer", "difficulty", "key")


@dataclass(frozen=True, kw_only=True)
class _Source:
    path: str | tuple[str, ...] | None = None
    dataset: str | None = None
    subset: str | None = None
    revision: str | None = None
    split: str = "test"
    prompt_column: str | None = None
    answer_column: str | None = None
    difficulty_column: str | None = None
    key_column: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    answer_lists: AnswerLists | None = None
    choice_answers: ChoiceAnswers | None = None
    ignore_columns: bool | tuple[str, ...] = ()
    exact_numbers: bool = False


def add_suites(data: TaskData, reading: Reading, answer_use: str) -> None:
    """Each becomes a split of `data`. It may share problems with the held-out split, or with another suite."""
    task = reading.task
    for name, given in task.named_suites.items():
        source = from_plain(_Source, given if isinstance(given, dict) else {"path": given}, f"task.suites.{name}")
        require(source.path or source.dataset, f"task.suites.{name} needs a file's path, or a `dataset`.")
        try:
            suite = _read(source, reading, answer_use)
        except UsageError as error:
            raise UsageError(
                f"Cannot read the suite '{name}'. Give it a file, as task.suites.{name}=PATH, or leave it out with "
                f"task.suites.{name}=null. {error}"
            ) from error
        suite.splits |= {"train": [], "dev": []}
        shuffle_evaluated(suite)
        check_overlap(suite, task)  # for its own repeats, and the task's worked examples
        deal_variants(suite)
        data.splits[SUITE + name] = suite.splits["held_out"]
        data.sources |= suite.sources
        data.faults += suite.faults
        data.warnings += suite.warnings
    if task.named_suites:
        _keep_apart(data, task)


def _read(source: _Source, reading: Reading, answer_use: str) -> TaskData:
    task = reading.task
    keys = "answer_lists", "choice_answers", "ignore_columns", "exact_numbers"
    own = {key: value for key in keys if (value := getattr(source, key))}
    reading = replace(reading, task=replace(task, **own))
    named = {role: getattr(source, f"{role}_column") for role in _ROLES}
    likely = {role: str(name) for role in _ROLES if (name := task.options.get(f"{role}_column"))}
    columns = Columns(**named, answer_use=answer_use, likely=likely, reading=reading)
    paths = list(source.path) if isinstance(source.path, tuple) else source.path
    split = {"held_out": source.split}
    tables = {} if paths else data_set_tables(str(source.dataset), source.subset, source.revision, split, {})
    encoding, decimal = (getattr(source, key) or task.options.get(key) for key in ("encoding", "decimal"))
    return read_splits({"held_out": paths}, tables, columns, encoding, decimal)


def _keep_apart(data: TaskData, task: TaskConfig) -> None:
    sealed = {
        name: f"{item.source} (the suite '{split.removeprefix(SUITE)}')"
        for split, items in data.splits.items()
        if split.startswith(SUITE)
        for item in items
        for name in (normalise(item.text), *[f"key {item.key}"] * bool(item.key))
    }
    overlaps = []
    for split in "train", "dev":
        kept = []
        for index, item in enumerate(data.splits[split], 1):
            if place := sealed.get(normalise(item.text)) or sealed.get(f"key {item.key}"):
                overlaps.append(f"{item.source or f'problem {index}'} ({split}) is {place}")
            else:
                kept.append(item)
        data.splits[split] = kept
    if overlaps:
        require(
            task.drop_overlap,
            f"A suite overlaps the training or dev split in {len(overlaps):,} problem(s), so its success would not be "
            f"held out. Remove them from either side, or set ++task.drop_overlap=true to train without them:"
            f"{listing(overlaps)}",
        )
        data.warnings.append(f"Left out {len(overlaps):,} problem(s) that a suite has:{listing(overlaps)}")
