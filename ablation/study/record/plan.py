"""The frozen plan: everything that a study's jobs need, fixed before the first one starts."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ablation.config import FROZEN_GROUPS, STAGE_GROUPS, RunConfig
from ablation.errors import require
from ablation.files import digest, read_json
from ablation.schema import from_plain, to_plain

PLAN = "plan.json"
SPLITS = "splits"


@dataclass(frozen=True, kw_only=True)
class Arm:
    stage: int
    name: str
    overrides: tuple[str, ...]  # what the arm adds to the command line
    config: RunConfig  # in stage 2 it has the stage-1 baseline's options, which the winner's replace
    gates: tuple[str, ...] = ()  # the options that must pass the gate, such as "kernel=fused"
    interpreted: bool = False  # expected to run in Triton's interpreter: gated, and neither timed nor trained


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Wall seconds on one worker, guessed from the model's size before anything runs."""

    startup: float
    steps: dict[str, float]  # by the name of each stage-1 arm that can train, or of a single run's arm
    evaluation: float
    gate: float
    saving: float


@dataclass(frozen=True)
class Job:
    """What one process does."""

    kind: Literal["base", "gate", "timing", "run"]
    name: str  # unique in its study, and safe as a file name
    arm: Arm
    option: str = ""  # of a gate job
    seed: int = 0  # of a run


@dataclass(frozen=True, kw_only=True)
class Plan:
    single: bool  # one run, without a gate, whose files lie in the top folder
    command: str  # repeats the study, quoted for a shell
    overrides: tuple[str, ...]  # those of the command that every arm shares
    config_dir: str | None
    working_dir: str
    created: str
    arms: tuple[Arm, ...]  # the first of each stage is its baseline
    seeds: tuple[int, ...]
    device: Literal["cpu", "cuda"]  # what the plan expects; each run records what it got
    workers: int
    slurm: dict[str, Any] | None  # the keys of `hydra.launcher`, if the jobs go to Slurm
    parameters: int
    estimate: Estimate
    library_versions: dict[str, str]
    warnings: tuple[str, ...] = ()
    hashes: dict[str, str] = field(default_factory=dict)  # of each frozen group and split, and the model's files
    sources: dict[str, str] = field(default_factory=dict)  # the hash of each data file that was read, by its path

    @property
    def config(self) -> RunConfig:
        """The baseline's config. Its frozen groups, budget and study settings are every arm's."""
        return self.arms[0].config

    def stage(self, number: int) -> list[Arm]:
        return [arm for arm in self.arms if arm.stage == number]

    def arm(self, stage: int, name: str) -> Arm:
        return next(arm for arm in self.stage(stage) if arm.name == name)

    def comparisons(self, stage: int) -> int:
        """The stage's family for Bonferroni. The plan fixes it, so an arm that drops out narrows no interval."""
        return max(1, sum(not arm.interpreted for arm in self.stage(stage)[1:]))

    def trains(self, stage: int) -> bool:
        """Stage 1 with one arm is the gate alone."""
        return len(self.stage(stage)) > (1 if stage == 1 else 0)

    @cached_property
    def jobs(self) -> dict[str, Job]:
        """Every job by name, in the order of launch. Runs go seed by seed, so that drift hits all arms alike."""
        jobs = [] if self.single else [Job("base", "base", self.arms[0])]
        first_users = {option: arm for arm in reversed(self.arms) for option in arm.gates}
        options = list(dict.fromkeys(option for arm in self.arms for option in arm.gates))
        for option, label in zip(options, _file_names(options), strict=True):
            jobs.append(Job("gate", f"gate-{label}", first_users[option], option=option))
        if self.trains(1):
            jobs.append(Job("timing", "timing", self.arms[0]))
        for stage in filter(self.trains, STAGE_GROUPS):
            arms = self.stage(stage)
            labels = _file_names([arm.name for arm in arms])
            for seed in self.seeds:
                for arm, label in zip(arms, labels, strict=True):
                    name = "run" if self.single else f"stage{stage}-{label}-seed{seed}"
                    jobs.append(Job("run", name, arm, seed=seed))
        return {job.name: job for job in jobs}

    def jobs_of(self, kind: str) -> list[Job]:
        return [job for job in self.jobs.values() if job.kind == kind]

    def job_folder(self, study: Path, job: Job) -> Path:
        return study if self.single else study / ("runs" if job.kind == "run" else "checks") / job.name

    def devices(self, job: Job) -> int:
        return self.config.runtime.world_size if job.kind == "run" else 1


def with_implementation(config: RunConfig, winner: RunConfig) -> RunConfig:
    """`config` with the stage-1 options of `winner`."""
    return replace(config, **{group: getattr(winner, group) for group in STAGE_GROUPS[1]})


def group_hashes(config: RunConfig | dict[str, Any]) -> dict[str, str]:
    plain = to_plain(config)
    return {group: digest(plain[group]) for group in FROZEN_GROUPS}


def read_plan(folder: Path) -> Plan:
    require(
        (folder / PLAN).is_file(),
        f"{folder} holds no study: it has no {PLAN}. Name the folder that `ablate` printed when it started.",
    )
    return from_plain(Plan, read_json(folder / PLAN), str(folder / PLAN))


def _file_names(names: list[str]) -> list[str]:
    """Short names that stay distinct on file systems that ignore case."""
    labels = [re.sub(r"[^a-z0-9_.]+", "-", name.lower()).strip("-")[:80] for name in names]
    if len(set(labels)) == len(labels):
        return labels
    return [f"{index}-{label}" for index, label in enumerate(labels)]
