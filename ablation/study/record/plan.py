"""The plan: all that a study's jobs need. It is frozen before the first one starts, and grows only by additions."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from ablation.config import FROZEN_GROUPS, STAGE_GROUPS, RunConfig
from ablation.errors import require
from ablation.gate.results import SHARDING
from ablation.records import Split
from ablation.storage.files import claim, read_json
from ablation.storage.schema import digest, from_plain, to_plain
from ablation.study.record.waves import (
    DUEL_RUNS,
    SHORT_RUNS,
    Addition,
    Arm,
    TunedChoice,
    Wave,
    baseline_of,
    implementations,
    trainable,
)

PLAN = "plan.json"
ADDITIONS = "additions"
SPLITS = "splits"
SETTINGS = "settings"  # holds the studies of a sweep over a frozen key

_LEAST_DEFAULT_CAP = 7  # whole runs, which leaves a small grid room to go on past an edge


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Wall seconds, guessed from the model's size before anything runs, or taken from `study.measured`."""

    startup: float
    steps: dict[str, float]  # device-seconds, by the name of each stage-1 arm that can train, or of a single run's arm
    evaluation: float
    gate: float
    saving: float
    items: int = 0  # that are evaluated
    mark: float = 0.0  # the evaluation at one of the curve's marks
    copying: float = 0.0  # the weights, for all of those marks
    dev_excess: float = 1.0  # tuning's evaluations over the others, if they have more items
    engine_start: float = 0.0  # of vLLM, after `startup`, if any arm trains with it
    timed_steps: dict[str, float] = field(default_factory=dict)  # `steps` on one device, if a run has several
    measured_on: str | None = None  # the device's name, under `study.measured`


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    parameters: int
    layers: int
    width: int
    inner: int  # of the feed-forward block
    query_width: int  # of all heads together
    key_width: int
    vocabulary: int
    is_tied: bool  # the head is the embedding
    stored_bytes: int  # of a weight in the model's files

    @property
    def head(self) -> int:
        return self.vocabulary * self.width

    @property
    def in_layers(self) -> int:
        """The parameters outside the embedding and the head."""
        return max(0, self.parameters - self.head * (1 if self.is_tied else 2))


@dataclass(frozen=True)
class Correction:
    """What `ablate doctor` measured, over the estimate."""

    device: float = 1.0
    host: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """What a job's memory is estimated from. The plan keeps it, so that later waves are sized alike."""

    shape: ModelShape
    usual_prompt: int  # in tokens
    longest_prompt: int
    shared_prompt: int = 0  # the tokens that every prompt starts with
    device_bytes: float | None = None  # of a GPU, if planning could tell
    corrections: dict[str, Correction] = field(default_factory=dict)  # by `implementation_key`


@dataclass(frozen=True)
class Job:
    """What one process does."""

    kind: Literal["base", "gate", "timing", "run"]
    name: str  # unique in its study, and safe as a file name
    arm: Arm
    option: str = ""  # of a gate job
    seed: int = 0  # of a run
    wave: Wave | None = None  # the first that holds a run
    candidate: int | None = None  # of a tuning run
    is_short: bool = False  # a tuning run that gets only a share of the allowance, or of the steps

    @property
    def split(self) -> Split:
        return self.wave.split if self.wave else "held_out"

    @property
    def is_tuning(self) -> bool:
        return self.candidate is not None

    @property
    def share(self) -> float:
        return 1 / SHORT_RUNS if self.is_short else 1.0


@dataclass(frozen=True, kw_only=True)
class Plan:
    single: bool  # one arm on one seed, without a gate. What follows from that is said once, in the members below
    command: str  # repeats the study, quoted for a shell
    overrides: tuple[str, ...]  # those of the command that every arm shares
    config_dir: str | None
    working_dir: str
    created: str
    arms: tuple[Arm, ...]  # the first of each stage is its baseline
    seeds: tuple[int, ...]  # of the first look
    waves: tuple[Wave, ...] = ()
    device: Literal["cpu", "cuda"]  # what the plan expects; each run records what it got
    workers: int
    slurm: dict[str, Any] | None  # the keys of `hydra.launcher`, if the jobs go to Slurm
    parameters: int
    estimate: Estimate
    library_versions: dict[str, str]
    warnings: tuple[str, ...] = ()
    hashes: dict[str, str] = field(default_factory=dict)  # of each frozen group and split, and the model's files
    arm_hashes: dict[str, str] = field(default_factory=dict)  # by `Arm.key`
    sources: dict[str, str] = field(default_factory=dict)  # the hash of each data file that was read, by its path
    settings: int = 1  # the studies of its sweep over a frozen key, itself included
    sizing: Sizing | None = None  # None if planning estimated no memory
    reuse: tuple[str, ...] = ()  # the folders of the studies that `study.reuse` names
    free_jobs: tuple[str, ...] = ()  # those that planning expects to be copied, and not run
    reuse_notes: tuple[str, ...] = ()  # what planning found to reuse, and what it nearly did
    additions: tuple[Addition, ...] = ()  # stored apart; `arms`, `waves` and `arm_hashes` include theirs

    @property
    def config(self) -> RunConfig:
        """The baseline's config. Its frozen groups, budget and study settings are every arm's."""
        return self.arms[0].config

    @property
    def budget_hours(self) -> float:
        return self.config.budget.hours + sum(addition.hours for addition in self.additions)

    @property
    def budget_seconds(self) -> float:
        return self.budget_hours * 3600

    def stage(self, number: int) -> list[Arm]:
        return [arm for arm in self.arms if arm.stage == number]

    def arm(self, stage: int, name: str) -> Arm:
        return self._arms_by_key[f"{stage}/{name}"]

    def trains(self, stage: int) -> bool:
        return any(wave.stage == stage for wave in self.waves)

    def looks_at(self, arm: Arm) -> list[Wave]:
        """Those that judge it. The first arm of a stage is never judged, and gets all that it runs in."""
        looks = (wave for wave in self.waves if (wave.purpose, wave.stage) == ("look", arm.stage))
        is_first = arm.name == self.stage(arm.stage)[0].name
        return [look for look in looks if arm.name in (look.arms if is_first else look.judged)]

    def baseline_of(self, arm: Arm) -> Arm:
        return baseline_of(arm, self.arms)

    def hashes_of(self, arm: Arm) -> dict[str, str]:
        """What a run of `arm` must have been made under."""
        return self.hashes | ({"arm": self.arm_hashes[arm.key]} if arm.key in self.arm_hashes else {})

    @cached_property
    def choices(self) -> dict[str, TunedChoice]:
        """What tuning has chosen so far, by `Arm.key`."""
        return {key: choice for addition in self.additions for key, choice in addition.choices.items()}

    def tuned_config(self, arm: Arm) -> RunConfig:
        """An arm's config, with its first candidate until tuning has chosen one."""
        return arm.configs[self.choices[arm.key].candidate] if arm.key in self.choices else arm.config

    def config_of(self, job: Job, winner: str | None) -> RunConfig:
        """What a run trains with, once stage 1 has its `winner` and tuning has chosen."""
        tuned = self.tuned_config(job.arm) if job.candidate is None else job.arm.configs[job.candidate]
        config = replace(tuned, seed=job.seed)
        config = _shortened(config) if job.is_short else config
        if job.is_tuning and config.study.metric == "greedy":  # nothing would show its samples
            config = replace(config, eval=replace(config.eval, samples=0))
        return with_implementation(config, self.arm(1, winner).config) if job.arm.stage == 2 and winner else config

    @property
    def arms_in_tuning(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.candidates and arm.key not in {*self.choices, *self.dropped}]

    def tuning_cap(self, arm: Arm) -> int:
        """In short runs. Grids are of one size, so it is the same for every arm."""
        grid = len(arm.grid) * self.config.study.tune_seeds
        cap = self.config.study.tune_cap or max(grid, _LEAST_DEFAULT_CAP)
        return max(int(SHORT_RUNS * cap), grid + SHORT_RUNS * DUEL_RUNS)

    def tuning_left(self, arm: Arm) -> int:
        trials = (trial for wave in self.waves for trial in wave.trials if trial.arm == arm.name)
        return self.tuning_cap(arm) - sum(1 if trial.is_short else SHORT_RUNS for trial in trials)

    @property
    def short_startup(self) -> float:
        """What starting a short run is priced at, in device-seconds. It might use up so small an allowance."""
        startup = self.estimate.engine_start + (0.0 if self.forks_jobs else self.estimate.startup)
        return self.config.runtime.world_size * startup

    def allowance_of(self, job: Job, whole: float) -> float:
        """A short run's counts from when its model is loaded. Under `budget.steps`, its steps make it short."""
        if not job.is_short or self.config.budget.steps:
            return whole
        return min(whole, job.share * whole + self.config.runtime.world_size * self.estimate.engine_start)

    def awaits_choice(self, job: Job) -> bool:
        return bool(job.arm.candidates) and not job.is_tuning and job.arm.key not in self.choices

    @cached_property
    def dropped(self) -> set[str]:
        """By `Arm.key`."""
        return {key for addition in self.additions for key in addition.dropped}

    @cached_property
    def jobs(self) -> dict[str, Job]:
        """Every job by name, in the order of launch."""
        jobs: dict[str, Job] = {}
        for job in (*self._checks(), *(run for wave in self.waves for run in self._runs(wave))):
            jobs.setdefault(job.name, job)
        return jobs

    def jobs_of(self, kind: str) -> list[Job]:
        return [job for job in self.jobs.values() if job.kind == kind]

    @property
    def paid_jobs(self) -> list[Job]:
        """All but the runs of arms that are gated only, and the jobs that are reused."""
        training, free = {arm.key for arm in trainable(self.arms)}, set(self.free_jobs)
        jobs = (job for job in self.jobs.values() if job.name not in free)
        return [job for job in jobs if job.kind != "run" or job.arm.key in training]

    @property
    def forks_jobs(self) -> bool:
        """A single run has nobody to share the imports with, and torchrun starts its ranks itself."""
        is_useful = not self.single and self.config.runtime.world_size == 1
        return self.config.study.fork_server and is_useful and self.slurm is None

    @property
    def trainable_implementations(self) -> list[Arm]:
        return trainable(implementations(self.arms))

    def devices(self, job: Job) -> int:
        """A check holds one device, unless it needs the whole of a model that is sharded."""
        runtime = self.config.runtime
        needs_shards = runtime.is_sharded and (job.kind != "gate" or job.option.startswith(f"{SHARDING}="))
        return runtime.world_size if job.kind == "run" or needs_shards else 1

    def grown(self, addition: Addition) -> "Plan":
        return replace(
            self,
            arms=tuple(map(addition.widened, self.arms)) + addition.arms,
            waves=self.waves + addition.waves,
            arm_hashes=self.arm_hashes | addition.arm_hashes,
            additions=(*self.additions, addition),
        )

    # How a single run differs: its folder, its one job, and its wording.

    @property
    def compares(self) -> bool:
        """Whether it has looks, and so ends in a report and can be extended."""
        return any(wave.purpose == "look" for wave in self.waves)

    def job_folder(self, study: Path, job: Job) -> Path:
        return study if self.single else study / ("runs" if job.kind == "run" else "checks") / job.name

    @property
    def base_job(self) -> Job:
        """The one that evaluates the base model. A single run does that itself, which saves a start-up."""
        return self.jobs["run" if self.single else "base"]

    def base_cost_in_run(self, seconds: float) -> float:
        """The device-seconds of a run's job that go to the base model, if evaluating that takes `seconds`."""
        return seconds * self.devices(self.base_job) if self.base_job.kind == "run" else 0.0

    @property
    def trains_in_interpreter(self) -> bool:
        """A study only gates such a kernel."""
        return self.single and not self.config.can_be_timed(self.device)

    @property
    def noun(self) -> Literal["run", "study"]:
        return "run" if self.single else "study"

    def label(self, text: str) -> str:
        """`text` tells runs, arms or stages apart, so a single run goes without."""
        return "" if self.single else text

    def called(self, name: str) -> str:
        """What a sentence calls the runs or arms that have this `name`."""
        return "the run" if self.single else name

    @cached_property
    def _arms_by_key(self) -> dict[str, Arm]:
        return {arm.key: arm for arm in self.arms}

    @cached_property
    def _arm_labels(self) -> dict[str, str]:
        labels: dict[str, str] = {}
        for stage in STAGE_GROUPS:
            arms = self.stage(stage)
            labels |= dict(zip((arm.key for arm in arms), _labels([(a.added, a.name) for a in arms]), strict=True))
        return labels

    def _checks(self) -> Iterator[Job]:
        if self.single:
            return
        yield Job("base", "base", self.arms[0])
        first_users: dict[str, Arm] = {}
        for arm in self.arms:
            first_users |= {option: arm for option in arm.gates if option not in first_users}
        labels = _labels([(arm.added, option) for option, arm in first_users.items()])
        for (option, arm), label in zip(first_users.items(), labels, strict=True):
            yield Job("gate", f"gate-{label}", arm, option=option)
        if sum(not arm.added for arm in self.stage(1)) > 1:
            yield Job("timing", "timing", self.arms[0])

    def _runs(self, wave: Wave) -> Iterator[Job]:
        """Seed by seed, so that drift hits all arms alike."""
        for trial in wave.trials:
            arm = self.arm(wave.stage, trial.arm)
            name = f"tune-{self._arm_labels[arm.key]}-try{trial.candidate + 1}-seed{trial.seed}"
            yield Job("run", name, arm, seed=trial.seed, wave=wave, candidate=trial.candidate, is_short=trial.is_short)
        for seed in () if wave.purpose == "tuning" else wave.seeds:
            for arm in (self.arm(wave.stage, name) for name in wave.arms):
                name = (
                    "run" if wave.purpose == "single" else f"stage{wave.stage}-{self._arm_labels[arm.key]}-seed{seed}"
                )
                yield Job("run", name, arm, seed=seed, wave=wave)


def with_implementation(config: RunConfig, winner: RunConfig) -> RunConfig:
    """`config` with the stage-1 options of `winner`."""
    return replace(config, **{group: getattr(winner, group) for group in STAGE_GROUPS[1]})


def _shortened(config: RunConfig) -> RunConfig:
    """It is scored at its end alone, and keeps no weights."""
    steps, metric = config.budget.steps, config.study.metric
    return replace(
        config,
        budget=replace(config.budget, steps=steps and math.ceil(steps / SHORT_RUNS)),
        study=replace(config.study, metric="sampled" if metric == "curve" else metric),
        runtime=replace(config.runtime, save_model=False),
    )


def group_hashes(config: RunConfig | dict[str, Any]) -> dict[str, str]:
    plain = to_plain(config)
    return {group: digest(plain[group]) for group in FROZEN_GROUPS}


def hash_arms(arms: Sequence[Arm]) -> dict[str, str]:
    return {arm.key: digest(arm) for arm in arms}


def read_plan(folder: Path) -> Plan:
    require(
        (folder / PLAN).is_file() or not (folder / SETTINGS).is_dir(),
        f"{folder} holds a study for each of several settings. Here, name one of the folders in {folder / SETTINGS}.",
    )
    require(
        (folder / PLAN).is_file(),
        f"{folder} holds no study: it has no {PLAN}. Name the folder that `ablate` printed when it started.",
    )
    return with_additions(from_plain(Plan, read_json(folder / PLAN), str(folder / PLAN)), folder)


def with_additions(plan: Plan, folder: Path) -> Plan:
    """`plan` with what has been appended in `folder` since it was read. If that is nothing, `plan` itself."""
    while (path := addition_path(folder, len(plan.additions) + 1)).is_file():
        plan = plan.grown(from_plain(Addition, read_json(path), str(path)))
    return plan


def append(plan: Plan, folder: Path, addition: Addition) -> bool:
    """Returns False, and stores nothing, if another process has added to the plan since it was read."""
    return append_all([(plan, folder, addition)])


def append_all(additions: Iterable[tuple[Plan, Path, Addition]]) -> bool:
    """The same for several studies, of which all get their addition or none does."""
    return claim({addition_path(folder, len(plan.additions) + 1): addition for plan, folder, addition in additions})


def addition_path(folder: Path, number: int) -> Path:
    return folder / ADDITIONS / str(number) / "addition.json"


def _labels(names: list[tuple[int, str]]) -> list[str]:
    """Short names that stay distinct on file systems that ignore case.

    Each name comes with the number of its addition, and a later addition changes no earlier label.
    """
    labels: list[str] = []
    for added, batch in groupby(names, lambda pair: pair[0]):
        own = [re.sub(r"[^a-z0-9_.]+", "-", name.lower()).strip("-")[:80] for _, name in batch]
        if len(set(own)) < len(own):
            own = [f"{index}-{label}" for index, label in enumerate(own)]
        labels += [f"{label}+{added}" if label in labels else label for label in own]
    return labels
