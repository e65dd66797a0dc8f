"""Scores a policy on the dev or the held-out split. Nothing else reads held-out items.

Every arm is evaluated alike: by the same engine whatever it trained with, and on a random stream of its own.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean

from ablation.config import RunConfig
from ablation.errors import UsageError
from ablation.model.device import now
from ablation.model.policy import Policy
from ablation.records import Completion, Evaluation, Example, ItemOutcome, Problem, Split
from ablation.rollout.forked import ForkedRollout
from ablation.rollout.generate import TransformersRollout
from ablation.seeds import stream_seed
from ablation.tasks.held_out import read_held_out
from ablation.tasks.prompts import encode_prompt
from ablation.tasks.scoring import Scorer
from ablation.tasks.store import read_dev

_EXAMPLES = 5


def evaluate(config: RunConfig, policy: Policy, data: Path, split: Split) -> Evaluation:
    return _evaluate(config, policy, _problems(config, data, split))


def evaluate_mark(config: RunConfig, policy: Policy, data: Path, split: Split, mark: int) -> list[float]:
    """Each item's success at one of the curve's marks. Few samples do, since runs differ far more than samples."""
    problems = _problems(config, data, split)
    prompts = [encode_prompt(policy.tokenizer, problem) for problem in problems]
    seed = stream_seed(config.eval.seed, "curve", config.seed, mark)
    groups = _engine(config, policy).sample(prompts, config.eval.curve_samples, seed)
    with closing(Scorer(config.verifier, seed, training=False)) as scorer:
        outcomes = [_outcomes(scorer, policy, *pair) for pair in zip(problems, groups, strict=True)]
    return [fmean(outcome == "right" for outcome in item) for item in outcomes]


def _problems(config: RunConfig, data: Path, split: Split) -> list[Problem]:
    return read_dev(data)[: config.eval.dev_items] if split == "dev" else read_held_out(data)[: config.eval.items]


def _outcomes(scorer: Scorer, policy: Policy, problem: Problem, completions: Sequence[Completion]) -> Sequence[str]:
    texts = [None if completion.truncated else policy.decode(completion.tokens) for completion in completions]
    return scorer.score(problem, texts)[1]


def _evaluate(config: RunConfig, policy: Policy, problems: Sequence[Problem]) -> Evaluation:
    start = now(policy.device)
    prompts = [encode_prompt(policy.tokenizer, problem) for problem in problems]
    # Arms share the stream of their seed, which pairs their noise; seeds stay independent of each other.
    seed = stream_seed(config.eval.seed, "evaluation", config.seed)
    groups = _engine(config, policy).sample_with_greedy(prompts, config.eval.samples, seed)
    items: list[ItemOutcome] = []
    examples: list[Example] = []
    counts: Counter[str] = Counter()
    with closing(Scorer(config.verifier, seed, training=False)) as scorer:
        for problem, prompt, completions in zip(problems, prompts, groups, strict=True):
            outcomes = _outcomes(scorer, policy, problem, completions)
            *sampled, greedy = (outcome == "right" for outcome in outcomes)
            items.append(ItemOutcome(problem.id, problem.difficulty, tuple(sampled), greedy, problem.family))
            counts.update(outcomes[:-1])
            if len(examples) < _EXAMPLES:
                shown = policy.decode(prompt), policy.decode(completions[-1].tokens)
                examples.append(Example(*shown, problem.answer, greedy, completions[-1].truncated))
    return Evaluation(tuple(items), dict(counts), tuple(examples), now(policy.device) - start, scorer.graded_scores)


def _engine(config: RunConfig, policy: Policy) -> ForkedRollout | TransformersRollout:
    policy.model.eval()
    try:
        return ForkedRollout(policy, config.decoding, config.eval.seed)
    except UsageError:  # the model is one that the fast engine refuses
        return TransformersRollout(policy, config.decoding, config.eval.seed)
