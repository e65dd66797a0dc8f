"""The probes that a plan calls for, and what each one leaves behind. Each runs in a process of its own."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ablation.config import RunConfig
from ablation.study.budget.memory import run_configs, run_memory
from ablation.study.record.doctor import Finding, implementation_key
from ablation.study.record.plan import Plan

PLANNED = "planned"  # the folder of the study that is being tried
PROBES = "probes"


@dataclass(frozen=True)
class Probe:
    kind: Literal["device", "task", "longest", "resume"]
    subject: str
    config: RunConfig
    arm: str = ""
    checkpoints: bool = False  # for the probe that resumes


@dataclass(frozen=True, kw_only=True)
class ProbeReading:
    findings: tuple[Finding, ...]
    values: dict[str, float] = field(default_factory=dict)
    device: str = ""


def probes_of(plan: Plan) -> list[Probe]:
    arms = {implementation_key(arm.config): arm for arm in plan.trainable_implementations}
    configs = [config for arm in plan.arms for config in run_configs(plan.arms, arm)]
    probes = [Probe("device", "device", plan.config)]
    for index, (key, arm) in enumerate(arms.items()):
        hungriest = max(
            (config for config in configs if implementation_key(config) == key),
            key=lambda config: (estimated_mb(plan, config), _step_tokens(config)),
        )
        probes.append(Probe("task", f"steps of {arm.name}", arm.config, arm.name, checkpoints=not index))
        if not index:
            probes.append(Probe("resume", "resuming", arm.config, arm.name))
        probes.append(Probe("longest", f"longest steps of {arm.name}", hungriest, arm.name))
    return probes


def estimated_mb(plan: Plan, config: RunConfig) -> float:
    return run_memory(config, plan.sizing, plan.device).peak_mb if plan.sizing else 0.0


def _step_tokens(config: RunConfig) -> int:
    return config.sampling.prompts_per_step * config.sampling.group_size * config.for_training().decoding.max_tokens


def probe_file(folder: Path, number: int, suffix: str) -> Path:
    return folder / PROBES / f"{number}.{suffix}"


def scratch(folder: Path) -> Path:
    """For runs and checkpoints. It is removed at the end."""
    return folder / ".scratch"
