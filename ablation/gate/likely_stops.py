"""Stop strings that a model will soon write across several tokens. A study's own never fire in a few short samples."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ablation.config import DecodingConfig
from ablation.errors import UsageError
from ablation.model.policy import Policy
from ablation.records import Tokens
from ablation.rollout.engine import Rollout
from ablation.rollout.forked import ForkedRollout
from ablation.rollout.generate import TransformersRollout

_SPANS = (3, 2)  # in tokens; the longer first, since a shorter one inside it would always fire before it
_STOPS_A_SPAN = 8
_SHARE_A_SPAN = 0.25  # of the samples; the others must go on, for the checks of the limit and of the distribution
_Pieces = list[bytes]


def likely_stops(
    policy: Policy, decoding: DecodingConfig, prompts: Sequence[Tokens], samples: int, seed: int
) -> tuple[str, ...]:
    """Read off trial samples. Each begins and ends inside a token where it can, so its own encoding is not drawn."""
    texts, ending = policy.token_texts, policy.stop_tokens(decoding)
    groups = _trial_engine(policy, decoding, seed).sample(prompts, samples, seed)

    def pieces(tokens: Tokens) -> _Pieces:
        known = [token for token in tokens if token < len(texts.later_pieces) and token not in ending]
        return [(texts.later_pieces if index else texts.first_pieces)[token] for index, token in enumerate(known)]

    by_prompt = [[pieces(completion.tokens) for completion in group] for group in groups]
    rows, stops = [row for group in by_prompt for row in group], list[bytes]()
    enough = _SHARE_A_SPAN * len(rows)
    for span in _SPANS:
        chosen, rows = _commonest(rows, span, enough)
        stops += chosen
    # These lie across the end of a prompt, where they must not fire.
    for prompt, group in zip(prompts, by_prompt, strict=True):
        starts = Counter(row[0][:2] for row in group if row and row[0])
        stops += [b"".join(pieces(prompt))[-2:] + start for start, _ in starts.most_common(1)]
    return tuple(stop.decode() for stop in dict.fromkeys(stops) if len(stop) > 1 and stop.isascii())


def _trial_engine(policy: Policy, decoding: DecodingConfig, seed: int) -> Rollout:
    """It only suggests strings, so it needs no gate of its own."""
    try:
        return ForkedRollout(policy, decoding, seed, fixed_step=False)
    except UsageError:  # the model is one that the fast engine refuses
        return TransformersRollout(policy, decoding, seed)


def _commonest(rows: list[_Pieces], span: int, enough: float) -> tuple[list[bytes], list[_Pieces]]:
    """Strings over `span` tokens that together end about `enough` rows, and the rows that they leave."""
    counts = Counter(text for row in rows for text in dict.fromkeys(_across(row, span)))
    chosen, left = list[bytes](), rows
    # A model that is sure of itself offers only strings that end too many rows. The rarest of them is then taken.
    fitting = [text for text, count in counts.most_common() if count <= enough]
    for text in fitting or [text for text, _ in counts.most_common()[-1:]]:
        if len(chosen) == _STOPS_A_SPAN or len(rows) - len(left) >= enough:
            break
        chosen.append(text)
        left = [row for row in left if text not in b"".join(row)]
    return chosen, left


def _across(row: _Pieces, span: int) -> Iterator[bytes]:
    for start in range(len(row) - span + 1):
        first, *middle, last = row[start : start + span]
        for width in 1, 2, 4:
            text = first[-width:] + b"".join(middle) + last[:width]
            if first and last and text.isascii() and not any(text in piece for piece in row):
                yield text
