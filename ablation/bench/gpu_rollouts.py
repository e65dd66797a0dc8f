"""The rollouts of `make gpu-check`: the gate, graphs against the plain step, and decoding against `generate`."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import median

import torch

from ablation.bench.gpu_setup import random_prompts
from ablation.bench.measure import interleaved_seconds
from ablation.config import DecodingConfig, RunConfig
from ablation.gate.case import precision_name
from ablation.gate.results import Check, GateResult
from ablation.gate.rollout import RolloutGate
from ablation.model.policy import Policy
from ablation.model.stops import StopRule
from ablation.records import Tokens
from ablation.rollout.fixed_loop import FixedLoop
from ablation.rollout.forked import ForkedRollout
from ablation.rollout.graphs import capture_failure
from ablation.stats.ratios import mean_ratio

SPEED_TARGET = 4.0
_GROUPS, _GROUP_SIZE = 8, 8
_STOP_STRINGS = ("7> <1",)  # the random models write `<17> <105>`
_GENERATE, _FORKED = "transformers' generate", "rollout=forked"


def check_rollouts(config: RunConfig, policy: Policy, prompt_tokens: int) -> GateResult:
    """`config` must choose the fixed step."""
    short = replace(
        config.decoding, max_tokens=config.gate.completion_tokens, stop=(*config.decoding.stop, *_STOP_STRINGS)
    )
    gate = RolloutGate(policy, short, config.gate, config.seed)
    gate.check(config.rollout, random_prompts(policy, 3, config.gate.prompt_tokens))
    if policy.device.type != "cuda":
        return GateResult("rollout", "forked", tuple(gate.checks), notes=("Graphs are captured only on a GPU.",))
    prompts = random_prompts(policy, 2 * _GROUPS, prompt_tokens)
    checks = *gate.checks, *_graphs_against_plain(policy, config.decoding, prompts)
    return GateResult("rollout", "forked", checks)


def _graphs_against_plain(policy: Policy, decoding: DecodingConfig, prompts: Sequence[Tokens]) -> Iterator[Check]:
    """They run the same kernels on the same shapes, so they must agree exactly. Half of the prompts have to wait."""
    precision, head, stops = precision_name(policy.precision), policy.head(1.0), policy.stop_rule(decoding)
    # Rows of very unequal lengths, and a window for every size, so that several graphs share their memory.
    brief, frequent = [prompt[:4] for prompt in prompts], StopRule(frozenset(range(0, len(head.weight), 12)))
    strings = replace(decoding, stop=_STOP_STRINGS)
    for case, settings, given, rule, smallest in (
        ("whole distribution", decoding, prompts, stops, None),
        ("top-k and top-p", replace(decoding, temperature=0.7, top_k=50, top_p=0.9), prompts, stops, None),
        ("stops of several tokens", strings, prompts, policy.stop_rule(strings), None),
        ("several windows", replace(decoding, max_tokens=60), brief, frequent, 1),
    ):
        parts = policy, policy.head(settings.temperature), settings, rule
        loops = [FixedLoop(*parts, capture, smallest) for capture in (True, False)]
        replayed, plain = (chain(*loop.generate(given, _GROUP_SIZE, 0, True, _GROUPS * _GROUP_SIZE)) for loop in loops)
        differing = sum(ours != theirs for ours, theirs in zip(replayed, plain, strict=True))
        yield Check.measured(case, "completions unlike the plain step's", precision, differing, 0.0)
    unchanged = sum(len(set(sizes)) == 1 for sizes in zip(*loops[0].windows_used, strict=True))
    yield Check.measured(case, "sides of the window that never changed", precision, unchanged, 0.0)
    failure = capture_failure(policy)
    yield Check.measured("capture", "fallbacks", precision, float(bool(failure)), 0.0, failure or "")


def decoding_speed(policy: Policy, prompt_tokens: int, new_tokens: int, repeats: int) -> Iterator[str]:
    """Whole calls, so ours pays for its prefill, its casts of the weights and its captures. Nothing stops early."""
    prompts, decoding = random_prompts(policy, _GROUPS, prompt_tokens), DecodingConfig(max_tokens=new_tokens)
    work = {_GENERATE: _stock_generate(policy, prompts, new_tokens)}
    for name, capture in (_FORKED, True), ("with +rollout.capture=false", False):
        engine = ForkedRollout(policy, decoding, 0, fixed_step=True, capture=capture)
        work[name] = partial(engine.sample, prompts, _GROUP_SIZE, 0)
    seconds = interleaved_seconds(work, repeats, policy.device)
    yield f"Decoding {_GROUPS * _GROUP_SIZE} rows, prompts of {prompt_tokens} tokens, completions of {new_tokens}"
    yield from (f"  {name}: {1000 * median(times) / new_tokens:.2f} ms a token" for name, times in seconds.items())
    speed = mean_ratio(seconds[_FORKED], seconds[_GENERATE])
    verdict = "met" if speed >= SPEED_TARGET else "MISSED"
    yield f"{_FORKED}, speed / generate: {speed:.2f}, target {SPEED_TARGET}: {verdict}"


def _stock_generate(policy: Policy, prompts: Sequence[Tokens], new_tokens: int) -> Callable[[], object]:
    """On weights that are already in the run's precision, as one would load a model only to sample from it."""
    model = copy.deepcopy(policy.model).to(policy.precision)
    rows = torch.tensor(prompts, device=policy.device).repeat_interleave(_GROUP_SIZE, 0)
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": new_tokens, "pad_token_id": 0}
    return partial(model.generate, rows, attention_mask=torch.ones_like(rows), **settings)
