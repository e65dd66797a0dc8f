"""Takes real training steps at several group sizes, with a learning rate of 0 so that all see the same model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from torch import Tensor

from ablation.config import RunConfig
from ablation.contrast import Trial
from ablation.errors import require
from ablation.model.device import now, prepare_process
from ablation.model.policy import load_policy
from ablation.records import Group, Problem
from ablation.sampling.uniform import UniformSampler
from ablation.training.batch import Batch
from ablation.training.native import NativeTrainer


def measure_contrast(
    config: RunConfig, train: Sequence[Problem], sizes: Sequence[int], count: int, tell: Callable[[str], None]
) -> list[Trial]:
    """One group of each size on each of `count` training problems. Sizes take turns, so drift hits all alike."""
    prepare_process(config.runtime)
    policy = load_policy(config.model, config.runtime, config.seed)
    problems = UniformSampler(train, config.sampling, config.seed).draw(min(count, len(train)))
    per_step = config.sampling.prompts_per_step
    groups: dict[int, list[Group]] = {size: [] for size in sizes}
    seconds: dict[int, dict[str, float]] = {size: defaultdict(float) for size in sizes}
    with closing(NativeTrainer(replace(config, optimizer=replace(config.optimizer, lr=0.0)), policy, train)) as trainer:
        require(
            not trainer.update.kernel.is_interpreted(policy.device),
            f"kernel={config.kernel.name} runs in Triton's interpreter here, so its time means nothing. "
            "Use kernel=fused.",
        )
        stopwatch = _Stopwatch(trainer)
        stopwatch.step(problems[:per_step], min(sizes))  # pays for first calls and for the optimizer's state
        for start in range(0, len(problems), per_step):
            for size in sizes:
                sampled, parts = stopwatch.step(problems[start : start + per_step], size)
                groups[size] += sampled
                for part, spent in parts.items():
                    seconds[size][part] += spent
                tell(f"G = {size}: {len(groups[size])} of {len(problems)} problems")
    return [Trial(size, groups[size], dict(seconds[size])) for size in sizes]


class _Stopwatch:
    """Times the parts of a trainer's step where they run, so that they add up to the step."""

    def __init__(self, trainer: NativeTrainer) -> None:
        self._trainer, self._device = trainer, trainer.policy.device
        self._spent: dict[str, float] = defaultdict(float)
        self._hidden = trainer.update.hidden
        vars(trainer.update)["hidden"] = self._hidden_then_head
        vars(trainer.scorer)["score"] = self._timed("verify", trainer.scorer.score)
        vars(trainer.optimizer)["step"] = self._timed("optimizer", trainer.optimizer.step)

    def step(self, problems: Sequence[Problem], group_size: int) -> tuple[list[Group], dict[str, float]]:
        trainer, spent = self._trainer, self._spent
        spent.clear()
        trainer.config = replace(trainer.config, sampling=replace(trainer.config.sampling, group_size=group_size))
        groups = self._timed("collect", trainer.roll_out)(problems)
        self._timed("learn", trainer.learn)(groups)
        return groups, {
            "rollout": spent["collect"] - spent["verify"],
            "verify": spent["verify"],
            "head": spent["head"],
            "backbone": spent["learn"] - spent["head"] - spent["optimizer"],
            "optimizer": spent["optimizer"],
        }

    def _timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start = now(self._device)
            result = function(*arguments)
            self._spent[part] += now(self._device) - start
            return result

        return timed

    def _hidden_then_head(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The head's work lies between the hidden states leaving the backbone and their gradient coming back."""
        hidden, states = self._hidden(batch)
        start = now(self._device)

        def gradient_arrived(_: Tensor) -> None:
            self._spent["head"] += now(self._device) - start

        if hidden.requires_grad:
            hidden.register_hook(gradient_arrived)
        return hidden, states
