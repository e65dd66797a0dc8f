"""A trainer that takes turns with others to have its phases timed, and the workloads that all of them are given.

A workload is the task's own problems, or random prompts of a fixed shape.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from random import Random

import torch

from ablation.bench.settings import StepShape
from ablation.config import RunConfig
from ablation.config.options import UniformOption
from ablation.errors import require
from ablation.model.device import prepare_process
from ablation.model.policy import Policy, load_policy
from ablation.model.stops import StopRule
from ablation.records import Completion, Group, Problem, Tokens
from ablation.sampling.uniform import UniformSampler
from ablation.stats.seeds import stream_seed
from ablation.tasks.levels import of_levels
from ablation.tasks.prompts import encode_prompt
from ablation.training.trainer import Sampled, Score, StepWork, build_optimizer, build_trainer


def for_timing(config: RunConfig) -> RunConfig:
    """`config` on one device, with weights that never move."""
    config = config.for_training()
    return replace(
        config, optimizer=replace(config.optimizer, lr=0.0), runtime=replace(config.runtime, devices=1, nodes=1)
    )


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
        trainer = self.config.trainer
        # Nothing on a CPU depends on the shapes, and a whole step can take minutes there.
        config = replace(
            self.config,
            decoding=replace(self.config.decoding, max_tokens=2),
            sampling=replace(self.config.sampling, prompts_per_step=1, group_size=2),
            objective=replace(self.config.objective, minibatches=1),
            trainer=replace(trainer, options={}) if trainer.is_shipped else trainer,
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


def load_contender(config: RunConfig, prompt_tokens: int, endless: bool = False) -> Contender:
    """With a model of its own, for a process of its own."""
    prepare_process(config.runtime)
    policy = load_policy(config.model, config.runtime, config.seed)
    if endless:
        never_stop(policy)
    return Contender(config, policy, build_optimizer(config.optimizer, policy), prompt_tokens)


def never_stop(policy: Policy) -> None:
    """Nothing then ends its completions, so every engine makes `decoding.max_tokens` tokens a row."""
    vars(policy).update(stop_tokens=lambda decoding: frozenset(), stop_rule=lambda decoding: StopRule(frozenset()))


def _move_moments(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                state[key] = value.to(device)


@dataclass(frozen=True)
class Workload:
    """The prompts of one repeat. Without problems, contrast is forced on every `contrast_every`-th group."""

    prompts: tuple[Tokens, ...]
    seed: int
    problems: tuple[Problem, ...] = ()
    contrast_every: int = 1


def draw_task(config: RunConfig, policy: Policy, problems: Sequence[Problem], repeats: int) -> list[Workload]:
    """The first steps' problems, as the uniform sampler would draw them."""
    sampler = UniformSampler(of_levels(problems, config.sampling.levels), config.sampling, config.seed)
    steps = [tuple(sampler.draw(config.sampling.prompts_per_step)) for _ in range(repeats)]
    return [
        Workload(tuple(encode_prompt(policy.tokenizer, problem) for problem in step), _seed(config, repeat), step)
        for repeat, step in enumerate(steps)
    ]


def draw_shape(config: RunConfig, policy: Policy, shape: StepShape, repeats: int) -> list[Workload]:
    """Prompts of random tokens. They share no template, so there is less to reuse than in a real task."""
    length, limit = (
        shape.prompt_tokens + shape.new_tokens,
        getattr(policy.architecture, "max_position_embeddings", None),
    )
    require(not limit or length <= limit, f"A row of {length} tokens is too long for this model. Set bench.shapes.")
    seeds = [_seed(config, repeat) for repeat in range(repeats)]
    count = config.sampling.prompts_per_step
    return [
        Workload(random_rows(policy, count, shape.prompt_tokens, seed), seed, contrast_every=shape.contrast_every)
        for seed in seeds
    ]


def longest_prompt(workloads: Sequence[Workload]) -> int:
    return max(len(prompt) for workload in workloads for prompt in workload.prompts)


def random_rows(policy: Policy, count: int, length: int, seed: int) -> tuple[Tokens, ...]:
    random, known = Random(seed), range(min(len(policy.tokenizer), policy.architecture.vocab_size))
    return tuple(tuple(random.choices(known, k=length)) for _ in range(count))


def forced(workload: Workload, index: int, completions: Sequence[Completion]) -> Group:
    """In a group that is to have contrast, every other completion is right. In the others, none is."""
    contrast = index % workload.contrast_every == 0
    rewards = tuple(float(contrast and row % 2 == 0) for row in range(len(completions)))
    return Group(Problem(id="", prompt="", answer=""), workload.prompts[index], tuple(completions), rewards)


def _seed(config: RunConfig, repeat: int) -> int:
    return stream_seed(config.seed, "timing", repeat)
