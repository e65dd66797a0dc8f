"""Plans a study for each setting of the swept frozen keys, and divides the one budget among them."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ablation.errors import UsageError, require
from ablation.storage.files import write_json
from ablation.storage.schema import digest
from ablation.study.budget.estimates import price_plan, rounded_up, shortfall
from ablation.study.launch import slurm_options
from ablation.study.planning.draft import (
    Draft,
    Request,
    fitting_draft,
    require_unused,
    store_draft,
    too_large,
    with_hours,
)
from ablation.study.record.plan import SETTINGS
from ablation.study.record.waves import MAX_RUNS
from ablation.study.store import JOINT_PLAN, JointPlan, JointStudy, read_joint

_LABEL_LENGTH = 60


def draft_settings(requests: Mapping[str, Request], *, fetch_weights: bool) -> dict[str, Draft]:
    """Each setting gets hours in proportion to what it needs, so that a larger model does not get fewer steps."""
    drafts, seen = {}, dict[str, str]()
    for name, request in requests.items():
        with naming(name):
            drafts[name] = fitting_draft(request)
        twin = seen.setdefault(digest([arm.config for arm in drafts[name].plan.arms]), name)
        require(twin == name, f"The settings {twin} and {name} are the same here. Another override may undo them.")
    runs = sum(len(draft.plan.jobs_of("run")) for draft in drafts.values())
    require(runs <= MAX_RUNS, f"That is {runs} runs, and a study holds at most {MAX_RUNS}.")
    prices = {name: price_plan(draft.plan) for name, draft in drafts.items()}
    budget = next(iter(drafts.values())).plan.config.budget
    smallest = sum(price.smallest_hours for price in prices.values())
    if budget.hours < smallest:
        raise too_large(
            max((draft.plan for draft in drafts.values()), key=lambda plan: plan.parameters),
            f"budget.hours={budget.hours:g} is too small: the {len(drafts)} settings share it, and it does not buy "
            f"each of their {runs} runs a useful number of steps. The smallest that would do is "
            f"budget.hours={rounded_up(smallest):g}. Give that or more, or plan fewer settings, arms or seeds.",
        )
    # What is left over the least goes first to finishing `budget.steps`.
    wanted = {name: max(price.smallest_hours, price.hours_for_all_steps) for name, price in prices.items()}
    reach = min(1.0, (budget.hours - smallest) / max(sum(wanted.values()) - smallest, 1e-12))
    needs = {
        name: price.smallest_hours + reach * (wanted[name] - price.smallest_hours) for name, price in prices.items()
    }
    for name, draft in drafts.items():
        with naming(name):
            if refusal := shortfall(draft.plan.config, prices[name]):  # of `budget.run_hours`
                raise UsageError(refusal)
            share = needs[name] / sum(needs.values())
            drafts[name] = with_hours(draft, share * budget.hours, fetch_weights=fetch_weights)
    return drafts


def create_joint(requests: Mapping[str, Request], folder: Path) -> JointStudy:
    require_unused(folder)
    drafts = draft_settings(requests, fetch_weights=True)
    for draft in (draft for draft in drafts.values() if draft.plan.slurm is not None):
        slurm_options.check_accepted(draft.plan)
    folders = {name: f"{number}-{_label(name)}" for number, name in enumerate(drafts, 1)}
    try:
        (folder / SETTINGS).mkdir(parents=True)  # of two commands that name one folder, only one gets past this
    except FileExistsError as error:
        raise UsageError(f"Another study has just taken {folder}. Name another folder.") from error
    try:
        for name, draft in drafts.items():
            store_draft(draft, folder / SETTINGS / folders[name])
        write_json(folder / JOINT_PLAN, JointPlan(command=next(iter(requests.values())).command, folders=folders))
    except BaseException:
        shutil.rmtree(folder / SETTINGS, ignore_errors=True)  # so that the same command works once the disk has room
        raise
    return read_joint(folder)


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
