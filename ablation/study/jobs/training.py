"""The job that trains one run on its allowance, evaluates it, and stores its result."""

import time
import traceback
from dataclasses import replace
from functools import partial
from typing import Any

from ablation import machine
from ablation.config import RunConfig
from ablation.errors import Diverged, UsageError
from ablation.evaluate import evaluate_dev, evaluate_held_out
from ablation.files import write_json
from ablation.model.device import peak_memory_mb, prepare_process
from ablation.model.policy import Policy, load_policy
from ablation.records import CHECKPOINT, Evaluation
from ablation.schema import to_plain
from ablation.study.budget.clock import AllowanceClock
from ablation.study.budget.settlement import settle
from ablation.study.jobs.checks import build_components, describe_hardware, evaluate_base
from ablation.study.record.ledger import Ending, Reservation
from ablation.study.record.plan import SPLITS, Job
from ablation.study.record.results import HELD_OUT, MODEL, RESULT, SETTLEMENT, RunResult
from ablation.study.record.runs import summarise_steps
from ablation.study.record.study import Study
from ablation.tasks.store import read_dev, read_train
from ablation.training.progress import Expected
from ablation.training.ranks import Ranks
from ablation.training.run import save_model, train


def run_job(study: Study, job: Job, reservation: Reservation, launched: float) -> Ending:
    config, folder, data = study.config_of(job), study.job_folder(job), study.folder / SPLITS
    prepare_process(config.runtime)
    ranks = Ranks.current()
    policy = load_policy(config.model, config.runtime, config.seed)
    folder.mkdir(parents=True, exist_ok=True)
    allowance, counted_from = reservation.allowance, launched
    if study.plan.single and not allowance:
        before = time.monotonic()
        allowance = ranks.from_main(_settle_single(study, config, policy, before - launched) if ranks.is_main else 0.0)
        counted_from += time.monotonic() - before
    clock = AllowanceClock(allowance, reservation.kept, reservation.devices, counted_from)
    clock.catch_stop_signals()
    outcome: dict[str, Any] = {"status": "completed"}
    try:
        dev_success = partial(_dev_success, study, config, policy)
        train(config, policy, read_train(data), folder, clock, dev_success, _expected(study.reread_job(job), job))
        used, evaluating = clock.spent(), time.monotonic()
        if ranks.is_main:
            outcome |= _evaluate(study, job, config, policy)
            outcome["evaluation_seconds"] = (time.monotonic() - evaluating) * reservation.devices
    except Diverged as error:
        used = min(clock.spent(), allowance)
        outcome = {"status": "failed", "diverged": True, "cause": f"It diverged: {error}"}
        outcome |= {"traceback": traceback.format_exc()} | _successes("held_out", None, config)
    if not ranks.is_main:
        return Ending(status="completed")
    study = study.reread_job(job)
    earlier = sum(attempt.device_seconds for attempt in study.attempts if attempt.ending)
    result = RunResult(
        stage=job.arm.stage,
        arm=job.arm.name,
        seed=job.seed,
        device_seconds=earlier + (time.monotonic() - launched) * reservation.devices,
        allowance=allowance,
        allowance_used=used,
        peak_memory_mb=peak_memory_mb(policy.device),
        model_revision=policy.revision,
        hardware=describe_hardware(config),
        library_versions=machine.library_versions(),
        hashes=study.plan.hashes,
        config=to_plain(config),
        **outcome,
        **summarise_steps(folder),
    )
    if study.base:
        result = replace(result, **_successes("base_held_out", study.base.evaluation, config))
    write_json(folder / RESULT, result)
    (folder / CHECKPOINT).unlink(missing_ok=True)
    return Ending(status="failed" if result.diverged else "completed", cause=result.cause, traceback=result.traceback)


def _settle_single(study: Study, config: RunConfig, policy: Policy, startup_seconds: float) -> float:
    """A single run evaluates the base model itself, which saves a start-up. Returns its allowance."""
    build_components(study, policy)
    settlement = settle(study, evaluate_base(study, config, policy, startup_seconds))
    if settlement.refusal:
        raise UsageError(settlement.refusal)
    write_json(study.folder / SETTLEMENT, settlement)
    return settlement.allowance


def _expected(study: Study, job: Job) -> Expected:
    config, base = study.plan.config, study.base
    timed = study.timed_steps(job.arm.name if job.arm.stage == 1 else study.winner)
    # Every arm evaluates with one engine, so an arm's own rollouts say nothing of this cost.
    item = base.evaluation.seconds / len(base.evaluation.items) if base else 0.0
    dev_items = len(read_dev(study.folder / SPLITS)[: config.eval.dev_items]) if config.eval.dev_points else 0
    return Expected(step=min(timed, default=0.0) / config.runtime.world_size, dev_evaluation=item * dev_items)


def _dev_success(study: Study, config: RunConfig, policy: Policy) -> float:
    return evaluate_dev(config, policy, study.folder / SPLITS).success(config.study.metric)


def _evaluate(study: Study, job: Job, config: RunConfig, policy: Policy) -> dict[str, Any]:
    if config.runtime.save_model:  # first, so that an evaluation that fails does not cost the weights
        save_model(policy, study.job_folder(job) / MODEL)
    evaluation = evaluate_held_out(config, policy, study.folder / SPLITS)
    write_json(study.job_folder(job) / HELD_OUT, evaluation)
    return _successes("held_out", evaluation, config)


def _successes(prefix: str, evaluation: Evaluation | None, config: RunConfig) -> dict[str, Any]:
    """A run that diverged has no evaluation, and scores 0."""
    metrics = {"success": config.study.metric, "sampled": "sampled", "greedy": "greedy"}
    return {f"{prefix}_{name}": evaluation.success(metric) if evaluation else 0.0 for name, metric in metrics.items()}
