"""The launcher's keys that `ablate resume` has changed. They lie beside the plan, which stays as it was frozen."""

from dataclasses import replace
from typing import Any

from ablation.errors import require
from ablation.storage.files import read_json, write_json
from ablation.study.launch import slurm_options
from ablation.study.record.plan import Plan
from ablation.study.record.study import Study

LAUNCHER = "launcher.json"

_MAPPINGS = ("additional_parameters", "step_sbatch")  # which are changed key by key
# Slurm takes only one key of each kind, so a new one puts the others aside.
_ALTERNATIVES = ("mem_gb", "mem_per_gpu", "mem_per_cpu"), ("gres", "gpus_per_node", "gpus_per_task")


def launching_plan(study: Study) -> Plan:
    """The plan, with the keys that its jobs are submitted with now."""
    path = study.folder / LAUNCHER
    return replace(study.plan, slurm=read_json(path)) if path.is_file() else study.plan


def checked_keys(study: Study, changes: dict[str, Any]) -> dict[str, Any]:
    """All of the launcher's keys after `changes`, if Slurm accepts them."""
    plan = launching_plan(study)
    require(
        plan.slurm is not None, f"The study in {study.folder} runs on this machine, so it has no launcher to change."
    )
    require(
        plan.device == "cuda" or "cpus_per_task" not in changes,
        "Without GPUs, hydra.launcher.cpus_per_task is the threads of a run, which all runs must have alike.",
    )
    before = plan.slurm or {}
    cleared = {key: None for kind in _ALTERNATIVES if changes.keys() & kind for key in kind}
    keys = before | cleared | changes | {key: before.get(key, {}) | changes[key] for key in _MAPPINGS if key in changes}
    slurm_options.offers_gpus(keys, plan.config.runtime.devices)
    slurm_options.check_accepted(replace(plan, slurm=keys), may_wait=True)
    return keys


def store_keys(study: Study, keys: dict[str, Any]) -> None:
    write_json(study.folder / LAUNCHER, keys)
