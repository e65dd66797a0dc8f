"""What a timed step works on: the task's own problems, or random prompts of a fixed shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from ablation.bench.settings import StepShape
from ablation.config import DecodingConfig, RunConfig
from ablation.errors import require
from ablation.model.policy import Policy
from ablation.model.stops import StopRule
from ablation.records import Completion, Group, Problem, Tokens
from ablation.rewards.grader import Grader
from ablation.sampling.uniform import UniformSampler
from ablation.stats.seeds import stream_seed
from ablation.tasks.levels import of_levels
from ablation.tasks.prompts import encode_prompt


@dataclass(frozen=True)
class Workload:
    """The prompts of one repeat. Without problems, contrast is forced on every `contrast_every`-th group."""

    prompts: tuple[Tokens, ...]
    seed: int
    problems: tuple[Problem, ...] = ()
    contrast_every: int = 1


class EndlessPolicy(Policy):
    """Nothing stops its completions, so every engine makes `decoding.max_tokens` tokens a row."""

    def stop_tokens(self, decoding: DecodingConfig) -> frozenset[int]:
        return frozenset()

    def stop_rule(self, decoding: DecodingConfig) -> StopRule:
        return StopRule(frozenset())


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


def random_rows(policy: Policy, count: int, length: int, seed: int) -> tuple[Tokens, ...]:
    random, known = Random(seed), range(min(len(policy.tokenizer), policy.architecture.vocab_size))
    return tuple(tuple(random.choices(known, k=length)) for _ in range(count))


def forced(workload: Workload, index: int, completions: Sequence[Completion]) -> Group:
    """In a group that is to have contrast, every other completion is right. In the others, none is."""
    contrast = index % workload.contrast_every == 0
    rewards = tuple(float(contrast and row % 2 == 0) for row in range(len(completions)))
    return Group(Problem(id="", prompt="", answer=""), workload.prompts[index], tuple(completions), rewards)


def verified(grader: Grader, workload: Workload, index: int, completions: Sequence[Completion]) -> Group:
    return grader.grade([workload.problems[index]], [workload.prompts[index]], [completions])[0]


def _seed(config: RunConfig, repeat: int) -> int:
    return stream_seed(config.seed, "timing", repeat)
