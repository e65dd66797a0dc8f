"""Scores a policy on the dev split, or on the held-out split and the suites. Nothing else reads held-out items.

Every arm is evaluated alike: by the same engine whatever it trained with, and on a random stream of its own.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from ablation.config import RunConfig
from ablation.model.device import now
from ablation.model.policy import Policy
from ablation.records import Evaluation, Example, ItemOutcome, Problem, Split
from ablation.rewards.grader import Judge
from ablation.rollout.evaluating import evaluation_engine
from ablation.seeds import stream_seed
from ablation.tasks.held_out import read_held_out, read_suite
from ablation.tasks.prompts import encode_prompt
from ablation.tasks.store import read_dev

_EXAMPLES = 5


def evaluate(config: RunConfig, policy: Policy, data: Path, split: Split) -> Evaluation:
    # Arms share the stream of their seed, which pairs their noise; seeds stay independent of each other.
    stream = config.eval.seed, "evaluation", config.seed
    with closing(Judge(config, policy)) as judge:
        primary = _evaluate(config, policy, judge, _problems(config, data, split), stream_seed(*stream))
        suites = {
            name: _evaluate(
                config, policy, judge, read_suite(data, name)[: config.eval.items], stream_seed(*stream, name)
            )
            for name in (config.task.named_suites if split == "held_out" else ())
        }
    seconds = primary.seconds + sum(suite.seconds for suite in suites.values())
    return replace(primary, suites=suites, seconds=seconds, graded_scores=judge.scorer.graded_scores)


def evaluate_mark(config: RunConfig, policy: Policy, data: Path, split: Split, mark: int) -> list[float]:
    """Each item's success at one of the curve's marks. Few samples do, since runs differ far more than samples."""
    problems, engine = _problems(config, data, split), evaluation_engine(config, policy)
    prompts = [encode_prompt(policy.tokenizer, problem) for problem in problems]
    seed = stream_seed(config.eval.seed, "curve", config.seed, mark)
    if config.eval.samples:
        groups = engine.sample(prompts, config.eval.curve_samples, seed)
    else:
        groups = engine.sample_with_greedy(prompts, 0, seed)
    with closing(Judge(config, policy)) as judge:
        judged = [judge.answers(*pair) for pair in zip(problems, groups, strict=True)]
    return [fmean(answer.outcome == "right" for answer in answers) for answers in judged]


def _problems(config: RunConfig, data: Path, split: Split) -> list[Problem]:
    return read_dev(data)[: config.eval.dev_items] if split == "dev" else read_held_out(data)[: config.eval.items]


def _evaluate(config: RunConfig, policy: Policy, judge: Judge, problems: Sequence[Problem], seed: int) -> Evaluation:
    start = now(policy.device)
    prompts = [encode_prompt(policy.tokenizer, problem) for problem in problems]
    groups = evaluation_engine(config, policy).sample_with_greedy(prompts, config.eval.samples, seed)
    items: list[ItemOutcome] = []
    examples: list[Example] = []
    counts: Counter[str] = Counter()
    for problem, prompt, completions in zip(problems, prompts, groups, strict=True):
        answers = judge.answers(problem, completions)
        *sampled, greedy = (answer.outcome == "right" for answer in answers)
        *lengths, greedy_length = (len(completion.tokens) for completion in completions)
        known = problem.id, problem.difficulty
        items.append(ItemOutcome(*known, tuple(sampled), greedy, problem.family, tuple(lengths), greedy_length))
        counts.update(answer.outcome for answer in answers[:-1] or answers)
        if len(examples) < _EXAMPLES:
            shown = policy.decode(prompt), answers[-1].text
            examples.append(Example(*shown, problem.answer, greedy, completions[-1].truncated))
    return Evaluation(tuple(items), dict(counts), tuple(examples), now(policy.device) - start)
