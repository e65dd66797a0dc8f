"""Decoding that computes each distinct prefix once, for a device that is limited by arithmetic.

The samples of a prompt travel as one branch until they draw different tokens, when the branch forks. Finished samples
leave, and waiting prompts take their place.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from ablation.config import DecodingConfig
from ablation.model.attention import Attention, Scoring, as_bias, own_attention
from ablation.model.layers import decoding_layer, decoding_layers
from ablation.model.policy import Policy
from ablation.model.prefix_tree import PrefixTree, TreeAttention, padded, tree_hidden, uploaded
from ablation.model.stops import START, STOPPED, StopRule
from ablation.records import Completion, Tokens
from ablation.rollout.draw import draw, prompt_uniforms
from ablation.rollout.group_cache import GroupCache
from ablation_kernels import Head


class SlotCache:
    """Keys and values in fixed slots, one for each distinct prefix being decoded.

    A token is written in place. A slot is copied only when its samples part ways, or to close the gap that a finished
    one leaves, so that the live slots are always the first ones.
    """

    def __init__(self, slots: int, length: int, device: torch.device) -> None:
        self._slots, self._length, self._device = slots, length, device
        self._layers: list[list[Tensor]] = []  # keys and values, each [slots, kv heads, length, D]

    def prefill(self, tree: PrefixTree, first_slot: int) -> Attention:
        """Attention over a tree of prompts that leaves each prompt in a slot, from `first_slot` on."""
        attend, layers = TreeAttention(tree, self._device), count()
        paths = padded(tree.paths, self._device)

        def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            layer = next(layers)
            if layer == len(self._layers):
                # Zeros, since a masked NaN would still spoil the sum.
                self._layers.append(
                    [new.new_zeros(self._slots, new.shape[1], self._length, new.shape[3]) for new in (key, value)]
                )
            for stored, new in zip(self._layers[layer], (key, value), strict=True):
                stored[first_slot : first_slot + len(paths), :, : paths.shape[1]] = new[0][:, paths].transpose(0, 1)
            return attend(query, key, value, scoring)

        return attention

    def decode(self, positions: list[int]) -> Attention:
        """Attention for one new token in each of the first slots, at these positions."""
        live, length, layers = len(positions), max(positions) + 1, iter(self._layers)
        slots, at = torch.arange(live, device=self._device), torch.tensor(positions, device=self._device)
        distances = (at[:, None] - torch.arange(length, device=self._device))[:, None, None]
        biases: dict[int | None, Tensor] = {}

        def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            keys, values = next(layers)
            keys[slots, :, at], values[slots, :, at] = key[:, :, 0], value[:, :, 0]
            if scoring.window not in biases:
                visible = (distances >= 0) & (distances < (scoring.window or length))
                biases[scoring.window] = as_bias(visible, query.dtype)
            # The query heads that share a key head become more queries of that head.
            query = query.reshape(live, key.shape[1], -1, query.shape[3])
            output = scoring.attend(query, keys[:live, :, :length], values[:live, :, :length], biases[scoring.window])
            return output.reshape(live, 1, -1, output.shape[3])

        return attention

    def copy(self, moves: dict[int, int], length: int) -> None:
        """Fill each slot in `moves` with the first `length` tokens that its source held before any move."""
        if moves:
            targets, sources = torch.tensor(list(moves.items()), device=self._device).T.contiguous()
            for layer in self._layers:
                for stored in layer:
                    filled = stored[:, :, :length]
                    filled.index_copy_(0, targets, filled.index_select(0, sources))


_Cache = GroupCache | SlotCache


@dataclass
class _Branch:
    """The samples of one prompt that have drawn the same tokens so far."""

    prompt: int
    samples: list[int]
    uniforms: np.ndarray  # [max_tokens, samples of the prompt]
    position: int  # of its newest token
    slot: int
    tokens: list[int]
    logprobs: list[float]
    entropies: list[float]
    stop_state: int = START


class Branching:
    def __init__(self, policy: Policy, head: Head, decoding: DecodingConfig, stops: StopRule) -> None:
        self.policy, self._head, self.decoding, self._stops = policy, head, decoding, stops

    def generate(
        self, prompts: Sequence[Tokens], samples: int, seed: int, greedy: bool, rows: int
    ) -> list[list[Completion]]:
        """At most `rows` samples are decoded at once. With `greedy`, each prompt's last sample is."""
        policy, max_tokens = self.policy, self.decoding.max_tokens
        length = max(map(len, prompts)) + max_tokens
        shares_prompts = policy.device.type == "cpu" and policy.precision == torch.float32
        cache: _Cache = GroupCache(rows, max_tokens) if shares_prompts else SlotCache(rows, length, policy.device)
        passes = max_tokens * -(-len(prompts) * samples // rows)
        waiting = deque(sorted(range(len(prompts)), key=prompts.__getitem__))
        finished: list[dict[int, Completion]] = [{} for _ in prompts]
        branches: list[_Branch] = []

        def start(prompt: int, slot: int) -> _Branch:
            uniforms = prompt_uniforms(seed, prompt, max_tokens, samples, greedy)
            return _Branch(prompt, list(range(samples)), uniforms, len(prompts[prompt]) - 1, slot, [], [], [])

        with torch.inference_mode(), policy.autocast(), own_attention(policy), decoding_layers(policy, passes, rows):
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

    def _prefill(self, prompts: list[Tokens], first_slot: int, cache: _Cache) -> Tensor:
        tree = PrefixTree(prompts)
        ends = uploaded(np.array([path[-1] for path in tree.paths]), self.policy.device)
        return tree_hidden(self.policy, tree, cache.prefill(tree, first_slot), ends)

    def _decode(self, branches: list[_Branch], cache: _Cache) -> Tensor:
        tokens, positions = [branch.tokens[-1] for branch in branches], [branch.position for branch in branches]
        inputs = torch.tensor([tokens, positions], device=self.policy.device)[:, :, None]
        return self.policy.hidden(inputs[0], position_ids=inputs[1], attention=cache.decode(positions))[:, 0]

    def _advance(self, branches: list[_Branch], logits: Tensor, finished: list[dict[int, Completion]]) -> list[_Branch]:
        """Draw a token for every sample. Returns the branches that go on, each still naming its parent's slot."""
        uniforms = np.zeros((len(branches), max(len(branch.samples) for branch in branches)))
        for row, branch in zip(uniforms, branches, strict=True):
            row[: len(branch.samples)] = branch.uniforms[len(branch.tokens), branch.samples]
        drawn = draw(logits, torch.from_numpy(uniforms).to(logits.device), self.decoding)
        live = []
        for branch, tokens, logprobs, entropy in zip(branches, *(each.tolist() for each in drawn), strict=True):
            branch.entropies += entropy
            ways = defaultdict(list)
            for sample, token, logprob in zip(branch.samples, tokens, logprobs, strict=False):
                ways[token, logprob].append(sample)
            for (token, logprob), samples in ways.items():
                child = branch
                if len(ways) > 1:
                    child = replace(branch, samples=samples, tokens=[*branch.tokens], logprobs=[*branch.logprobs])
                    child.entropies = [*branch.entropies]
                child.position += 1
                child.tokens.append(token)
                child.logprobs.append(logprob)
                child.stop_state = self._stops.step(child.stop_state, token)
                if child.stop_state == STOPPED or len(child.tokens) == self.decoding.max_tokens:
                    scores = tuple(child.logprobs), tuple(child.entropies)
                    completion = Completion(tuple(child.tokens), child.stop_state != STOPPED, *scores)
                    finished[child.prompt].update(dict.fromkeys(samples, completion))
                else:
                    live.append(child)
        return live


def _seat(branches: list[_Branch], cache: _Cache) -> None:
    """Give each branch a slot of its own among the first ones, moving as few as possible, and sort them by slot."""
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
