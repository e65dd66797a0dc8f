"""A trainer that takes turns with others, to have its phases timed on given prompts and batches."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import torch

from ablation.bench.workload import Workload, forced
from ablation.config import RunConfig
from ablation.config.options import UniformOption
from ablation.model.policy import Policy
from ablation.records import Completion, Group, Tokens
from ablation.training.trainer import Sampled, Score, StepWork, build_trainer


class Contender:
    """Give it an optimizer with lr 0: a step then costs what it always does, and leaves the weights as they were."""

    def __init__(self, config: RunConfig, policy: Policy, optimizer: torch.optim.Optimizer, prompt_tokens: int) -> None:
        """`prompt_tokens` is the length of a long prompt."""
        self.config, self.policy, self.optimizer = config, policy, optimizer
        # It is handed its prompts, so it gets a sampler that needs no problems.
        sampling = config.sampling.using(UniformOption)
        self._trainer = build_trainer(replace(config, sampling=sampling), policy, [], optimizer)
        self._trainer.prepare(prompt_tokens)

    def sample(self, prompts: Sequence[Tokens], seed: int) -> tuple[float, Sampled]:
        """The seconds of a rollout, weight sync included, and each prompt's completions."""
        self.policy.version += 1  # in training, each rollout follows an update
        return self._trainer.sample(prompts, seed)

    def learn(self, groups: Sequence[Group]) -> float:
        """The seconds of an update, optimizer steps included."""
        return self._trainer.timed_learn(groups)

    def step(self, prompts: Sequence[Tokens], score: Score, seed: int) -> StepWork:
        self.policy.version += 1
        return self._trainer.step(prompts, score, seed)

    def close(self) -> None:
        self._trainer.close()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Contenders share a GPU, so each holds its optimizer's state there, and spare memory, only in its turn.

        All of them then start from an empty allocator, as TRL does in any case.
        """
        if self.policy.device.type != "cuda":
            yield
            return
        _move_moments(self.optimizer, self.policy.device)
        try:
            yield
        finally:
            _move_moments(self.optimizer, torch.device("cpu"))
            torch.cuda.empty_cache()

    def warm_up(self, prompts: Sequence[Tokens], rollout: bool, update: bool) -> None:
        """Pay for imports, compilation and the optimizer's state before the clock runs."""
        if self.policy.device.type != "cpu" or self.config.vllm:
            self._rehearse(prompts, rollout, update)
            return
        # Nothing on a CPU depends on the shapes, and a whole step can take minutes there.
        config = replace(
            self.config,
            decoding=replace(self.config.decoding, max_tokens=2),
            sampling=replace(self.config.sampling, prompts_per_step=1, group_size=2),
            objective=replace(self.config.objective, minibatches=1),
            trainer=replace(self.config.trainer, options={})
            if self.config.trainer.option.has_own_parts
            else self.config.trainer,
        )
        with closing(Contender(config, self.policy, self.optimizer, 2)) as miniature:
            miniature._rehearse([prompts[0][:2]], rollout, update)

    def _rehearse(self, prompts: Sequence[Tokens], rollout: bool, update: bool) -> None:
        if rollout:
            self.sample(prompts, 0)
        if update:
            rows = [
                Completion(prompts[0][:1] * self.config.decoding.max_tokens, False)
            ] * self.config.sampling.group_size
            self.learn([forced(Workload(tuple(prompts), 0), index, rows) for index in range(len(prompts))])


def _move_moments(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                state[key] = value.to(device)


def for_timing(config: RunConfig) -> RunConfig:
    """`config` on one device, with weights that never move."""
    config = config.for_training()
    return replace(
        config, optimizer=replace(config.optimizer, lr=0.0), runtime=replace(config.runtime, devices=1, nodes=1)
    )
