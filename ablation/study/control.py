"""Cancels a study, and clears it to be resumed."""

import time
from pathlib import Path

from ablation import machine
from ablation.errors import require
from ablation.files import digest, digest_file, read_json, write_json
from ablation.study import local, slurm
from ablation.study.model_files import find_model, fingerprint
from ablation.study.plan import PLAN, SPLITS, group_hashes
from ablation.study.planning import split_files_hash
from ablation.study.schedule import advance
from ablation.study.store import CONTROL, Control, Study

_CHECKPOINT_WAIT_SECONDS = 60.0
_START_ANEW = "Results from before and after would not compare. Put it back, or start a new study."


def cancel(study: Study) -> Study:
    """Running jobs get time to checkpoint; queued ones go at once."""
    write_json(study.folder / CONTROL, Control(cancelled=True, forgiven=study.control.forgiven))
    if study.plan.slurm is not None:
        running = {attempt.slurm_job for attempt in study.open_attempts if attempt.last_charge}
        slurm.cancel([job for job in slurm.own_queue(study) if job not in running])
    deadline = time.monotonic() + _CHECKPOINT_WAIT_SECONDS
    for _ in local.stop(study):
        if time.monotonic() > deadline:
            break
    if study.plan.slurm is not None:
        slurm.cancel(list(slurm.own_queue(study)))
    return reconcile(study)


def reconcile(study: Study) -> Study:
    """A new picture, in which the attempts that died unseen are closed."""
    return advance(study.reread(), None if study.plan.slurm is None else slurm.queue())[0]


def reopen(study: Study, *, retry_failed: bool) -> Study:
    """Let interrupted jobs start again, and failed ones if asked. Their earlier attempts stay in the ledger."""
    study = reconcile(study)
    forgiven = dict(study.control.forgiven)
    for job in study.plan.jobs.values():
        ending = study.last_ending(job)
        # Once the winner is fixed, a check that failed stays failed.
        retry = retry_failed and (job.kind == "run" or not study.settlement)
        if ending and (ending.status == "interrupted" or (ending.status == "failed" and retry)):
            forgiven[job.name] = len(study.attempts_of(job))
    write_json(study.folder / CONTROL, Control(forgiven=forgiven))
    return study.reread()


def check_unchanged(study: Study) -> list[str]:
    """Refuse if the data, the model or the plan changed since planning. Returns what else is worth knowing."""
    plan, notes = study.plan, []
    arms = read_json(study.folder / PLAN)["arms"]  # as stored, so that a key which a later release adds changes no hash
    for group, found in (group_hashes(arms[0]["config"]) | {"arms": digest(arms)}).items():
        what = {"gate": "The gate's tolerances", "arms": "The arms"}.get(group, f"The {group} settings")
        require(found == plan.hashes[group], f"{what} in {study.folder / PLAN} have changed. {_START_ANEW}")
    require(
        split_files_hash(study.folder) == plan.hashes["split_files"],
        f"The data in {study.folder / SPLITS} has changed. {_START_ANEW}",
    )
    for name, expected in plan.sources.items():
        if (path := Path(plan.working_dir, name)).is_file():
            require(digest_file(path) == expected, f"The data file {path} has changed. {_START_ANEW}")
        else:
            notes.append(f"The data file {path} is gone. The study goes on with its frozen copy.")
    require(
        fingerprint(find_model(plan.config.model, fetch_weights=True)) == plan.hashes["model_files"],
        f"The model {plan.config.model.name} has changed. {_START_ANEW}",
    )
    before, now = plan.library_versions, machine.library_versions()
    for name in sorted(before.keys() | now.keys()):
        if before.get(name) != now.get(name):
            notes.append(f"{name} was {before.get(name, 'absent')} at planning, and is {now.get(name, 'absent')} now.")
    return notes
