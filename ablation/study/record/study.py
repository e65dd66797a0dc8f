"""Reads a study's folder, at any moment of its life, into one picture."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ablation.bench.timing import ArmTiming, HeadTiming
from ablation.config import RunConfig
from ablation.errors import OUT_OF_MEMORY, require
from ablation.gate.results import GateResult
from ablation.storage.files import is_cut_short
from ablation.study.record.ledger import Attempt, Ending, read_attempt, read_attempts
from ablation.study.record.plan import PLAN, Job, Plan, with_additions
from ablation.study.record.results import (
    BASE,
    CHECKED,
    CURVE,
    DEV,
    HELD_OUT,
    RESULT,
    SETTLEMENT,
    BaseResult,
    Checked,
    RunResult,
    Settlement,
    TimingResult,
    read_record,
    read_whole,
)
from ablation.study.record.runs import Run, Usual, checkpointed_seconds, summarise_steps
from ablation.study.record.scoring_rule import OWN, scoring_rule
from ablation.study.record.waves import Arm

CONTROL = "control.json"
DROPPED = "Its arm was dropped."
SPENDING_KINDS = ("base", "gate", "timing", "training", "evaluation", "restarts", "failures")
_EVALUATIONS = (HELD_OUT, DEV, CURVE)


@dataclass(frozen=True)
class Control:
    """What `cancel` and `resume` last asked for."""

    cancelled: bool = False
    forgiven: dict[str, int] = field(default_factory=dict)  # a job -> its attempts that no longer hold it back


@dataclass(frozen=True)
class Study:
    """Each part is read when it is first used, and then kept: call `reread` for a newer picture."""

    folder: Path
    plan: Plan
    attempts: list[Attempt]
    _results: dict[str, RunResult | None] = field(default_factory=dict, repr=False, compare=False)
    _last_endings: dict[Path, Ending] = field(default_factory=dict, repr=False, compare=False)  # by attempt

    def reread(self) -> "Study":
        self._require_in_place()
        attempts = read_attempts(self.folder)  # before the plan, which then holds the job of each
        return Study(self.folder, with_additions(self.plan, self.folder), attempts)

    def reread_open(self) -> "Study":
        """Cheaper than `reread`, and blind to attempts that others have reserved since."""
        self._require_in_place()
        attempts = [old if old.ending else read_attempt(old.folder) or old for old in self.attempts]
        return Study(self.folder, self.plan, attempts, _last_endings=self._last_endings)

    def reread_job(self, job: Job) -> "Study":
        """A picture that knows one job's attempts alone."""
        return Study(self.folder, self.plan, read_attempts(self.folder, job.name))

    @property
    def has_moved(self) -> bool:
        return not (self.folder / PLAN).exists()

    def job_folder(self, job: Job) -> Path:
        return self.plan.job_folder(self.folder, job)

    def attempts_of(self, job: Job) -> list[Attempt]:
        """The last one's ending is checked against what the job has stored, which may have been lost since."""
        attempts = self._attempts_by_job[job.name]
        if not attempts or not (ending := (last := attempts[-1]).ending):
            return attempts
        if last.folder not in self._last_endings:
            self._last_endings[last.folder] = self.true_ending(job, ending)
        return [*attempts[:-1], replace(last, ending=self._last_endings[last.folder])]

    def true_ending(self, job: Job, ending: Ending) -> Ending:
        """What a job stored counts for more than how its process ended: it is completed only by its result."""
        if self.is_done(job):
            if job.kind == "run" and (result := self._stored_result(job)) and result.diverged:
                return replace(ending, status="failed", cause=result.cause, traceback=result.traceback)
            return replace(ending, status="completed", cause=None, traceback=None, needs_user=False)
        if ending.status != "interrupted" and (damaged := self.damaged_files(job)):
            cause = f"Its {damaged[0].name} is damaged. Restore it from a copy, or use `ablate resume --retry-failed`."
            return replace(ending, status="failed", cause=f"{cause} {ending.cause or ''}".strip())
        if ending.status == "completed":
            return replace(ending, status="failed", cause="Its process exited with status 0, but no result is stored.")
        return ending

    def damaged_files(self, job: Job) -> list[Path]:
        """Those of its result that are cut short."""
        folder = self.job_folder(job)
        return [folder / name for name in (RESULT, *_EVALUATIONS) if is_cut_short(folder / name)]

    def last_ending(self, job: Job) -> Ending | None:
        attempts = self.attempts_of(job)
        return attempts[-1].ending if attempts else None

    def is_open(self, job: Job) -> bool:
        """Whether an attempt is queued or running, as far as the ledger knows."""
        return any(attempt.ending is None for attempt in self._attempts_by_job[job.name])

    def is_done(self, job: Job) -> bool:
        """Whether it has stored a result that no further attempt may replace."""
        if job.kind == "run":
            return (stored := self._stored_result(job)) is not None and stored.is_final
        if job.kind == "base":
            return (self.folder / BASE).is_file()
        return job.option in self.gates if job.kind == "gate" else self.timing is not None

    def kept_seconds(self, job: Job) -> float:
        """The part of a run's allowance that its checkpoint holds."""
        return checkpointed_seconds(self.job_folder(job))

    def has_failed(self, job: Job) -> bool:
        """Whether its last attempt failed, and nobody has asked for another."""
        ending = self.last_ending(job)
        retried = len(self.attempts_of(job)) <= self.control.forgiven.get(job.name, 0)
        return ending is not None and ending.status == "failed" and not retried

    @cached_property
    def open_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.ending is None]

    @cached_property
    def control(self) -> Control:
        return read_record(Control, self.folder / CONTROL) or Control()

    @cached_property
    def base(self) -> BaseResult | None:
        return read_record(BaseResult, self.folder / BASE)

    def base_for(self, *rules: str | None) -> BaseResult | None:
        """The base model's result, if it can be set against results that these rules scored."""
        return self.base if self.base and len({self.base.scoring_rule, *rules} - {None}) <= 1 else None

    @cached_property
    def current_rule(self) -> str:
        """The scoring rule of any run that starts now."""
        return scoring_rule(self.folder, self.plan.config.verifier)

    def is_outdated(self, result: RunResult) -> bool:
        """Whether another rule scored it. One that names none is from the first release, and a user's own verifier."""
        return result.is_final and (result.scoring_rule or OWN) != self.current_rule

    @cached_property
    def gates(self) -> dict[str, GateResult]:
        """By option, such as "kernel=fused". One whose job has not finished, or crashed, is absent."""
        found = {job.option: read_whole(GateResult, self.job_folder(job) / RESULT) for job in self._gate_jobs.values()}
        return {option: result for option, result in found.items() if result}

    @cached_property
    def timing(self) -> TimingResult | None:
        job = self.plan.jobs.get("timing")
        return read_whole(TimingResult, self.job_folder(job) / RESULT) if job else None

    @property
    def timings(self) -> dict[str, ArmTiming]:
        """By stage-1 arm. Only arms that can train are timed, and only if there are two or more."""
        return self.timing.arms if self.timing else {}

    @property
    def head_timings(self) -> dict[str, HeadTiming]:
        """By stage-1 arm, for those whose kernel is not the first arm's."""
        return self.timing.heads if self.timing else {}

    def timed_steps(self, arm: str | None) -> list[float]:
        """The wall seconds of a stage-1 arm's timed steps, if it has any."""
        return self.timings[arm].step_seconds if arm in self.timings else []

    @cached_property
    def settlement(self) -> Settlement | None:
        return read_record(Settlement, self.folder / SETTLEMENT)

    @property
    def winner(self) -> str | None:
        return self.settlement.winner if self.settlement else None

    def passed(self, arm: Arm) -> bool | None:
        """Whether all of an arm's options passed the gate; None while that is open, or if memory ran out."""
        if (failure := self._gate_failure(arm)) and OUT_OF_MEMORY not in failure:
            return False
        return True if all(option in self.gates for option in arm.gates) else None

    def is_interpreted(self, arm: Arm) -> bool:
        results = [self.gates[option] for option in arm.gates if option in self.gates]
        complete = len(results) == len(arm.gates)
        return any(result.interpreted for result in results) or (arm.interpreted and not complete)

    def exclusion(self, arm: Arm) -> str | None:
        """Why an arm is neither timed nor trained, if so."""
        interpreter = "Without a GPU it runs in Triton's interpreter, so it is gated and not trained."
        return self._gate_failure(arm) or (interpreter if self.is_interpreted(arm) else None)

    def baseline_of(self, arm: Arm) -> Arm:
        """A rung of a ladder that failed the gate is stepped over too. The gate comes before any result."""
        baseline = self.plan.baseline_of(arm)
        while self.exclusion(baseline) and (below := self.plan.baseline_of(baseline)) is not baseline:
            baseline = below
        return baseline

    def served_by(self, gate: Job) -> list[Arm]:
        """The arms whose sizes a gate tries."""
        if gate.arm.stage == 2:
            return [gate.arm]
        return [arm for arm in self.plan.arms if not (arm.stage == 2 and self.exclusion(arm))]

    def has_passed(self, check: Job) -> bool:
        if check.kind == "gate":
            return check.option in self.gates and self.gates[check.option].passed
        return bool(self.timings) and not any(timing.error for timing in self.timings.values())

    def reused_from(self, job: Job) -> str | None:
        """What a job is a copy of, if it did not run."""
        if job.kind == "run":
            return result.reused_from if (result := self._stored_result(job)) else None
        return checked.reused_from if (checked := read_whole(Checked, self.job_folder(job) / CHECKED)) else None

    def is_untouched(self, job: Job) -> bool:
        return not (self._attempts_by_job[job.name] or self.job_folder(job).exists())

    def reason_to_skip(self, job: Job) -> str | None:
        """Why a run will not train, if so. After its first look, a baseline runs only for the arms beside it."""
        if reason := self._reason_to_stop(job.arm):
            return reason
        if not job.wave or job.wave.purpose != "look" or not (job.wave.after_results or job.wave.look > 1):
            return None
        is_needed = (job.arm.key, job.seed) in self._needed_runs
        return None if is_needed else "The arms that it was to be compared with do not train."

    def _reason_to_stop(self, arm: Arm) -> str | None:
        return DROPPED if arm.key in self.plan.dropped else self.exclusion(arm)

    @cached_property
    def _needed_runs(self) -> set[tuple[str, int]]:
        looks = (wave for wave in self.plan.waves if wave.purpose == "look")
        judged = ((self.plan.arm(look.stage, name), look) for look in looks for name in look.judged or look.arms)
        going = ((arm, look) for arm, look in judged if not self._reason_to_stop(arm))
        return {(side.key, seed) for arm, look in going for side in (arm, self.baseline_of(arm)) for seed in look.seeds}

    @cached_property
    def waiting_runs(self) -> list[Job]:
        """Those that still have a claim on the budget, and no attempt under way."""
        return [
            job
            for job in self.plan.jobs_of("run")
            if not (self.is_open(job) or self.is_done(job) or self.has_failed(job) or self.reason_to_skip(job))
        ]

    @cached_property
    def contenders(self) -> list[Arm]:
        """The planned stage-1 arms that nothing has excluded so far."""
        return [arm for arm in self.plan.stage(1) if not (arm.added or self._reason_to_stop(arm))]

    @cached_property
    def refusal(self) -> str | None:
        """Why no run of this study can train, if so."""
        if not (base := self.plan.jobs.get("base")):  # a run without checks says so itself
            return None
        if not self.base and self.has_failed(base) and (ending := self.last_ending(base)):
            return ending.cause if ending.needs_user else f"The base model's evaluation failed: {ending.cause}"
        if not self.contenders:
            reasons = dict.fromkeys(str(self.exclusion(arm)) for arm in self.plan.stage(1))
            return f"No stage-1 arm can train. {' '.join(reasons)}"
        return self.settlement.refusal if self.settlement else None

    def config_of(self, job: Job) -> RunConfig:
        """What a run trains with. That is known only once there is a winner, and tuning has chosen."""
        return self.plan.config_of(job, self.winner)

    @cached_property
    def runs(self) -> list[Run]:
        """Every planned run, whatever became of it, in the order of launch."""
        problems = len(self.base.evaluation.problem_scores()) if self.base else 0
        return [
            Run(
                job,
                self.job_folder(job),
                result,
                tuple(self.attempts_of(job)),
                share=result.allowance_used / given if (given := self._usual_for(job).allowance) else None,
                mismatch=self._usual_for(job).mismatch(result),
                item_count=problems,
            )
            for job, result in self._run_results
        ]

    @cached_property
    def usual(self) -> Usual:
        allowance = self.settlement.allowance if self.settlement else None
        return Usual.among([result for _, result in self._run_results], allowance, self.plan.config.budget.steps)

    def _usual_for(self, job: Job) -> Usual:
        if not (job.is_short and self.usual.allowance):
            return self.usual
        allowance = self.plan.allowance_of(job, self.usual.allowance)
        return replace(self.usual, allowance=allowance, steps=self.config_of(job).budget.steps)

    def runs_of(self, arm: Arm) -> list[Run]:
        """An arm's runs in every look, without those of its tuning."""
        return [run for run in self._runs_by_arm[arm.key] if not run.job.is_tuning]

    def tuning_runs_of(self, arm: Arm) -> list[Run]:
        return [run for run in self._runs_by_arm[arm.key] if run.job.is_tuning]

    @property
    def uncommitted(self) -> float:
        """Device-seconds that no attempt has spent or reserved."""
        return self.plan.budget_seconds - sum(attempt.committed for attempt in self.attempts)

    @property
    def spent_hours(self) -> float:
        return sum(attempt.device_seconds for attempt in self.attempts) / 3600

    @cached_property
    def spending(self) -> dict[str, float]:
        """Device-seconds by `SPENDING_KINDS`, which sum to all that was spent."""
        spent = dict.fromkeys(SPENDING_KINDS, 0.0)
        for job in self.plan.jobs.values():
            attempts, kind = self.attempts_of(job), "training" if job.kind == "run" else job.kind
            left = sum(attempt.device_seconds for attempt in attempts)
            claims = {}
            if job.kind == "run" and (result := self._stored_result(job)) and result.status == "completed":
                base = self.plan.base_cost_in_run(self.base.evaluation.seconds) if self.base else 0.0
                claims = {"base": base, "evaluation": result.evaluation_seconds, "training": result.allowance_used}
            elif attempts and (attempts[-1].ending is None or attempts[-1].ending.status == "completed"):
                claims = {kind: attempts[-1].device_seconds + attempts[-1].reservation.kept}
            elif job.kind == "run":
                claims = {kind: self.kept_seconds(job)}
            claims["failures"] = sum(a.device_seconds for a in attempts if a.ending and a.ending.status == "failed")
            for name, seconds in claims.items():
                spent[name] += min(seconds, left)
                left -= min(seconds, left)
            spent["restarts" if any(a.ending and a.ending.status == "interrupted" for a in attempts) else kind] += left
        return spent

    @cached_property
    def _run_results(self) -> list[tuple[Job, RunResult]]:
        return [(job, self.result_of(job)) for job in self.plan.jobs_of("run")]

    @cached_property
    def _attempts_by_job(self) -> dict[str, list[Attempt]]:
        by_job = defaultdict(list)
        for attempt in self.attempts:
            by_job[attempt.reservation.job].append(attempt)
        return by_job

    @cached_property
    def _runs_by_arm(self) -> dict[str, list[Run]]:
        by_arm = defaultdict(list)
        for run in self.runs:
            by_arm[run.job.arm.key].append(run)
        return by_arm

    @cached_property
    def _gate_jobs(self) -> dict[str, Job]:
        return {job.option: job for job in self.plan.jobs_of("gate")}

    def _require_in_place(self) -> None:
        require(
            not self.has_moved,
            f"The study's folder {self.folder} has been renamed, moved or deleted, so its jobs stop. "
            "Go on with `ablate resume` on the new folder.",
        )

    def _gate_failure(self, arm: Arm) -> str | None:
        for option in arm.gates:
            job = self._gate_jobs[option]
            if option in self.gates and not self.gates[option].passed:
                return f"{option} failed the gate."
            if option not in self.gates and self.has_failed(job) and (ending := self.last_ending(job)):
                return f"The gate of {option} did not finish: {ending.cause}"
        return None

    def _stored_result(self, job: Job) -> RunResult | None:
        if job.name not in self._results:
            folder = self.job_folder(job)
            result = read_whole(RunResult, folder / RESULT)
            is_whole = result and not any(is_cut_short(folder / name) for name in _EVALUATIONS)
            self._results[job.name] = result if is_whole else None
        return self._results[job.name]

    def result_of(self, job: Job) -> RunResult:
        """The stored result if it is final, and otherwise what the ledger and the steps so far say."""
        stored = self._stored_result(job)
        attempts, ending = self.attempts_of(job), self.last_ending(job)
        charged = sum(attempt.device_seconds for attempt in attempts)
        if stored and stored.is_final:
            return replace(stored, device_seconds=max(charged, stored.device_seconds))
        result = stored or RunResult(
            stage=job.arm.stage, arm=job.arm.name, seed=job.seed, status="interrupted", split=job.split
        )
        if self.base and job.split == "held_out":
            result = replace(result, base_held_out_success=self.base.evaluation.success(self.plan.config.study.metric))
        if not attempts:
            skipped = self.reason_to_skip(job) or self.refusal
            return replace(result, status="skipped" if skipped else "interrupted", cause=skipped or "Not started yet.")
        result = replace(
            result,
            **summarise_steps(self.job_folder(job)),
            status="failed" if ending and ending.status == "failed" else "interrupted",
            device_seconds=charged,
            cause=ending.cause if ending else "Not finished yet.",
            traceback=ending.traceback if ending else None,
        )
        skipped = self.reason_to_skip(job) if self.plan.dropped and result.status == "interrupted" else None
        return replace(result, status="skipped", cause=skipped) if skipped else result
