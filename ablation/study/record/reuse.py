"""Finds the finished job that one which has not started would only repeat, and copies it in."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ablation.config import RunConfig
from ablation.config.run import covers, most_demanded
from ablation.errors import UsageError
from ablation.host import machine
from ablation.records import CHECKPOINT
from ablation.storage.files import digest_file, remove_partial, scratch_beside, write_json
from ablation.storage.schema import digest, to_plain
from ablation.study.record.identity import DEVICE, Identity, code_of, differences, identity, product_code
from ablation.study.record.plan import Job, read_plan
from ablation.study.record.results import CHECKED, MODEL, RESULT, Checked, RunResult, read_whole
from ablation.study.record.runs import Run
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm


class Found(NamedTuple):
    study: Study
    job: Job

    @property
    def folder(self) -> Path:
        return self.study.job_folder(self.job)


@dataclass(frozen=True)
class Reuse:
    """The winner and the allowance are given, since planning and the settlement ask before the study has them."""

    study: Study
    winner: str | None
    allowance: float | None  # None is one that no earlier run can have had
    device: str | None = None  # if this process is a job, and so knows it

    @classmethod
    def of(cls, study: Study) -> "Reuse":
        return cls(study, study.winner, study.settlement.allowance if study.settlement else None)

    @cached_property
    def sources(self) -> list[Study]:
        """Those that `study.reuse` names. If one has gone since planning, its runs are trained after all."""
        found = []
        for folder in map(Path, self.study.plan.reuse):
            with suppress(UsageError):
                found.append(Study(folder, read_plan(folder), []).reread())
        return found

    @cached_property
    def finished(self) -> dict[str, Found]:
        """By job, what can be copied now."""
        found = {job.name: self.earlier_run(job, *self.configs(job)) for job in self._decided_runs}
        return {name: twin for name, twin in found.items() if twin}

    @cached_property
    def awaiting(self) -> set[str]:
        """The runs whose twin in this study has yet to finish."""
        study, first = self.study, dict[object, str]()
        for job in (*filter(study.is_open, study.plan.jobs_of("run")), *study.waiting_runs):
            if len(self._arms_alike[job.arm.key]) > 1:
                first.setdefault(self._key(job), job.name)
        return {job.name for job in self._unstarted_runs if first and first.get(self._key(job), job.name) != job.name}

    @property
    def free(self) -> set[str]:
        """The runs that will cost nothing."""
        return self.awaiting | set(self.finished)

    def wanted(self, job: Job, config: RunConfig) -> Identity:
        """The identity that `job` would have, if it started now with `config`."""
        plan = self.study.plan
        described = RunResult(
            stage=job.arm.stage,
            arm=job.arm.name,
            seed=job.seed,
            status="completed",
            split=job.split,
            config=to_plain(config),
            hashes=plan.hashes,
            hardware={
                "device": self.device or self._expected_device,
                "device_type": plan.device,
                "threads": config.runtime.threads,
            },
            library_versions=self._library_versions,
            scoring_rule=self.study.current_rule,
            code=code_of(config),
        )
        allowance = plan.allowance_of(job, self.allowance or -1.0) if job.kind == "run" else 0.0
        return identity(plan, described, None if config.budget.steps and job.kind == "run" else allowance)

    def earlier_run(self, job: Job, config: RunConfig) -> Found | None:
        """This study's own comes first. It stands even if it was short of its device, and is marked as any run is."""
        for study, run in self._runs_by_seed.get(job.seed, ()):
            is_usable = _is_whole(run, config) and (study is self.study or run.matched)
            if is_usable and self._digest_of(study, run) == self._wanted_digest(job, config):
                return Found(study, run.job)
            if is_usable and study is self.study and self._is_planned_twin(job, config, run):
                return Found(study, run.job)
        return None

    def _is_planned_twin(self, job: Job, config: RunConfig, run: Run) -> bool:
        """The budget has counted on it. Had `job` run by itself, it might as well have got that other device."""
        is_planned = job.wave and job.wave.look == 1 and not job.wave.after_results
        if not (is_planned and run.job.arm.key in {arm.key for arm in self._arms_alike[job.arm.key]}):
            return False
        return differences(identity_of(self.study, run), self.wanted(job, config)) == [DEVICE]

    def unusable_seeds(self, arm: Arm) -> set[int]:
        """Those on which `arm` has a run that could not be compared with one that starts now."""
        unusable = set()
        for run in self.study.runs_of(arm):
            config = self.study.config_of(run.job)
            is_current = self._digest_of(self.study, run) == self._wanted_digest(run.job, config)
            if not (is_current and run.matched and _is_whole(run, config)):
                unusable.add(run.job.seed)
        return unusable

    def checked(self, job: Job) -> Checked:
        """What a gate or the timing would find out, if it ran now."""
        study, plan = self.study, self.study.plan
        arms = [job.arm] if job.kind == "gate" else study.contenders
        asked = job.option.partition("=")[0] or [plan.config.study.timing_repeats, [arm.name for arm in arms]]
        batches = [digest_file(path) for path in map(Path, plan.config.gate.batches) if path.is_file()]
        parts = [self.wanted(job, arm.config) for arm in arms]
        served = [config for arm in study.served_by(job) for config in arm.configs] if job.option else []
        return Checked(
            identity=digest([asked, parts, plan.config.gate, batches, product_code(with_checks=True)]),
            demands=most_demanded(served),
        )

    def earlier_check(self, job: Job) -> Found | None:
        """One that passed, and that was asked no less."""
        if job.kind == "base" or job.arm.added or not self.sources:
            return None
        wanted = self.checked(job)
        for study in self.sources:
            # The gate of an added stage-2 arm ran on the winner's options, and not on those that its config has.
            for other in (each for each in study.plan.jobs_of(job.kind) if each.arm.stage == 1):
                checked = read_whole(Checked, study.job_folder(other) / CHECKED)
                is_same = checked and checked.identity == wanted.identity and covers(checked.demands, wanted.demands)
                if is_same and study.has_passed(other):
                    return Found(study, other)
        return None

    @cached_property
    def _unstarted_runs(self) -> list[Job]:
        return [job for job in self.study.waiting_runs if self.study.is_untouched(job)]

    @property
    def _decided_runs(self) -> Iterator[Job]:
        return (job for job in self._unstarted_runs if job.seed in self._runs_by_seed and not self.configs(job)[1:])

    @cached_property
    def _arms_alike(self) -> dict[str, list[Arm]]:
        """By `Arm.key`: the arms that may train as it does, itself included. Most studies have few, or none."""
        by_config, plan = defaultdict(list), self.study.plan
        for arm in plan.arms:
            job = Job("run", arm.key, arm)
            for wanted in {self._wanted_digest(job, config) for config in self.configs(job)}:
                by_config[wanted].append(arm)
        alike: dict[str, list[Arm]] = defaultdict(list)
        for arms in by_config.values():
            for arm in arms:
                alike[arm.key] = max(alike[arm.key], arms, key=len)
        return alike

    def configs(self, job: Job) -> list[RunConfig]:
        """All that it may yet train with, at the seed 0."""
        plan = self.study.plan
        candidates = range(len(job.arm.candidates)) if plan.awaits_choice(job) else [job.candidate]
        return [plan.config_of(replace(job, candidate=index, seed=0), self.winner) for index in candidates]

    def _key(self, job: Job) -> tuple[int, tuple[str, ...]]:
        return job.seed, tuple(self._wanted_digest(job, config) for config in self.configs(job))

    def _wanted_digest(self, job: Job, config: RunConfig) -> str:
        key = repr(replace(config, seed=0)), job.split, job.is_short
        if key not in self._digests:
            self._digests[key] = digest(self.wanted(job, config))
        return self._digests[key]

    def _digest_of(self, study: Study, run: Run) -> str:
        if run.folder not in self._digests:
            self._digests[run.folder] = digest(identity_of(study, run))
        return self._digests[run.folder]

    @cached_property
    def _digests(self) -> dict[object, str]:
        return {}

    @cached_property
    def _runs_by_seed(self) -> dict[int, list[tuple[Study, Run]]]:
        by_seed = defaultdict(list)
        for study in (self.study, *self.sources):
            for run in (run for run in study.runs if run.result.is_final and run.result.code):
                by_seed[run.job.seed].append((study, run))
        return by_seed

    @cached_property
    def _library_versions(self) -> dict[str, str]:
        return machine.library_versions()

    @cached_property
    def _expected_device(self) -> str | None:
        """As a job names it. Only a job sees Slurm's, so until one has, that of an earlier study is assumed."""
        plan, base = self.study.plan, self.study.base
        if plan.slurm is not None:
            base = base or next((study.base for study in self.sources if study.base), None)
            return base.hardware.get("device") if base else None
        here = _first_device(machine.hardware(), plan.device)
        return base.hardware.get("device") if base and _first_device(base.hardware, plan.device) == here else here


def _first_device(hardware: dict, kind: str) -> str | None:
    return next(iter(hardware.get("gpus", ())), None) if kind == "cuda" else hardware.get("cpu")


def identity_of(study: Study, run: Run) -> Identity:
    """Of a finished run. One that was granted less than the study's allowance is not `matched`."""
    allowance = study.plan.allowance_of(run.job, study.settlement.allowance) if study.settlement else 0.0
    is_timed = not study.plan.config.budget.steps
    return identity(study.plan, run.result, max(allowance, run.result.allowance or 0.0) if is_timed else None)


def _is_whole(run: Run, config: RunConfig) -> bool:
    """A run that diverged is reused too: leaving it out would flatter its arm."""
    result = run.result
    loaded = (Path(path).is_file() and digest_file(Path(path)) == known for path, known in result.loaded_code.items())
    if not (result.is_final and all(loaded)):
        return False
    if result.diverged:
        return True
    has_scores = run.job.split == "dev" or run.scores(config.study.metric) is not None
    has_model = (run.folder / MODEL).is_dir() or not config.runtime.save_model
    return has_scores and has_model and config.budget.steps in (None, result.steps)


def copy_run(study: Study, job: Job, found: Found) -> None:
    """The copy is labelled as the study's own run would be, and is charged nothing."""
    config, result = study.config_of(job), found.study.result_of(found.job)
    result = replace(
        result.beside(study.base_for(result.scoring_rule), config.study.metric),
        stage=job.arm.stage,
        arm=job.arm.name,
        device_seconds=0.0,
        hashes=study.plan.hashes_of(job.arm),
        config=to_plain(config),
        reused_from=found.job.name if found.study.folder == study.folder else str(found.folder),
    )
    # A run that has only just stored its result is still removing its checkpoint.
    unwanted = Path(CHECKPOINT).stem, *(() if config.runtime.save_model else (MODEL,))
    _copy(found.folder, study.job_folder(job), RESULT, result, without=unwanted)


def copy_check(study: Study, job: Job, found: Found) -> None:
    checked = read_whole(Checked, found.folder / CHECKED)
    assert checked
    _copy(found.folder, study.job_folder(job), CHECKED, replace(checked, reused_from=str(found.folder)))


def _copy(source: Path, target: Path, name: str, record: object, without: tuple[str, ...] = ()) -> None:
    """The folder appears whole or not at all, and of two processes that copy it, either may be first."""
    scratch = scratch_beside(target)
    try:
        write_json(scratch / name, record)
        for path in (path for path in source.glob("[!.]*") if path.name != name and path.stem not in without):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, scratch / path.name)
        scratch.rename(target)
    except OSError:
        if not target.exists():
            raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    remove_partial(target)
