"""Tries a reward on a right and a wrong completion, without a model."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from ablation.config import RunConfig
from ablation.errors import require
from ablation.records import Problem
from ablation.rewards.made_up import WAYS, Encode, made_up, references
from ablation.rewards.reward import Reward
from ablation.rewards.terms import Answer, Round
from ablation.tasks.levels import of_levels
from ablation.tasks.scoring import Scorer

_OTHER_ROWS = 10


@dataclass(frozen=True)
class TriedReward:
    """There is no right completion if the verifier accepts no statement of the reference, as with Countdown's."""

    problem: Problem
    answers: tuple[Answer, ...]  # the right one, if any, and then the wrong one
    weights: dict[str, float]
    values: dict[str, tuple[float | None, ...]]  # of each term that is no coin flip


def try_reward(config: RunConfig, train: Sequence[Problem], encode: Encode) -> TriedReward:
    """Raises UsageError if a term cannot be trained on."""
    problems, limit = of_levels(train, config.sampling.levels), config.for_training().decoding.max_tokens
    problem = problems[0]
    with (
        closing(Reward(config, problems, encode)) as reward,
        closing(Scorer(config.verifier, config.seed, training=False)) as scorer,
    ):

        def judged(text: str) -> Answer:
            (score,), (outcome,) = scorer.score(problem, [text])
            return made_up(problem, text, lambda text: encode(text)[:limit], score, outcome)

        if config.reward.format and config.reward.format_pattern is None:
            require(
                judged("").outcome not in ("right", "wrong"),
                f"The verifier {config.verifier.target} does not report that an empty completion has no answer, so "
                "reward.format would pay every completion. Give reward.format_pattern, or return a Verdict.",
            )
        reward.values(Round(references(problems, encode), 0))
        flipped = {"random"} if config.verifier.random_reward is None else {"random", "correct"}
        tried = []
        for answers in _pairs(problems, judged):
            values = reward.values(Round(answers, 0))
            shown = {name: tuple(own) for name, own in values.items() if name not in flipped}
            tried.append(TriedReward(problem, answers, reward.weights, shown))
    # The terms may ask for another way than the verifier's first, such as a think block.
    return max(tried, key=lambda each: sum(each.weights[name] * (own[0] or 0) for name, own in each.values.items()))


def _pairs(problems: Sequence[Problem], judged: Callable[[str], Answer]) -> list[tuple[Answer, ...]]:
    """A right and a wrong completion for each way in which the verifier accepts the reference."""
    reference = problems[0].answer
    stated = {way: judged(reference.join(way)) for way in WAYS if reference}
    right = {way: answer for way, answer in stated.items() if answer.outcome == "right"}
    way = next(iter(right), WAYS[0])
    others = [each.answer for each in problems[:_OTHER_ROWS] if right and each.answer not in ("", reference)]
    other = next((each for each in (*others, "0") if judged(each.join(way)).outcome != "right"), "1")
    return [(answer, judged(other.join(way))) for way, answer in right.items()] or [(judged(other.join(way)),)]
