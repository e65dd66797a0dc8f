"""Decoding that computes each distinct prefix once, for a device that is limited by arithmetic.

The samples of a prompt travel as one branch until they draw different tokens, when the branch forks. Finished samples
leave, and waiting prompts take their place.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ablation.config import DecodingConfig
from ablation.model.attention import own_attention
from ablation.model.layers import decoding_layer, decoding_layers
from ablation.model.policy import Policy
from ablation.model.prefix_tree import PrefixTree, cached_values, tree_hidden, uploaded
from ablation.model.stops import START, STOPPED, StopRule
from ablation.records import Completion, Tokens
from ablation.rollout.draw import draw, prompt_uniforms
from ablation.rollout.group_cache import GroupCache
from ablation.rollout.slot_cache import SlotCache
from ablation_kernels import Head

# Of the keys and values that the rows' prompts have in a layer. Reading fewer costs less than arranging to share them.
_WORTH_SHARING = 2**17

_Cache = GroupCache | SlotCache


@dataclass(slots=True)
class _Branch:
    """The samples of one prompt that have drawn the same tokens so far."""

    prompt: int
    samples: list[int]
    uniforms: np.ndarray  # [max_tokens, samples of the prompt]
    position: int  # of its newest token
    slot: int
    drawn: list[tuple[int, float, float]]  # each token, with its log-prob and the entropy that it was drawn at
    stop_state: int = START

    def fork(self, samples: list[int]) -> "_Branch":
        return _Branch(self.prompt, samples, self.uniforms, self.position, self.slot, [*self.drawn], self.stop_state)

    def completion(self) -> Completion:
        tokens, logprobs, entropies = zip(*self.drawn, strict=True)
        return Completion(tokens, self.stop_state != STOPPED, logprobs, entropies)


class Branching:
    def __init__(self, policy: Policy, head: Head, decoding: DecodingConfig, stops: StopRule) -> None:
        self.policy, self._head, self.decoding, self._stops = policy, head, decoding, stops
        self._device = policy.device

    def generate(
        self, prompts: Sequence[Tokens], samples: int, seed: int, greedy: bool, rows: int
    ) -> list[list[Completion]]:
        """At most `rows` samples are decoded at once. With `greedy`, each prompt's last sample is."""
        policy, max_tokens = self.policy, self.decoding.max_tokens
        length = max(map(len, prompts)) + max_tokens
        cache = self._cache(rows, length - max_tokens)
        passes = max_tokens * -(-len(prompts) * samples // rows)
        waiting = deque(sorted(range(len(prompts)), key=prompts.__getitem__))
        finished: list[dict[int, Completion]] = [{} for _ in prompts]
        branches: list[_Branch] = []

        def start(prompt: int, slot: int) -> _Branch:
            uniforms = prompt_uniforms(seed, prompt, max_tokens, samples, greedy)
            return _Branch(prompt, list(range(samples)), uniforms, len(prompts[prompt]) - 1, slot, [])

        with (
            torch.inference_mode(),
            policy.autocast(),
            own_attention(policy),
            decoding_layers(policy, passes, rows, length),
        ):
            project = decoding_layer(policy, self._head.weight, self._head.bias, passes, rows)
            while waiting or branches:
                hidden = [self._decode(branches, cache)] if branches else []
                room = min(len(waiting), (rows - sum(len(branch.samples) for branch in branches)) // samples)
                # A prefill reads all the weights once more, so wait until several prompts can share it.
                if room and (room == len(waiting) or room * samples * 4 >= rows):
                    new = [start(waiting.popleft(), len(branches) + index) for index in range(room)]
                    hidden.append(self._prefill([prompts[branch.prompt] for branch in new], len(branches), cache))
                    branches += new
                branches = self._advance(branches, self._head.transform(project(torch.cat(hidden))), finished)
                _seat(branches, cache)
        return [[group[sample] for sample in range(samples)] for group in finished]

    def _cache(self, rows: int, longest_prompt: int) -> _Cache:
        policy, max_tokens = self.policy, self.decoding.max_tokens
        layer_values = cached_values(policy) / getattr(policy.architecture, "num_hidden_layers", 1)
        is_worth_sharing = rows * longest_prompt * layer_values >= _WORTH_SHARING
        if is_worth_sharing and self._device.type == "cpu" and policy.precision == torch.float32:
            return GroupCache(rows, max_tokens)
        return SlotCache(rows, longest_prompt + max_tokens, self._device)

    def _prefill(self, prompts: list[Tokens], first_slot: int, cache: _Cache) -> Tensor:
        tree = PrefixTree(prompts)
        ends = uploaded(np.array([path[-1] for path in tree.paths]), self._device)
        return tree_hidden(self.policy, tree, cache.prefill(tree, first_slot), ends)

    def _decode(self, branches: list[_Branch], cache: _Cache) -> Tensor:
        tokens, positions = [branch.drawn[-1][0] for branch in branches], [branch.position for branch in branches]
        inputs, at = uploaded(np.array([tokens, positions])[:, :, None], self._device).unbind()
        return self.policy.hidden(inputs, position_ids=at, attention=cache.decode(positions)).squeeze(1)

    def _advance(self, branches: list[_Branch], logits: Tensor, finished: list[dict[int, Completion]]) -> list[_Branch]:
        """Draw a token for every sample. Returns the branches that go on, each still naming its parent's slot."""
        uniforms = np.zeros((len(branches), max([len(branch.samples) for branch in branches])))
        for row, branch in enumerate(branches):
            for column, sample in enumerate(branch.samples):  # ten times as fast as indexing by a short list
                uniforms[row, column] = branch.uniforms[len(branch.drawn), sample]
        drawn = draw(logits, torch.from_numpy(uniforms).to(logits.device), self.decoding)
        live = []
        for branch, tokens, logprobs, (entropy,) in zip(branches, *(each.tolist() for each in drawn), strict=True):
            for child, column in _parted(branch, tokens):
                child.position += 1
                child.drawn.append((tokens[column], logprobs[column], entropy))
                child.stop_state = self._stops.step(child.stop_state, tokens[column])
                if child.stop_state == STOPPED or len(child.drawn) == self.decoding.max_tokens:
                    finished[child.prompt].update(dict.fromkeys(child.samples, child.completion()))
                else:
                    live.append(child)
        return live


def _parted(branch: _Branch, tokens: list[int]) -> list[tuple[_Branch, int]]:
    """A branch for each token that its samples drew, with a place of that token in `tokens`."""
    own = tokens[: len(branch.samples)]
    if own.count(own[0]) == len(own):
        return [(branch, 0)]
    ways = defaultdict(list)
    for sample, token in zip(branch.samples, own, strict=True):
        ways[token].append(sample)
    return [(branch.fork(samples), own.index(token)) for token, samples in ways.items()]


def _seat(branches: list[_Branch], cache: _Cache) -> None:
    """Give each branch a slot of its own among the first ones, moving as few as possible, and sort them by slot."""
    if [branch.slot for branch in branches] == list(range(len(branches))):
        return
    staying: dict[int, _Branch] = {}
    for branch in branches:
        if branch.slot < len(branches):
            staying.setdefault(branch.slot, branch)
    moving = [branch for branch in branches if staying.get(branch.slot) is not branch]
    free = [slot for slot in range(len(branches)) if slot not in staying]
    moves = {}
    for branch, slot in zip(moving, free, strict=True):
        moves[slot], branch.slot = branch.slot, slot
    cache.copy(moves, max((branch.position for branch in moving), default=0))
    branches.sort(key=lambda branch: branch.slot)
