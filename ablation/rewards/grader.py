"""The one place where sampled tokens are read, verified and rewarded: in training, in timings and in evaluation."""

from collections.abc import Sequence
from statistics import fmean

from ablation.config import RunConfig
from ablation.config.reward import BUILT_IN_TERMS
from ablation.model.policy import Policy
from ablation.records import Completion, Group, Problem, Tokens
from ablation.rewards.own_terms import OwnTerm
from ablation.rewards.terms import Answer, Round, Term, built_in_terms
from ablation.tasks.scoring import Scorer

_TRIAL_PROBLEMS = 2


class Judge:
    """The verifier alone, which is all that an evaluation uses."""

    def __init__(self, config: RunConfig, policy: Policy, training: bool = False) -> None:
        self._policy, self.scorer = policy, Scorer(config.verifier, config.seed, training)

    def answers(self, problem: Problem, completions: Sequence[Completion]) -> list[Answer]:
        texts = [self._policy.decode(completion.tokens) for completion in completions]
        finished = [None if row.truncated else text for row, text in zip(completions, texts, strict=True)]
        scores, outcomes = self.scorer.score(problem, finished)
        return [Answer(problem, *each) for each in zip(completions, texts, scores, outcomes, strict=True)]

    def close(self) -> None:
        self.scorer.close()


class Grader(Judge):
    def __init__(self, config: RunConfig, policy: Policy, problems: Sequence[Problem]) -> None:
        """Each function of the user's is tried on the first of `problems`, so that a faulty one costs no training."""
        weights, built_in = {name: getattr(config.reward, name) for name in BUILT_IN_TERMS}, built_in_terms(config)
        self._terms: dict[str, tuple[Term, float]] = {
            name: (built_in[name], weight) for name, weight in weights.items() if weight
        }
        for option, weight in config.reward.own_terms:
            term, name = OwnTerm(option, config), option.name
            if problems:
                term.try_on(_made_up(policy, problems[:_TRIAL_PROBLEMS]))
            while name in self._terms or name in BUILT_IN_TERMS:
                name += "'"
            self._terms[name] = term, weight
        super().__init__(config, policy, training=True)

    def grade(
        self,
        problems: Sequence[Problem],
        prompts: Sequence[Tokens],
        sampled: Sequence[Sequence[Completion]],
        step: int = 0,
    ) -> list[Group]:
        by_group = [self.answers(*pair) for pair in zip(problems, sampled, strict=True)]
        round_ = Round([answer for answers in by_group for answer in answers], step)
        values = {name: iter(term(round_)) for name, (term, _) in self._terms.items() if by_group}
        logged = {name: fmean(numbers) for name, numbers in round_.logged.items()}
        groups = []
        for prompt, answers in zip(prompts, by_group, strict=True):
            terms = {name: tuple(next(own) for _ in answers) for name, own in values.items()}
            groups.append(
                Group(
                    problem=answers[0].problem,
                    prompt=prompt,
                    completions=tuple(answer.completion for answer in answers),
                    rewards=self._rewards(terms),
                    outcomes=tuple(answer.outcome for answer in answers),
                    texts=tuple(answer.text for answer in answers),
                    scores=tuple(answer.score for answer in answers),
                    terms=terms,
                    logged=logged,
                )
            )
        return groups

    def close(self) -> None:
        super().close()
        for term, _ in self._terms.values():
            if isinstance(term, OwnTerm):
                term.close()

    def _rewards(self, terms: dict[str, tuple[float | None, ...]]) -> tuple[float, ...]:
        """As in TRL, a completion that no term applies to gets no advantage."""
        weights = [weight for _, weight in self._terms.values()]
        parts = [
            [weight * value for weight, value in zip(weights, row, strict=True) if value is not None]
            for row in zip(*terms.values(), strict=True)
        ]
        scored = [sum(part) for part in parts if part] or [0.0]
        usual = scored[0] + fmean(reward - scored[0] for reward in scored)  # exact if they are all equal
        return tuple(sum(part) if part else usual for part in parts)


def _made_up(policy: Policy, problems: Sequence[Problem]) -> Round:
    """Each problem's own answer, twice, as a right and as a wrong completion."""
    answers: list[Answer] = []
    for problem in problems:
        text = problem.answer or "0"
        completion = Completion(tuple(policy.tokenizer.encode(text, add_special_tokens=False)), truncated=False)
        answers += Answer(problem, completion, text, 1.0, "right"), Answer(problem, completion, text, 0.0, "wrong")
    return Round(answers, 0)
