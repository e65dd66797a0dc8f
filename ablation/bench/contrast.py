"""Takes real training steps at several group sizes, with a learning rate of 0 so that all see the same model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from math import gcd

from ablation.config import RunConfig
from ablation.errors import require
from ablation.model.device import prepare_process
from ablation.model.policy import load_policy
from ablation.records import Group, Problem
from ablation.sampling.uniform import UniformSampler
from ablation.stats.contrast import SizeResult
from ablation.tasks.levels import of_levels
from ablation.training.native import NativeTrainer


def measure_contrast(
    config: RunConfig, train: Sequence[Problem], sizes: Sequence[int], count: int, tell: Callable[[str], None]
) -> list[SizeResult]:
    """One group of each size on each of `count` training problems. Sizes take turns, so drift hits all alike."""
    prepare_process(config.runtime)
    policy = load_policy(config.model, config.runtime, config.seed)
    train, per_step = of_levels(train, config.sampling.levels), config.sampling.prompts_per_step
    problems = UniformSampler(train, config.sampling, config.seed).draw(min(count, len(train)))
    minibatches = gcd(config.objective.minibatches, len(problems))  # the last step may be a short one
    config = replace(config, objective=replace(config.objective, minibatches=gcd(minibatches, per_step)))
    groups: dict[int, list[Group]] = {size: [] for size in sizes}
    seconds: dict[int, dict[str, float]] = {size: defaultdict(float) for size in sizes}
    with closing(NativeTrainer(replace(config, optimizer=replace(config.optimizer, lr=0.0)), policy, train)) as trainer:
        require(
            not trainer.update.kernel.is_interpreted(policy.device),
            f"kernel={config.kernel.name} runs in Triton's interpreter here, so its time means nothing. "
            "Use kernel=fused.",
        )
        _timed_step(trainer, problems[:per_step], min(sizes))  # pays for first calls and for the optimizer's state
        for start in range(0, len(problems), per_step):
            for size in sizes:
                sampled, parts = _timed_step(trainer, problems[start : start + per_step], size)
                groups[size] += sampled
                for part, spent in parts.items():
                    seconds[size][part] += spent
                tell(f"G = {size}: {len(groups[size])} of {len(problems)} problems")
    return [SizeResult(size, groups[size], dict(seconds[size])) for size in sizes]


def _timed_step(trainer: NativeTrainer, problems: Sequence[Problem], size: int) -> tuple[list[Group], dict[str, float]]:
    """The parts add up to the step."""
    with trainer.stopwatch.running() as spent:
        with trainer.stopwatch.part("collect"):
            groups = trainer.roll_out(problems, size)
        with trainer.stopwatch.part("learn"):
            trainer.learn(groups)
    return groups, {
        "rollout": spent["collect"] - spent["verify"],
        "verify": spent["verify"],
        "head": spent["head"],
        "backbone": spent["learn"] - spent["head"] - spent["optimizer"],
        "optimizer": spent["optimizer"],
    }
