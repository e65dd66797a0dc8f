"""One training run in its folder, from the start or from its checkpoint."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from ablation.config import RunConfig
from ablation.model.policy import Policy, load_policy
from ablation.records import CHECKPOINT, STEPS, Clock, DeviceUse, Problem
from ablation.rollout.evaluating import prepare_evaluation
from ablation.storage.files import read_lines, write_text
from ablation.training.checkpoint import load_checkpoint, save_checkpoint
from ablation.training.progress import Expected, Observer, Progress, Schedule, thin_samples
from ablation.training.ranks import Ranks
from ablation.training.trackers import Mirror
from ablation.training.trainer import build_trainer


def load_run_policy(config: RunConfig) -> Policy:
    """The model as a run holds it, which under sharding takes all of the run's ranks."""
    if not config.runtime.is_sharded:
        return load_policy(config.model, config.runtime, config.seed)
    from ablation.training.sharded.policy import load_sharded

    return load_sharded(config.model, config.runtime, config.seed)


def train(
    config: RunConfig,
    policy: Policy,
    problems: Sequence[Problem],
    folder: Path,
    clock: Clock,
    dev_success: Callable[[], float] | None = None,
    expected: Expected | None = None,
    observer: Observer | None = None,
    device_use: Callable[[], DeviceUse] | None = None,
) -> int:
    """Train the base model in `policy` until the allowance or `budget.steps` is used. Returns the steps taken.

    Every rank calls `dev_success`, and tells its own `observer`.
    """
    checkpoint = folder / CHECKPOINT
    prepare_evaluation(config, policy)
    # The trainer comes before the checkpoint, because it copies its reference model from the base weights.
    with closing(build_trainer(config, policy, problems)) as trainer, ExitStack() as cleanup:
        step = load_checkpoint(checkpoint, trainer) if checkpoint.exists() else 0
        mirror = None
        if Ranks.current().is_main:
            # Steps after the checkpoint are about to be taken again.
            kept = [line for line in read_lines(folder / STEPS) if line["step"] <= step]
            write_text(folder / STEPS, "".join(json.dumps(line) + "\n" for line in kept))
            thin_samples(folder, step)
            mirror = cleanup.enter_context(closing(Mirror(config, folder))).log
        if observer:
            observer.start(step, trainer.optimizer)

        def save(step: int) -> None:
            save_checkpoint(checkpoint, trainer, step, clock.spent())

        watchers = dev_success, mirror, observer, device_use
        schedule = Schedule(config, trainer.optimizer)
        progress = Progress(config, folder, clock, save, expected or Expected(), step, *watchers, schedule)
        trainer.train(progress)
        trainer.optimizer.state.clear()  # evaluation gets the memory
    return progress.step


def save_model(policy: Policy, folder: Path) -> None:
    """Every rank calls it. It writes what `from_pretrained` loads."""
    if policy.is_sharded or Ranks.current().is_main:
        policy.save(folder)
