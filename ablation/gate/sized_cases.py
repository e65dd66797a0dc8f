"""Kernel cases at the run's sizes. Each is large on one or two axes and small on the rest, which keeps it cheap."""

from dataclasses import replace

import torch
from transformers import AutoConfig

from ablation.config import ModelConfig
from ablation.config.adapters import unstack
from ablation.gate.built_in import BETA, random_case, with_logps
from ablation.gate.case import Case
from ablation.gate.sizes import Sizes, spread_ids
from ablation.model.hub_cache import location

# For a model that is not on this machine: past 2^16 ids, and not a multiple of any tile.
STAND_IN_HEAD = (70_001, 328)

_LEAST_ROW = 257
_ROW_OF_MANY = 61
_CPU_LOGITS = 2**26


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
    case = random_case("whole vocabulary and width", rows=8, width=4, vocabulary=vocabulary, features=width)
    return _with_spread_ids(_unpadded(case))


def whole_vocabulary_in_a_micro_batch(vocabulary: int, sizes: Sizes, device: torch.device) -> Case:
    """For kernels that size their chunks by the number of logits."""
    tokens = min(sizes.token_budget, sizes.rows * sizes.max_tokens)
    tokens = min(tokens, _CPU_LOGITS // vocabulary) if device.type == "cpu" else tokens
    case = random_case("whole vocabulary in a micro-batch", rows=8, width=tokens // 8 + 1, vocabulary=vocabulary)
    return _with_spread_ids(_unpadded(case))


def longest_rows(sizes: Sizes) -> Case:
    shape = {"rows": 2 * sizes.group_size, "width": max(sizes.max_tokens, _LEAST_ROW), "group_size": sizes.group_size}
    return with_logps(random_case("longest rows", **shape, beta=BETA))


def many_tokens(sizes: Sizes) -> Case:
    rows = sizes.many_rows(_ROW_OF_MANY)
    shape = {"rows": rows, "width": sizes.tokens // rows + 1, "group_size": sizes.group_size}
    return with_logps(_unpadded(random_case("many tokens", **shape, beta=BETA)))


def _unpadded(case: Case) -> Case:
    return replace(case, mask=torch.ones_like(case.mask))


def _with_spread_ids(case: Case) -> Case:
    return replace(case, tokens=spread_ids(len(case.weight), case.tokens.numel()).view_as(case.tokens))
