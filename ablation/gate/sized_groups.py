"""Prompts and groups at the run's sizes, for the gates of updates, trainers and engines."""

from collections.abc import Sequence
from heapq import nlargest
from pathlib import Path
from random import Random

from ablation.gate.miniature import STOP
from ablation.gate.sizes import Sizes, spread_ids
from ablation.model.policy import Policy
from ablation.records import Completion, Group, Problem, Tokens
from ablation.tasks.prompts import encode_prompt
from ablation.tasks.store import read_train

_MEASURED_PROMPTS = 256  # those with the most characters
_REAL_PROMPT_TOKENS = 256  # the rest of a longer prompt is left to the miniature
_SHORT_PROMPT = 6
_ROW_OF_MANY = 48
_NO_PROBLEM = Problem("", "", "")


def longest_prompt(policy: Policy, data: Path) -> Tokens:
    problems = nlargest(_MEASURED_PROMPTS, read_train(data), key=lambda problem: len(str(problem.prompt)))
    return max((encode_prompt(policy.tokenizer, problem) for problem in problems), key=len)


def ids_from_everywhere(policy: Policy, count: int) -> Tokens:
    """Of the tokens that the tokenizer knows, since engines refuse others."""
    return tuple(spread_ids(min(len(policy.tokenizer), policy.architecture.vocab_size), count).tolist())


def whole_vocabulary(policy: Policy, prompt: Tokens, max_tokens: int) -> list[Group]:
    """For the real model: a real prompt, and completions with ids from all of the vocabulary."""
    length = max(2, min(8, max_tokens))  # rows of a stop token alone would be equal, and have no gradient
    ids = ids_from_everywhere(policy, 2 * length)
    completions = Completion(ids[:length], truncated=False), Completion(ids[length:], truncated=False)
    return [Group(_NO_PROBLEM, prompt[-_REAL_PROMPT_TOKENS:], completions, (1.0, 0.0))]


class RandomRows:
    """For the miniature."""

    def __init__(self, policy: Policy, sizes: Sizes, prompt_tokens: int) -> None:
        self._random, self._sizes, self._prompt_tokens = Random(0), sizes, prompt_tokens
        self._ids = range(STOP + 1, policy.architecture.vocab_size)
        # A model with a table of positions has no room for a longer row, in a run or here.
        self._room = getattr(policy.architecture, "max_position_embeddings", None) or prompt_tokens + sizes.max_tokens

    def long_prompts(self) -> list[Tokens]:
        """The longest, and one that shares its first half."""
        prompt = self._tokens(max(1, min(self._prompt_tokens, self._room - self._sizes.max_tokens)))
        return [prompt, prompt[: len(prompt) // 2] + self._tokens(1)]

    def short_prompts(self, count: int) -> list[Tokens]:
        return [self._tokens(self._random.randint(1, min(_SHORT_PROMPT, self._prompt_tokens))) for _ in range(count)]

    def longest(self) -> list[Group]:
        """No row is short, since its few tokens could outweigh a fault at the end of a long one."""
        most = self._sizes.max_tokens
        return [self._group(prompt, (most, (3 * most + 3) // 4)) for prompt in self.long_prompts()]

    def many(self) -> list[Group]:
        size, rows = self._sizes.group_size, self._sizes.many_rows(_ROW_OF_MANY)
        least = self._sizes.tokens // rows + 1
        lengths = [least + row % 3 for row in range(size)]
        return [self._group(prompt, lengths) for prompt in self.short_prompts(rows // size)]

    def _group(self, prompt: Tokens, lengths: Sequence[int]) -> Group:
        """Its rows part ways at different depths, and all but the last end on the stop token."""
        start, completions = self._tokens(max(lengths)), []
        for row, length in enumerate(lengths, 1):
            shared, truncated = start[: self._random.randrange(length) // 2], row == len(lengths)
            last = self._tokens(1) if truncated else (STOP,)
            completions.append(Completion(shared + self._tokens(length - len(shared) - 1) + last, truncated))
        return Group(_NO_PROBLEM, prompt, tuple(completions), tuple(self._random.random() for _ in lengths))

    def _tokens(self, count: int) -> Tokens:
        return tuple(self._random.choices(self._ids, k=count))
