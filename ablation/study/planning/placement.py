"""Where a plan's jobs run: on which kind of device, how many at once, and with how many threads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from ablation.config import RunConfig
from ablation.errors import require
from ablation.host import machine
from ablation.study.budget.job_memory import run_configs
from ablation.study.budget.memory import GIB, run_memory
from ablation.study.launch import slurm_cluster, slurm_options
from ablation.study.record.plan import Plan
from ablation.study.record.sizing import Sizing
from ablation.study.record.waves import Arm

_USABLE_MEMORY = 0.85  # of this machine's, for all workers together


def changed(arm: Arm, change: Callable[[RunConfig], RunConfig]) -> Arm:
    candidates = tuple(replace(each, config=change(each.config)) for each in arm.candidates)
    return replace(arm, config=change(arm.config), candidates=candidates)


def choose_device(config: RunConfig, slurm: dict[str, Any] | None) -> Literal["cpu", "cuda"]:
    runtime = config.runtime
    if slurm is not None:
        offered = slurm_options.offers_gpus(slurm, runtime.devices)
        return ("cuda" if offered else "cpu") if runtime.device == "auto" else runtime.device
    gpus = machine.gpu_count()
    if runtime.device == "cpu" or (runtime.device == "auto" and not gpus):
        return "cpu"
    require(
        gpus >= runtime.devices,
        f"A run needs {runtime.devices} GPU(s), and this machine has {gpus}. "
        "Change runtime.device or runtime.devices, or send it to a cluster with -m hydra/launcher=submitit_slurm.",
    )
    return "cuda"


def device_bytes(config: RunConfig, device: str, slurm: dict[str, Any] | None) -> float | None:
    """Slurm does not know a GPU's memory, and the login node's own says nothing."""
    if device == "cpu":
        return None
    if given := config.study.device_memory_gb:
        return given * GIB
    return machine.gpu_memory_bytes() if slurm is None else None


def host_bytes(plan: Plan) -> float | None:
    return machine.memory_bytes() if plan.slurm is None else slurm_cluster.largest_node(plan.slurm).memory_bytes


def count_workers(
    arms: Sequence[Arm], single: bool, slurm: dict[str, Any] | None, device: str, sizing: Sizing
) -> tuple[int, int | None]:
    """How many jobs run at once on this machine, and the threads of each process."""
    runtime, asked = arms[0].config.runtime, arms[0].config.study.workers
    if slurm is not None:
        return 1, runtime.threads or (slurm["cpus_per_task"] or 1 if device == "cpu" else None)
    cores = machine.core_count()
    hungriest = max(run_memory(config, sizing, device).host for arm in arms for config in run_configs(arms, arm))
    processes = _USABLE_MEMORY * machine.memory_bytes() / hungriest
    if device == "cuda":
        gpus = machine.gpu_count()
        processes, asked = min(processes, gpus), asked and min(asked, gpus // runtime.devices)
    else:
        processes = min(processes, cores / (runtime.threads or 1))
    workers = 1 if single else asked or max(1, int(processes / runtime.devices))
    return workers, runtime.threads or max(1, cores // (workers * runtime.devices))


def missing_gpus(plan: Plan) -> str | None:
    """Says so if the plan is for CPUs only because no GPU was found."""
    if plan.device == "cuda" or plan.config.runtime.device == "cpu":
        return None
    if plan.slurm is None:
        return "This machine has no GPU that torch can use, so this was planned for its CPU."
    return (lack := slurm_cluster.lack_of_gpus(plan.slurm)) and f"{lack} So this was planned for CPUs."


def idle_ranks(arms: Sequence[Arm]) -> list[str]:
    """Ranks are dealt whole groups, and all wait for the one that has the most."""
    ranks, warnings = arms[0].config.runtime.world_size, {}
    for config in (config for arm in arms for config in arm.configs):
        prompts, minibatches = config.sampling.prompts_per_step, config.objective.minibatches
        groups = prompts // minibatches
        enough = -(-groups // ranks) * ranks
        if groups and groups <= 0.75 * enough:
            dealt = f"{groups} groups of each minibatch" if minibatches > 1 else f"{prompts} prompts of each step"
            warnings[dealt] = (
                f"A run deals the {dealt} to its {ranks} devices, which leaves them idle for {1 - groups / enough:.0%} "
                f"of that work, and idle devices are charged too. "
                f"Use sampling.prompts_per_step={enough * minibatches}, or fewer devices."
            )
    return list(warnings.values())
