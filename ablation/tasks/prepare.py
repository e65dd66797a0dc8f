"""Turns a task into checked splits, and freezes them. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ablation.config import RunConfig, TaskConfig
from ablation.config.task import WorkedExample
from ablation.errors import UsageError, require
from ablation.records import Problem
from ablation.seeds import stream_seed
from ablation.tasks.columns import Columns
from ablation.tasks.items import SPLIT_NAMES, SUITE, Item, TaskData, listing
from ablation.tasks.lengths import PromptRuler
from ablation.tasks.references import read_references
from ablation.tasks.scoring import VerifierArguments, build_verifier, close_verifier
from ablation.tasks.splitting import check_overlap, complete_splits, deal_variants, near_duplicates, shuffle_evaluated
from ablation.tasks.store import problem_id, write_split
from ablation.tasks.suites import add_suites
from ablation.tasks.tables import Table
from ablation.tasks.templates import Template

_FILES = "ablation.tasks.from_files.read_task"


@dataclass(frozen=True)
class Splits:
    train: list[Problem]
    dev: list[Problem]
    held_out: list[Problem]
    warnings: list[str]
    sources: dict[str, str]  # the SHA-256 of each file read
    suites: dict[str, list[Problem]] = field(default_factory=dict)


def prepare_splits(config: RunConfig) -> Splits:
    task = config.task
    verifier = build_verifier(config.verifier)
    asks = VerifierArguments(verifier, config.verifier)
    close_verifier(verifier)
    data = _load(task, asks.answer_use)
    if not task.skip_invalid:
        _report_faults(data, task)
    shuffle_evaluated(data)
    complete_splits(data, task)
    check_overlap(data, task)
    deal_variants(data)
    add_suites(data, task, asks.answer_use)
    _require_columns(data, asks.required_columns, config.verifier.target)
    # Which rows are skipped must not depend on how fast the machine is.
    read_references(data, config.verifier, thorough=task.skip_invalid)
    _report_faults(data, task)
    _warn_of_near_duplicates(data)

    ruler = PromptRuler(config.model, config.decoding)
    chat = bool(ruler.chat_template) if task.chat is None else task.chat
    template = Template(task, [*task.examples, *_take_shots(data, task)], chat)
    problems = {}
    for split, items in data.splits.items():
        problems[split] = _problems(split, items, template)
        if too_long := ruler.too_long(problems[split]):
            data.faults += too_long.values()
            problems[split] = _problems(split, [item for i, item in enumerate(items) if i not in too_long], template)
    _report_faults(data, task)
    for split in problems:
        require(problems[split], f"No problem is left in the {split} split.{listing(data.warnings)}")
    suites = {name: problems.pop(SUITE + name) for name in task.named_suites}
    return Splits(problems["train"], problems["dev"], problems["held_out"], data.warnings, data.sources, suites)


def write_splits(splits: Splits, folder: Path) -> dict[str, str]:
    """Freeze the splits in `folder`, and return the hash of each."""
    named = {split: getattr(splits, split) for split in SPLIT_NAMES}
    named |= {SUITE + name: problems for name, problems in splits.suites.items()}
    return {split: write_split(folder, split, problems) for split, problems in named.items()}


def _load(task: TaskConfig, answer_use: str) -> TaskData:
    """A user's task gives records, or a mapping from splits to records."""
    given = (
        replace(task, options=task.options | {"answer_use": answer_use}) if task.target == _FILES else task
    ).build()
    if isinstance(given, TaskData):
        return given
    parts = given if isinstance(given, Mapping) else {"train": given}
    if "train" not in parts or not all(split in SPLIT_NAMES and isinstance(parts[split], Iterable) for split in parts):
        raise UsageError(
            f"The task {task.target} must give records such as {{'prompt': ..., 'answer': ...}}, "
            "or a mapping from 'train', and perhaps 'dev' and 'held_out', to such records."
        )
    data = TaskData({})
    for split, records in parts.items():
        table = Table(f"{task.target} ({split})" if len(parts) > 1 else task.target, list(enumerate(records, 1)))
        keyed = any(isinstance(record, Mapping) and "key" in record for _, record in table.rows)
        data.splits[split] = Columns(key="key" if keyed else None, answer_use=answer_use).items(table)
        data.faults += table.faults
        data.warnings += table.warnings
    return data


def _require_columns(data: TaskData, names: list[str], verifier: str) -> None:
    for split, items in data.splits.items():
        for name, item in ((name, item) for name in names for item in items if name not in item.columns):
            raise UsageError(
                f"The verifier {verifier} takes `{name}`, and {item.source or f'the {split} split'} has no such "
                f"column, only {sorted(item.columns)[:20]}. Rename one of the two, or give it as a key of the verifier."
            )


def _report_faults(data: TaskData, task: TaskConfig) -> None:
    if data.faults:
        count, rows = f"{len(data.faults):,}", listing(data.faults)
        require(
            task.skip_invalid,
            f"{count} problem(s) cannot be used. Fix them, or set task.skip_invalid=true to leave them out:{rows}",
        )
        data.warnings.append(f"Left out {count} problem(s) that cannot be used:{rows}")
        data.faults = []


def _warn_of_near_duplicates(data: TaskData) -> None:
    # Generated problems, which have no source, are all alike by design, and their keys keep them apart.
    sealed = (items for split, items in data.splits.items() if split not in ("train", "dev"))
    held_out = [item for items in sealed for item in items if item.source]
    if held_out and (near := near_duplicates(held_out, [*data.splits["train"], *data.splits["dev"]])):
        data.warnings.append(
            f"{len(near):,} held-out problem(s) have a near-duplicate in train or dev, "
            f"which may flatter held-out success. Questions made from one template are alike by design; "
            f"to keep variants of one problem in one split, name a task.key_column:{listing(near)}"
        )


def _take_shots(data: TaskData, task: TaskConfig) -> list[WorkedExample]:
    """Worked examples out of the training split. They leave it, since every prompt then shows their answers."""
    if not task.shots:
        return []
    train = data.splits["train"]
    texts = {item.text: item for item in train if isinstance(item.prompt, str)}
    require(task.shots < len(texts), f"task.shots={task.shots} needs more training problems, given as plain text.")
    shots = [texts[text] for text in sorted(texts, key=lambda text: stream_seed(task.split_seed, text))[: task.shots]]
    shown = {shot.key or shot.text for shot in shots}
    data.splits["train"] = [item for item in train if (item.key or item.text) not in shown]
    return [WorkedExample(problem=shot.text, completion=shot.solution or shot.answer) for shot in shots]


def _problems(split: str, items: list[Item], template: Template) -> list[Problem]:
    problems, firsts = [], dict[str, str]()
    for index, item in enumerate(items):
        name = problem_id(split, index)
        first = firsts.setdefault(item.key, name) if item.key and split != "train" else name
        family = "" if first == name else first
        prompt = template.apply(item.prompt)
        problems.append(Problem(name, prompt, item.answer, item.difficulty, item.source, family, item.columns))
    return problems
