"""The `sbatch` options of a job: the keys of Hydra's Slurm launcher, with time, devices and memory from the plan."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ablation.errors import UsageError, require
from ablation.storage.files import read_json, write_json
from ablation.study.budget.memory import GIB, needs
from ablation.study.launch import slurm_cluster
from ablation.study.record.plan import Job, Plan
from ablation.study.record.study import Study

_PLACEMENT = ("partition", "account", "qos", "comment")
_RESOURCES = ("constraint", "exclude", "gres", "gpus_per_node", "gpus_per_task", "cpus_per_gpu", "cpus_per_task")
_MEMORY = ("mem_per_gpu", "mem_per_cpu")
_GPU_GRES = re.compile(r"(?P<kind>\bgpu(?::(?!\d+(?:,|$))[^:,]+)?)(?::(?P<count>\d+))?")
_SIGNAL_SLACK_SECONDS = 60  # Slurm may send a signal this much earlier than asked
_STEP_MINUTES = 15
_STEP_MEMORY = "2G"  # it writes the report
_CPUS_PER_GPU = 4  # the trainer, an engine's threads, and a verifier's worker
_MEMORY_MARGIN = 1.5  # over the estimate, since Slurm kills a job that takes more than it asked for
_STOPPING_MARGIN = 2.0  # over the estimate of a step and a checkpoint
_CHECKPOINT_COPIES = 3  # of the weights, with Adam's moments
_NO_ROOM = (
    "A study needs room in the queue for two jobs. Try again later. If you have no jobs there, this account or QOS "
    "takes none: check hydra.launcher.account and hydra.launcher.qos."
)

LAUNCHER = "launcher.json"  # the keys that `ablate resume` has changed; the plan stays as it was frozen

_MAPPINGS = ("additional_parameters", "step_sbatch")  # which are changed key by key
# Slurm takes only one key of each kind, so a new one puts the others aside.
_ALTERNATIVES = ("mem_gb", "mem_per_gpu", "mem_per_cpu"), ("gres", "gpus_per_node", "gpus_per_task")


def offers_gpus(launcher: dict[str, Any], devices: int) -> bool:
    """Whether the jobs ask for GPUs, or their partition has some. The login node's own say nothing."""
    require(
        launcher["tasks_per_node"] == 1 and launcher["nodes"] == 1,
        "Size a run with runtime.devices and runtime.nodes, not hydra.launcher.tasks_per_node or hydra.launcher.nodes.",
    )
    named = _GPU_GRES.search(launcher["gres"] or "")
    asked = launcher["gpus_per_node"] or launcher["gpus_per_task"] or int((named and named["count"]) or devices)
    require(
        asked == devices,
        f"The launcher asks for {asked} GPU(s) a job, and a run would use and be charged for "
        f"runtime.devices={devices}. Make them equal.",
    )
    if _asks_for_gpus(launcher) or launcher["gpus_per_node"] == 0:
        return _asks_for_gpus(launcher)
    return slurm_cluster.has_gpus(launcher)


def job_options(plan: Plan, devices: int, wall_seconds: float, jobs: Sequence[Job] = ()) -> list[str]:
    """For `jobs` that each hold `devices`, and that the watchdog ends after `wall_seconds`.

    Without `jobs`, there is memory for any job of the plan.
    """
    launcher, nodes = plan.slurm or {}, plan.config.runtime.nodes if devices > 1 else 1
    options = {key: launcher[key] for key in (*_PLACEMENT, *_RESOURCES, *_MEMORY)} | {
        "job_name": launcher["name"],
        "nodes": nodes,
        "ntasks_per_node": 1,
        "requeue": True,
        "mem": f"{launcher['mem_gb']}G" if launcher["mem_gb"] else None,
    }
    if plan.device == "cuda":
        options |= _gpu_options(launcher, devices // nodes)
    else:
        options |= {"gpus_per_node": None, "cpus_per_task": (plan.config.runtime.threads or 1) * devices // nodes}
    extra = _spelt_alike(launcher["additional_parameters"])
    options |= _sized(plan, jobs, devices // nodes, {key for key, value in options.items() if value} | set(extra))
    delay = max(launcher["signal_delay_s"], _stopping_seconds(plan))
    wanted = math.ceil((wall_seconds + delay + _SIGNAL_SLACK_SECONDS) / 60)
    # A run that is longer than the cluster allows goes on through requeues.
    minutes = launcher["timeout_min"] or slurm_cluster.allowed_minutes(launcher, wanted, _flags(options | extra))
    return _flags(options | {"time": minutes, "signal": f"B:USR2@{min(delay, minutes * 60 // 4)}"} | extra)


def step_options(plan: Plan) -> list[str]:
    """For the small job that moves the study on. It holds no device."""
    launcher = plan.slurm or {}
    own = _spelt_alike(plan.config.study.step_sbatch | launcher.get("step_sbatch", {}))
    options = {key: launcher[key] for key in _PLACEMENT}
    options |= {"job_name": f"{launcher['name']}-step", "ntasks": 1, "requeue": True}
    placed = {"partition": (options | own)["partition"], "additional_parameters": {}}
    if slurm_cluster.largest_node(placed).memory_bytes and not any(key.startswith("mem") for key in own):
        options["mem"] = _STEP_MEMORY
    minutes = slurm_cluster.allowed_minutes(placed, _STEP_MINUTES, _flags(options | own))
    return _flags(options | {"time": minutes} | own)


def check_accepted(plan: Plan, *, may_wait: bool = False) -> None:
    """Ask Slurm now, so that a wrong account is not frozen into the plan. With `may_wait`, a full queue will do."""
    launcher = plan.slurm or {}
    run = job_options(plan, plan.config.runtime.world_size, plan.estimate.startup)
    lack = slurm_cluster.lack_of_gpus(launcher) if plan.device == "cuda" else None
    for advice, options in (
        (lack or f"Check hydra.launcher's keys. The job was: sbatch {' '.join(run)}", run),
        ("Check study.step_sbatch, for the job without a GPU that moves the study on.", step_options(plan)),
        ("A study needs job arrays, and room in the queue for two jobs.", [*run, "--array=0-1"]),
    ):
        if error := slurm_cluster.refusal(options):
            is_full = slurm_cluster.will_pass(error)
            advice = _NO_ROOM if is_full else advice
            if not (is_full and may_wait):
                raise UsageError(f"{error}. {advice}")
    # A QOS may lift its partition's limit, and of several partitions one is enough.
    has_one_limit = not any(re.match(r"--qos=|--partition=.*,", flag) for flag in run)
    if (asked := launcher["timeout_min"]) and has_one_limit:
        allowed = slurm_cluster.allowed_minutes(launcher, asked, run)
        require(
            asked <= allowed,
            f"hydra.launcher.timeout_min={asked} is over this cluster's limit of {allowed} minutes, so the jobs would "
            "never start. Lower it: a longer run goes on through requeues.",
        )


def _sized(plan: Plan, jobs: Sequence[Job], ranks: int, given: set[str]) -> dict[str, Any]:
    """The memory and the CPUs of one node, unless the user has asked for them in any form."""
    node, sized = slurm_cluster.largest_node(plan.slurm or {}), dict[str, Any]()
    if node.memory_bytes and plan.sizing and not any(key.startswith("mem") for key in given):
        hungriest = max(need.on_node for need in needs(plan, jobs))
        wanted = math.ceil(_MEMORY_MARGIN * hungriest / GIB) * GIB
        sized["mem"] = f"{int(min(wanted, node.memory_bytes) / 2**20)}M"
    if plan.device == "cuda" and not given & {"cpus_per_task", "cpus_per_gpu"}:
        usual = max(1, min(_CPUS_PER_GPU, node.cpus_per_gpu or _CPUS_PER_GPU))
        sized["cpus_per_task"] = ranks * (plan.config.runtime.threads or usual)
    return sized


def _stopping_seconds(plan: Plan) -> int:
    """To finish a step and write a checkpoint."""
    step = max(plan.estimate.steps.values()) / plan.config.runtime.world_size
    return math.ceil(_STOPPING_MARGIN * (step + _CHECKPOINT_COPIES * plan.estimate.saving))


def _spelt_alike(options: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in options.items()}


def _gpu_options(launcher: dict[str, Any], count: int) -> dict[str, Any]:
    """In the form that the user chose, with this job's own count: a check holds one GPU, however large a run is."""
    options = {key: count if launcher[key] else None for key in ("gpus_per_node", "gpus_per_task")}
    gres = launcher["gres"] or ""
    if _asks_for_gpus(launcher):
        return options | {"gres": _GPU_GRES.sub(rf"\g<kind>:{count}", gres) or None}
    return options | {"gres": f"{gres},gpu:{count}".lstrip(",")}


def _asks_for_gpus(launcher: dict[str, Any]) -> bool:
    extra = launcher["additional_parameters"]
    gres = f"{launcher['gres']} {extra.get('gres')}"
    named = any(key.startswith("gpus") for key in extra)
    return bool(launcher["gpus_per_node"] or launcher["gpus_per_task"] or "gpu" in gres or named)


def _flags(options: dict[str, Any]) -> list[str]:
    named = {f"--{key.replace('_', '-')}": value for key, value in options.items()}
    given = {flag: value for flag, value in named.items() if value is not None and value is not False}
    return [flag if value is True else f"{flag}={value}" for flag, value in given.items()]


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
    offers_gpus(keys, plan.config.runtime.devices)
    check_accepted(replace(plan, slurm=keys), may_wait=True)
    return keys


def store_keys(study: Study, keys: dict[str, Any]) -> None:
    write_json(study.folder / LAUNCHER, keys)
