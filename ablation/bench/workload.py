"""What a timed step works on: the task's own problems, or random prompts of a fixed shape."""

from collections.abc import Sequence
from dataclasses import dataclass

from ablation.config import RunConfig
from ablation.model.policy import Policy
from ablation.records import Completion, Group, Problem, Tokens
from ablation.sampling.uniform import UniformSampler
from ablation.seeds import stream_seed
from ablation.tasks.prompts import encode_prompt
from ablation.tasks.scoring import Scorer


@dataclass(frozen=True)
class Workload:
    """The prompts of one repeat. Without problems, contrast is forced on every `contrast_every`-th group."""

    prompts: tuple[Tokens, ...]
    seed: int
    problems: tuple[Problem, ...] = ()
    contrast_every: int = 1


def draw_task(config: RunConfig, policy: Policy, problems: Sequence[Problem], repeats: int) -> list[Workload]:
    """The first steps' problems, as the uniform sampler would draw them."""
    sampler = UniformSampler(problems, config.sampling, config.seed)
    steps = [tuple(sampler.draw(config.sampling.prompts_per_step)) for _ in range(repeats)]
    return [
        Workload(tuple(encode_prompt(policy.tokenizer, problem) for problem in step), _seed(config, repeat), step)
        for repeat, step in enumerate(steps)
    ]


def verified(
    scorer: Scorer, policy: Policy, workload: Workload, index: int, completions: Sequence[Completion]
) -> Group:
    problem = workload.problems[index]
    texts = [None if completion.truncated else policy.decode(completion.tokens) for completion in completions]
    return Group(problem, workload.prompts[index], tuple(completions), *scorer.score(problem, texts))


def _seed(config: RunConfig, repeat: int) -> int:
    return stream_seed(config.seed, "timing", repeat)
