"""The one rule for where a completion ends, which every engine, trainer and gate uses.

It ends with its first EOS, or with the first token that makes its own text contain one of `decoding.stop`. The text is
matched by a table from a state and a token to the next state, so that a device can follow it without the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ablation.model.tokens import TokenTexts
from ablation.records import Completion

# The states after these two say which start of a stop string the text ends with, the empty one first.
START, STOPPED = 0, 1
_NO_MATCH = 2


@dataclass(frozen=True, eq=False)
class StopRule:
    tokens: frozenset[int]  # each ends a completion wherever it stands
    transitions: np.ndarray | None = None  # [states, vocabulary]; None if `tokens` is the whole rule

    def step(self, state: int, token: int) -> int:
        """A completion's state after one more token. It is in START before its first, whatever the prompt."""
        if token in self.tokens:
            return STOPPED
        return state if self.transitions is None else self.transitions.item(state, token)

    def after(self, state: int, tokens: Sequence[int]) -> int:
        """`step` over tokens of which only the last can be a stop."""
        return reduce(self.step, tokens[-1:] if self.transitions is None else tokens, state)

    def has_stopped(self, tokens: Sequence[int]) -> bool:
        return self.after(START, tokens) == STOPPED

    def length(self, tokens: Sequence[int]) -> int | None:
        """The number of tokens up to and with the first that stops. None if none does."""
        state = START
        for count, token in enumerate(tokens, 1):
            if (state := self.step(state, token)) == STOPPED:
                return count
        return None

    def cut(self, completion: Completion) -> Completion:
        """Without what follows its first stop. One that has no stop is left as it is."""
        if (length := self.length(completion.tokens)) is None:
            return completion
        tokens, logprobs = completion.tokens[:length], completion.logprobs[:length]
        entropies = completion.entropies[:length]
        return replace(completion, tokens=tokens, truncated=False, logprobs=logprobs, entropies=entropies)


def can_span_tokens(stop: str) -> bool:
    """If not, a token's own text says whether it stops. A space may be one that a token writes only after another."""
    return len(stop.encode()) > 1 or stop == " "


def token_transitions(stops: Sequence[str], texts: TokenTexts, vocabulary: int) -> np.ndarray:
    """[states, vocabulary]. An id past the tokenizer's last writes nothing."""
    by_byte = _byte_transitions([stop.encode() for stop in stops])
    states = np.arange(len(by_byte), dtype=by_byte.dtype)
    table = np.repeat(states[:, None], max(vocabulary, len(texts.later_pieces)), 1)
    table[_NO_MATCH:, : len(texts.later_pieces)] = _walked(by_byte, states[_NO_MATCH:], texts.later_pieces)
    table[START, : len(texts.first_pieces)] = _walked(by_byte, states[[_NO_MATCH]], texts.first_pieces)[0]
    return table


def _byte_transitions(stops: Sequence[bytes]) -> np.ndarray:
    """[states, 256], as in Aho and Corasick's automaton: a state is the longest start of a stop that ends the text."""
    starts = sorted({stop[:length] for stop in stops for length in range(len(stop))}, key=lambda own: (len(own), own))
    state_of = {start: state for state, start in enumerate(starts, _NO_MATCH)}
    table = np.full((_NO_MATCH + len(starts), 256), _NO_MATCH, np.int32)
    table[STOPPED] = STOPPED
    used, endings = set(b"".join(stops)), tuple(stops)
    for start, state in state_of.items():
        for byte in used:
            text = start + bytes([byte])
            ends = (text[skipped:] for skipped in range(len(text) + 1))
            longest = next(state_of[end] for end in ends if end in state_of)
            table[state, byte] = STOPPED if text.endswith(endings) else longest
    return table


def _walked(by_byte: np.ndarray, states: np.ndarray, pieces: Sequence[bytes]) -> np.ndarray:
    """[states, pieces]: where each piece leads from each state. All pieces advance together, a byte at a time."""
    lengths = np.array([len(piece) for piece in pieces])
    joined, offsets = np.frombuffer(b"".join(pieces), np.uint8), lengths.cumsum() - lengths
    reached, unfinished = np.repeat(states[None], len(pieces), 0), np.arange(len(pieces))
    for position in range(lengths.max()):
        unfinished = unfinished[lengths[unfinished] > position]
        reached[unfinished] = by_byte[reached[unfinished], joined[offsets[unfinished] + position, None]]
    return reached.T
