"""Plans a study for each setting, divides the one budget among them, and freezes them in a new folder."""

import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ablation.errors import UsageError, require
from ablation.records import STEPS
from ablation.storage.files import write_json
from ablation.storage.schema import digest
from ablation.study.budget.estimates import Price, price_plan, rounded_up, shortfall
from ablation.study.launch import slurm_options
from ablation.study.planning.draft import Draft, Request, fitting_draft, too_large, with_hours
from ablation.study.planning.frozen import freeze_code, split_files_hash
from ablation.study.planning.model_files import fingerprint
from ablation.study.planning.reusing import with_reuse
from ablation.study.record.code import CODE
from ablation.study.record.ledger import LEDGER
from ablation.study.record.plan import PLAN, SETTINGS, SPLITS, Plan
from ablation.study.record.results import MODEL, RESULT
from ablation.study.record.study import Study
from ablation.study.record.waves import MAX_RUNS
from ablation.study.store import SWEEP_PLAN, Sweep, SweepPlan, read_study, read_sweep
from ablation.tasks.from_files import read_task
from ablation.tasks.prepare import write_splits

_LABEL_LENGTH = 60
_FOR_TRAINING = {"task.train": "sampling.data", "task.template": "sampling.template"}


def draft_sweep(requests: Mapping[str, Request], *, fetch_weights: bool) -> dict[str, Draft]:
    """By setting. Raises UsageError for all that can be seen without torch, and writes nothing."""
    _require_comparison(list(requests.values()))
    drafts, seen = {}, dict[str, str]()
    for name, request in requests.items():
        with naming(name):
            drafts[name] = _with_reuse(fitting_draft(request))
        twin = seen.setdefault(digest([arm.config for arm in drafts[name].plan.arms]), name)
        require(twin == name, f"The settings {twin} and {name} are the same here. Another override may undo them.")
    plans = {name: draft.plan for name, draft in drafts.items()}
    prices = {name: price_plan(plan) for name, plan in plans.items()}
    hours = next(iter(plans.values())).config.budget.hours
    _require_enough(hours, plans, prices)
    for name, share in _shares(hours, prices).items():
        with naming(name):
            drafts[name] = with_hours(drafts[name], share * hours, fetch_weights=fetch_weights)
    return drafts


def _require_comparison(requests: Sequence[Request]) -> None:
    """Settings are never compared with each other, and whoever sweeps these keys alone expects that they are."""
    if any(len(request.arms) > len({arm.stage for arm in request.arms}) for request in requests):
        return
    swept = {}
    for key in _FOR_TRAINING:
        given = (line.partition("=") for request in requests for line in request.overrides)
        values = list(dict.fromkeys(value for name, _, value in given if name.lstrip("+") == key))
        if values[1:] and (key != "task.train" or requests[0].arms[0].config.task.resolve() is read_task):
            swept[key] = values
    if not swept:
        return
    replaced = {*swept, *map(_FOR_TRAINING.get, swept)}
    words = [word for word in shlex.split(requests[0].command) if word.partition("=")[0].lstrip("+") not in replaced]
    end = words.index("--config-dir") if "--config-dir" in words else len(words)
    for key, values in reversed(swept.items()):
        words[end:end] = f"{key}={values[0]}", f"{_FOR_TRAINING[key]}={','.join(values)}"
    raise UsageError(
        f"Sweeping {' and '.join(swept)} would compare nothing: each value gets a study of its own, with its own "
        "held-out prompts and a single arm. This trains on each value, and evaluates all as the first is evaluated:\n"
        f"  {shlex.join(words)}"
    )


def _with_reuse(draft: Draft) -> Draft:
    """Another study's runs are known by the hashes of stored files, so the draft is then stored on trial."""
    plan = draft.plan
    if not plan.compares:
        return draft
    with TemporaryDirectory() as scratch:
        study = store_draft(draft, Path(scratch)) if plan.reuse else Study(Path(scratch), plan, [])
        return replace(draft, plan=with_reuse(plan, study))


def _require_enough(hours: float, plans: Mapping[str, Plan], prices: Mapping[str, Price]) -> None:
    if len(plans) > 1:  # a setting's own refusal would name only the hours that it needs itself
        runs = sum(len(plan.jobs_of("run")) for plan in plans.values())
        require(runs <= MAX_RUNS, f"That is {runs} runs, and a study holds at most {MAX_RUNS}.")
        if hours < (smallest := sum(price.smallest_hours for price in prices.values())):
            raise too_large(
                max(plans.values(), key=lambda plan: plan.parameters),
                f"budget.hours={hours:g} is too small: the {len(plans)} settings share it, and it does not buy "
                f"each of their {runs} runs a useful number of steps. The smallest that would do is "
                f"budget.hours={rounded_up(smallest):g}. Give that or more, or plan fewer settings, arms or seeds.",
            )
    for name, plan in plans.items():
        if refusal := shortfall(plan.config, prices[name]):
            with naming(name):
                raise UsageError(refusal) if name else too_large(plan, refusal)


def _shares(hours: float, prices: Mapping[str, Price]) -> dict[str, float]:
    """In proportion to what each setting needs, so that a larger model does not get fewer steps."""
    smallest = sum(price.smallest_hours for price in prices.values())
    # What is left over the least goes first to finishing `budget.steps`.
    wanted = {name: max(price.smallest_hours, price.hours_for_all_steps) for name, price in prices.items()}
    reach = min(1.0, (hours - smallest) / max(sum(wanted.values()) - smallest, 1e-12))
    needs = {
        name: price.smallest_hours + reach * (wanted[name] - price.smallest_hours) for name, price in prices.items()
    }
    return {name: need / sum(needs.values()) for name, need in needs.items()}


def create_sweep(requests: Mapping[str, Request], folder: Path) -> Sweep:
    require_unused(folder)
    drafts = draft_sweep(requests, fetch_weights=True)
    for draft in (draft for draft in drafts.values() if draft.plan.slurm is not None):
        slurm_options.check_accepted(draft.plan)
    if "" in drafts:
        return Sweep.of(store_draft(drafts[""], folder))
    folders = {name: f"{number}-{_label(name)}" for number, name in enumerate(drafts, 1)}
    with _taking(folder, SETTINGS):
        for name, draft in drafts.items():
            store_draft(draft, folder / SETTINGS / folders[name])
        write_json(folder / SWEEP_PLAN, SweepPlan(command=next(iter(requests.values())).command, folders=folders))
    return read_sweep(folder)


def require_folder(folder: Path) -> None:
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file. Name a folder for the output.")


def require_unused(folder: Path) -> None:
    require_folder(folder)
    require(
        not any(
            (folder / name).exists() for name in (PLAN, SETTINGS, LEDGER, SPLITS, RESULT, STEPS, MODEL, "runs.csv")
        ),
        f"{folder} already holds results, and nothing is ever overwritten. "
        f"Name another folder, or finish that one with `ablate resume {folder}`.",
    )


def store_draft(draft: Draft, folder: Path) -> Study:
    hashes = draft.plan.hashes | {"model_files": fingerprint(draft.model)}
    with _taking(folder, LEDGER, SPLITS, CODE):
        hashes |= write_splits(draft.splits, folder / SPLITS) | {"split_files": split_files_hash(folder)}
        draft.training.write(folder / SPLITS)
        freeze_code(folder, draft.plan.arms)
        write_json(folder / PLAN, replace(draft.plan, hashes=hashes))
    return read_study(folder)


@contextmanager
def _taking(folder: Path, first: str, *others: str) -> Iterator[None]:
    """Claims `folder` by making `first` in it. A failure removes that, and the `others` that were made since."""
    try:
        (folder / first).mkdir(parents=True)  # of two commands that name one folder, only one gets past this
    except FileExistsError as error:
        raise UsageError(f"Another study has just taken {folder}. Name another folder.") from error
    try:
        yield
    except BaseException:
        for name in (*others, first):  # so that the same command works once the disk has room
            shutil.rmtree(folder / name, ignore_errors=True)
        raise


@contextmanager
def naming(setting: str) -> Iterator[None]:
    """Says which setting a refusal is about. A study by itself has the name ""."""
    try:
        yield
    except UsageError as error:
        if not setting:
            raise
        raise UsageError(f"With {setting}: {error}") from error


def _label(name: str) -> str:
    """Paths differ at their ends."""
    return re.sub(r"[^a-z0-9_.]+", "-", name.lower())[-_LABEL_LENGTH:].strip("-.")
