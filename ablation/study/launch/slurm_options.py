"""The `sbatch` options of a job: the keys of Hydra's Slurm launcher, with the time and devices from the plan."""

import math
import os
import re
import subprocess
from typing import Any

from ablation.errors import UsageError, require
from ablation.study.record.plan import Plan

_PLACEMENT = ("partition", "account", "qos", "comment")
_RESOURCES = ("constraint", "exclude", "gres", "gpus_per_node", "gpus_per_task", "cpus_per_gpu", "cpus_per_task")
_MEMORY = ("mem_per_gpu", "mem_per_cpu")
_GPU_GRES = re.compile(r"(?P<kind>\bgpu(?::(?!\d+(?:,|$))[^:,]+)?)(?::(?P<count>\d+))?")
_SIGNAL_SLACK_SECONDS = 60  # Slurm may send a signal this much earlier than asked
_STEP_MINUTES = 15


def call(*command: str) -> str:
    """Run one of Slurm's commands. Inside a job, that job's settings must not pass to the ones it submits."""
    inherited = ("SLURM_", "SLURMD_", "SRUN_", "CUDA_VISIBLE_DEVICES") if "SLURM_JOB_ID" in os.environ else ()
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(inherited) or key.startswith("SLURM_CONF")
    }
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300, check=False)
    except FileNotFoundError as error:
        raise UsageError(f"{command[0]} is not installed here. Run this on the cluster's login node.") from error
    except subprocess.TimeoutExpired as error:
        raise UsageError(f"Slurm did not answer {command[0]} in {error.timeout:.0f} s. Try again later.") from error
    require(done.returncode == 0, f"Slurm refused {command[0]}: {' '.join(done.stderr.split())}")
    return done.stdout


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
    return any("gpu" in gres for _, gres in _partitions(launcher))


def job_options(plan: Plan, devices: int, wall_seconds: float) -> list[str]:
    """For jobs that each hold `devices`, and that the watchdog ends after `wall_seconds`."""
    launcher, nodes = plan.slurm or {}, plan.config.runtime.nodes if devices > 1 else 1
    delay = launcher["signal_delay_s"]
    minutes = launcher["timeout_min"] or _capped(launcher, (wall_seconds + delay + _SIGNAL_SLACK_SECONDS) / 60)
    options = {key: launcher[key] for key in (*_PLACEMENT, *_RESOURCES, *_MEMORY)} | {
        "job_name": launcher["name"],
        "nodes": nodes,
        "ntasks_per_node": 1,
        "time": minutes,
        "signal": f"B:USR2@{min(delay, minutes * 60 // 4)}",
        "requeue": True,
        "mem": f"{launcher['mem_gb']}G" if launcher["mem_gb"] else None,
    }
    if plan.device == "cuda":
        options |= _gpu_options(launcher, devices // nodes)
    else:
        options |= {"gpus_per_node": None, "cpus_per_task": (plan.config.runtime.threads or 1) * devices // nodes}
    return _flags(options | launcher["additional_parameters"])


def step_options(plan: Plan) -> list[str]:
    """For the small job that moves the study on. It holds no device."""
    launcher = plan.slurm or {}
    options = {key: launcher[key] for key in _PLACEMENT}
    options |= {"job_name": f"{launcher['name']}-step", "time": _capped(launcher, _STEP_MINUTES), "ntasks": 1}
    return _flags(options | plan.config.study.step_sbatch)


def check_accepted(plan: Plan) -> None:
    """Ask Slurm now, so that a wrong account is not frozen into the plan."""
    for keys, options in (
        ("hydra.launcher's keys", job_options(plan, plan.config.runtime.world_size, plan.estimate.startup)),
        ("study.step_sbatch, for the job without a GPU that moves the study on", step_options(plan)),
    ):
        try:
            call("sbatch", "--test-only", *options, "--wrap=true")
        except UsageError as error:
            raise UsageError(f"{error}. Check {keys}.") from error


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


def _partitions(launcher: dict[str, Any]) -> list[tuple[str, str]]:
    """The time limit and the resources of the chosen partitions, or of the default one."""
    rows = [line.split("|") for line in call("sinfo", "--all", "--noheader", "--format=%P|%l|%G").splitlines()]
    wanted = launcher["partition"].split(",") if launcher["partition"] else []
    known = sorted({name.rstrip("*") for name, _, _ in rows})
    for name in wanted:
        require(name in known, f"The cluster has no partition '{name}'. Choose from: {', '.join(known)}.")
    return [(limit, gres) for name, limit, gres in rows if (name.rstrip("*") in wanted if wanted else name[-1] == "*")]


def _capped(launcher: dict[str, Any], minutes: float) -> int:
    """A run longer than its partition allows goes on through requeues."""
    limits = [math.ceil(minutes)]
    for limit, _ in _partitions(launcher):
        if parts := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit):
            days, hours, rest = (int(part or 0) for part in parts.groups())
            limits.append((days * 24 + hours) * 60 + rest)
    return max(1, min(limits))


def _flags(options: dict[str, Any]) -> list[str]:
    named = {f"--{key.replace('_', '-')}": value for key, value in options.items()}
    given = {flag: value for flag, value in named.items() if value is not None and value is not False}
    return [flag if value is True else f"{flag}={value}" for flag, value in given.items()]
