"""The rollout gate: an engine's samples against the model's own forward pass, before and after the weights change."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from ablation.config import Component, DecodingConfig
from ablation.config.gate import GateConfig
from ablation.gate import evidence
from ablation.gate.case import precision_name
from ablation.gate.measures import largest_error
from ablation.gate.results import Check
from ablation.gate.stock import restored_weights, stock_distributions
from ablation.model.policy import Policy
from ablation.records import Completion, Tokens
from ablation.rollout.engine import Rollout
from ablation.seeds import stream_seed

_STATISTICAL_TESTS = 2
_SAMPLES_AFTER_CHANGE = 4
_SHAKES = (0.03, 0.06, 0.12, 0.25, 0.5, 1.0)
# Stale weights must miss the bound by this factor, or the check could not fail.
_CLEAR_CHANGE = 4.0

Sample = tuple[Tokens, Completion]  # with its prompt


class RolloutGate:
    """Collects the `checks` of one engine, and the `samples` that they judged."""

    def __init__(self, policy: Policy, decoding: DecodingConfig, config: GateConfig, seed: int) -> None:
        self._policy, self._decoding, self._config, self._seed = policy, decoding, config, seed
        self._precision = precision_name(policy.precision)
        self.checks: list[Check] = []
        self.samples: list[Sample] = []

    @torch.no_grad()
    def check(self, option: Component, prompts: Sequence[Tokens]) -> None:
        # A model that is sure of its task is still unsure after nonsense, which gives the tests something to see.
        scrambler = random.Random(self._seed)
        known = range(min(len(self._policy.tokenizer), self._policy.architecture.vocab_size))
        prompts = [*prompts[:-1], tuple(scrambler.choices(known, k=min(3, len(prompts[-1]))))]
        self._decoding = self._with_likely_stop(prompts)
        try:
            with closing(option.build(self._policy, self._decoding, self._seed)) as engine:
                for check in self._checks(engine, prompts):
                    self.checks.append(check)
        except Exception as error:
            self.checks.append(Check.raised("sampling", self._precision, error))

    def _checks(self, engine: Rollout, prompts: Sequence[Tokens]) -> Iterator[Check]:
        # Two calls, so that an engine that ignores its seed shows as samples that copy each other.
        samples = [
            sample for call in range(2) for sample in self._draw(engine, prompts, self._config.samples // 2, call)
        ]
        yield (stops := self._stop_reasons("sampling", samples))
        if not stops.passed:
            return
        # An engine may return equal samples side by side.
        random.Random(self._seed).shuffle(samples)
        scored = _Scored(self._policy, samples, self._decoding.temperature)
        yield (gap := self._gap("sampling", scored))
        yield from self._really_samples(scored, slack=gap.bound)

        name = "after the weights change"
        with restored_weights(self._policy) as shake:
            probe = samples[: 2 * _SAMPLES_AFTER_CHANGE]
            before = scored.drawn[: sum(len(completion.tokens) for _, completion in probe)]
            for size in _SHAKES:
                shake(size)
                after = _Scored(self._policy, probe, self._decoding.temperature).drawn
                if largest_error(after, before) > _CLEAR_CHANGE * gap.bound:
                    break
            else:
                yield Check(name, "log-probs", self._precision, None, 0.0, False, "No change of the weights showed.")
            samples = self._draw(engine, prompts, _SAMPLES_AFTER_CHANGE, call=2)
            yield (stops := self._stop_reasons(name, samples))
            if stops.passed:
                yield self._gap(name, _Scored(self._policy, samples, self._decoding.temperature), at_least=gap.bound)

    def _draw(self, engine: Rollout, prompts: Sequence[Tokens], count: int, call: int) -> list[Sample]:
        groups = engine.sample(prompts, count, stream_seed(self._seed, "gate", call))
        if [len(group) for group in groups] != [count] * len(prompts):
            raise ValueError(f"The engine did not return {count} completions for each of {len(prompts)} prompts.")
        samples = [(prompt, completion) for prompt, group in zip(prompts, groups, strict=True) for completion in group]
        self.samples += samples
        return samples

    def _with_likely_stop(self, prompts: Sequence[Tokens]) -> DecodingConfig:
        """Also stop on a token that the model often says, so that a few short samples end in both ways."""
        rows = [(prompt, (0,)) for prompt in prompts]
        first = stock_distributions(self._policy, rows, self._decoding.temperature).exp().amax(0)
        likeliest = first.where(first < 0.5, 0).topk(min(8, len(first))).indices.tolist()
        texts = (self._policy.decode((token,)) for token in likeliest)
        stop = next((text for text in texts if text.strip() and text.isascii()), None)
        return replace(self._decoding, stop=(*self._decoding.stop, stop)) if stop else self._decoding

    def _stop_reasons(self, case: str, samples: Sequence[Sample]) -> Check:
        stops, limit = self._policy.stop_tokens(self._decoding), self._decoding.max_tokens

        def fault(completion: Completion) -> str:
            tokens = completion.tokens
            if not 0 < len(tokens) <= limit or len(completion.logprobs) != len(tokens):
                return f"It has {len(tokens)} tokens and {len(completion.logprobs)} log-probs; the limit is {limit}."
            if stops.intersection(tokens[:-1]):
                return "It went on after a stop token."
            if tokens[-1] not in stops and len(tokens) < limit:
                return "It ended without a stop token, before the limit."
            return "Its `truncated` is wrong." if completion.truncated == (tokens[-1] in stops) else ""

        faults = [
            f"Tokens {list(completion.tokens)}: {text}" for _, completion in samples if (text := fault(completion))
        ]
        return Check.measured(case, "stop reasons", self._precision, float(len(faults)), 0.0, "".join(faults[:1]))

    def _gap(self, case: str, scored: "_Scored", at_least: float = 0.0) -> Check:
        bound = max(at_least, self._config.logprob_floor + self._config.engine_factor * scored.trainer_error)
        return Check.measured(case, "log-probs", self._precision, largest_error(scored.reported, scored.drawn), bound)

    def _really_samples(self, scored: "_Scored", slack: float) -> Iterator[Check]:
        support = evidence.support(scored.distributions, self._decoding, slack)
        if self._decoding.top_k or self._decoding.top_p < 1:
            outside = float((~support.possibly[scored.rows, scored.tokens]).sum())
            yield Check.measured("sampling", "tokens outside top-k or top-p", self._precision, outside, 0.0)
        # Given that it is surely inside the cut, a token follows the model's distribution over those that are.
        judged = support.surely[scored.rows, scored.tokens]
        rows, tokens = scored.rows[judged], scored.tokens[judged]
        logprobs = scored.distributions.where(support.surely, -math.inf).log_softmax(-1)
        drawn = logprobs[rows, tokens]
        entropy = torch.special.entr(logprobs.exp()).sum(-1)[rows]
        bound = math.log(_STATISTICAL_TESTS / self._config.false_alarm)
        detail = f"Over {len(tokens)} tokens, surprisal is {-drawn.sum():.1f} nats and entropy {entropy.sum():.1f}."
        error = evidence.against_distribution(logprobs, rows, tokens)
        yield Check.measured("sampling", "surprisal against entropy", self._precision, error, bound, detail)
        error = evidence.against_independence(rows.tolist(), tokens.tolist(), drawn.tolist())
        yield Check.measured("sampling", "independence within a group", self._precision, error, bound)


class _Scored:
    """Samples under the model's own forward pass. Token n was drawn from `distributions[rows[n]]`."""

    def __init__(self, policy: Policy, samples: Sequence[Sample], temperature: float) -> None:
        self._policy, self._temperature = policy, temperature
        self._sequences = sorted({(prompt, tuple(completion.tokens)) for prompt, completion in samples})
        prefixes = [(prompt, tokens[:length]) for prompt, tokens in self._sequences for length in range(len(tokens))]
        # One row for each distinct prefix.
        places = {prefix: place for place, prefix in enumerate(prefixes)}
        self._places = list(places.values())
        row_of = {prefix: row for row, prefix in enumerate(places)}
        cells = [
            (row_of[prompt, tuple(completion.tokens[:length])], token)
            for prompt, completion in samples
            for length, token in enumerate(completion.tokens)
        ]
        self.rows, self.tokens = torch.tensor(cells, device=policy.device).T
        self.distributions = self._distributions(torch.float32)
        self.drawn = self.distributions[self.rows, self.tokens]
        reported = [logprob for _, completion in samples for logprob in completion.logprobs]
        self.reported = torch.tensor(reported, device=policy.device)

    @cached_property
    def trainer_error(self) -> float:
        """The largest error of these tokens' log-probs in the run's precision. In fp32 the floor stands for it."""
        if self._policy.precision == torch.float32:
            return 0.0
        return largest_error(self._distributions(self._policy.precision)[self.rows, self.tokens], self.drawn)

    def _distributions(self, dtype: torch.dtype) -> Tensor:
        # Prompt by prompt, which spares the padding.
        parts = [list(rows) for _, rows in groupby(self._sequences, key=lambda sequence: sequence[0])]
        scores = [stock_distributions(self._policy, rows, self._temperature, dtype) for rows in parts]
        return torch.cat(scores)[self._places]
