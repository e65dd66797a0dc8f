"""The kernel gate's cases: small ones that bring out faults which real GRPO kernels have had, and the run's sizes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from ablation.config import ModelConfig
from ablation.config.adapters import unstack
from ablation.gate.case import Case
from ablation.gate.reference import exact_logprobs
from ablation.gate.sizes import Sizes, spread_ids
from ablation.model.hub_cache import location
from ablation.stats.seeds import stream_seed

BETA = 0.04
GROUP_SIZE = 4
# One past a boundary of every power-of-two tile up to 4,096.
PAST_A_TILE = 4097

# For a model that is not on this machine: past 2^16 ids, and not a multiple of any tile.
STAND_IN_HEAD = (70_001, 328)

_LEAST_ROW = 257
_ROW_OF_MANY = 61
_CPU_LOGITS = 2**26


def built_in_cases(trajectory_steps: int) -> Iterator[Case]:
    # On policy the loss is about 0 for any kernel, so the gradients decide.
    yield _random_case("on policy")
    yield with_logps(_random_case("clipping and KL", beta=BETA))
    yield with_logps(_random_case("temperature", temperature=0.5, beta=BETA))
    yield with_logps(_random_case("head bias", bias=torch.linspace(-2, 2, 131).cos()))
    yield _random_case("logit scale with temperature", logit_scale=0.375, temperature=0.7)
    yield _random_case("soft cap with temperature", softcap=3.0, logit_scale=1.5, temperature=0.7)
    yield _random_case("tied head", tied=True)
    yield _random_case("frozen head", frozen=True)
    yield _random_case("head in low precision, scaled loss", master=False, loss_scale=-3.0)
    yield from _reward_cases()
    yield from _mask_cases()
    yield from _vocabulary_cases()
    yield _shared_states()
    yield _upstream()
    yield _long()
    yield with_logps(_random_case("trajectory", tied=True, beta=BETA, steps=trajectory_steps), off_policy=False)


def entropy_cases() -> Iterator[Case]:
    """For a kernel that gives the entropy's gradient. Under uniform rewards, that gradient stands alone."""
    bonus = {"entropy_bonus": 0.5}
    yield with_logps(_random_case("entropy bonus with clipping and KL", beta=BETA, entropy_bonus=0.5))
    capped = _random_case("entropy bonus alone, soft cap and temperature", softcap=3.0, temperature=0.7)
    yield capped.changed(bonus | {"rewards": torch.zeros_like(capped.rewards)})
    past_a_tile, *_ = _vocabulary_cases()
    for case in past_a_tile, _shared_states(), _upstream():
        yield case.changed(bonus | {"name": f"entropy bonus, {case.name}"})


def huge_cases() -> Iterator[Case]:
    """Shapes that overflow 32-bit offsets and a launch grid's second axis. They need a GPU."""
    for name, width, vocabulary in ("over 2^31 logits", 2080, 131_072), ("over 65,535 rows", 8256, 256):
        case = _random_case(name, rows=8, width=width, vocabulary=vocabulary, chunk_rows=8 * width)
        yield replace(case, mask=torch.ones_like(case.mask))


def with_logps(case: Case, off_policy: bool = True) -> Case:
    """Add old and reference log-probs. Ratios spread from 0.6 to 1.65, so that both clips act."""
    generator = _generator(case.name, "logps")
    exact = exact_logprobs(case)
    old, reference = (exact + (torch.rand(exact.shape, generator=generator) - 0.5).to(exact.device) for _ in range(2))
    return replace(case, old_logps=old.float() if off_policy else None, ref_logps=reference.float())


def _generator(*name: str) -> torch.Generator:
    return torch.Generator().manual_seed(stream_seed("gate", *name))


def _random_case(
    name: str,
    rows: int = 12,
    width: int = 6,
    vocabulary: int = 131,
    features: int = 32,
    group_size: int = GROUP_SIZE,
    **settings: Any,
) -> Case:
    """Completions of every length: a one-token answer, padded rows, and truncated ones that fill the width."""
    generator = _generator(name)
    lengths = torch.tensor([width, 1, *torch.randint(1, width + 1, (rows - 2,), generator=generator)])
    rewards = torch.rand(rows, generator=generator).round(decimals=1)
    rewards[::group_size] = 1.5
    return Case(
        name=name,
        hidden=torch.randn(rows, width, features, generator=generator),
        weight=torch.randn(vocabulary, features, generator=generator) * 2 / math.sqrt(features),
        tokens=torch.randint(vocabulary, (rows, width), generator=generator),
        mask=torch.arange(width) < lengths[:, None],
        rewards=rewards,
        group_size=group_size,
        max_tokens=width + 2,
        **settings,
    )


def _reward_cases() -> Iterator[Case]:
    # In groups of 7, the mean of equal rewards rounds to another number.
    uniform = replace(_random_case("uniform rewards", rows=14), rewards=torch.full((14,), 0.2), group_size=7)
    yield uniform
    yield with_logps(replace(uniform, name="uniform rewards with KL", beta=BETA))
    mixed = _random_case("one uniform group")
    yield replace(mixed, rewards=mixed.rewards.index_fill(0, torch.arange(GROUP_SIZE), 1.0))


def _mask_cases() -> Iterator[Case]:
    case = with_logps(_random_case("NaN and a log-ratio of 100 in padding", beta=BETA))
    assert case.old_logps is not None and case.ref_logps is not None
    garbage = torch.tensor([math.nan, -100.0, math.inf]).repeat(case.mask.numel() // 3).view(case.mask.shape)
    old, reference = case.old_logps.where(case.mask, garbage), case.ref_logps.where(case.mask, -garbage)
    yield replace(case, old_logps=old, ref_logps=reference)
    case = _random_case("a truncated row masked")
    yield replace(case, mask=case.mask.index_fill(0, torch.tensor(0), False))
    yield replace(case, name="every row masked", mask=torch.zeros_like(case.mask))


def _vocabulary_cases() -> Iterator[Case]:
    case = _random_case("vocabulary one past a tile, logits far below zero", rows=4, width=4, vocabulary=PAST_A_TILE)
    case.weight[-1] *= 3  # so that the last token often carries most of the probability
    case.tokens[::2, 0] = PAST_A_TILE - 1
    yield _shifted(case, -30.0)
    yield _shifted(_random_case("200 subtracted from every logit"), -200.0)
    case = _random_case("confident model")
    likeliest = (case.hidden @ case.weight.T).argmax(-1)
    yield replace(case, hidden=case.hidden * 4, tokens=likeliest)


def _shifted(case: Case, shift: float) -> Case:
    # Through a constant feature, so that a kernel without a bias is tested too.
    case.hidden[..., 0], case.weight[:, 0] = -shift / 4, -4.0
    return case


def _shared_states() -> Case:
    """Unsorted states, some unused, and (state, token) pairs that repeat."""
    case = _random_case("shared states")
    states = torch.randint(2, 9, case.mask.shape, generator=_generator("states")) * 2
    return with_logps(replace(case, hidden=case.hidden.flatten(0, 1)[:20], states=states, tokens=case.tokens % 5))


def _upstream() -> Case:
    case = _random_case("upstream gradients 1 and -3")
    upstream = torch.zeros(case.mask.shape)
    upstream[0, 0], upstream[1, 0] = 1.0, -3.0
    return replace(case, upstream=upstream)


def _long() -> Case:
    """Every logit is exact in bf16, which leaves only the kernel's own rounding and accumulation to be seen."""
    # Many rows, so that no rounding of one advantage passes for bias. Peaked logits, so that the softmax's part of
    # the gradient weighs about as much as the targets'.
    case = _random_case("long batch", rows=512, width=4, vocabulary=64)

    def coarse(tensor: Tensor) -> Tensor:
        return tensor.sign() * (tensor.abs() > 0.7 * tensor.std())

    hidden = coarse(case.hidden)
    return replace(case, hidden=hidden, weight=coarse(case.weight) * 2, mask=torch.ones_like(case.mask))


def head_shape(model: ModelConfig) -> tuple[int, int] | None:
    """The vocabulary and the width, from the model's config alone. None if that would need a download."""
    model = unstack(model).base
    try:
        stored = AutoConfig.from_pretrained(
            location(model), revision=model.revision, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):
        return None
    return stored.get_text_config().vocab_size, stored.get_text_config().hidden_size


def whole_head(vocabulary: int, width: int) -> Case:
    case = _random_case("whole vocabulary and width", rows=8, width=4, vocabulary=vocabulary, features=width)
    return _with_spread_ids(_unpadded(case))


def whole_vocabulary_in_a_micro_batch(vocabulary: int, sizes: Sizes, device: torch.device) -> Case:
    """For kernels that size their chunks by the number of logits."""
    tokens = min(sizes.token_budget, sizes.rows * sizes.max_tokens)
    tokens = min(tokens, _CPU_LOGITS // vocabulary) if device.type == "cpu" else tokens
    case = _random_case("whole vocabulary in a micro-batch", rows=8, width=tokens // 8 + 1, vocabulary=vocabulary)
    return _with_spread_ids(_unpadded(case))


def longest_rows(sizes: Sizes) -> Case:
    shape = {"rows": 2 * sizes.group_size, "width": max(sizes.max_tokens, _LEAST_ROW), "group_size": sizes.group_size}
    return with_logps(_random_case("longest rows", **shape, beta=BETA))


def many_tokens(sizes: Sizes) -> Case:
    rows = sizes.many_rows(_ROW_OF_MANY)
    shape = {"rows": rows, "width": sizes.tokens // rows + 1, "group_size": sizes.group_size}
    return with_logps(_unpadded(_random_case("many tokens", **shape, beta=BETA)))


def _unpadded(case: Case) -> Case:
    return replace(case, mask=torch.ones_like(case.mask))


def _with_spread_ids(case: Case) -> Case:
    return replace(case, tokens=spread_ids(len(case.weight), case.tokens.numel()).view_as(case.tokens))
