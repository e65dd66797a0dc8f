"""One batch for the kernel gate: everything that the reference and the candidate are both given."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ablation_kernels import Head

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    hidden: Tensor  # [B, T, H], or [M, H] with `states`
    weight: Tensor  # [V, H]
    tokens: Tensor  # [B, T]
    mask: Tensor  # bool [B, T]
    rewards: Tensor  # [B]
    group_size: int
    max_tokens: int
    bias: Tensor | None = None
    states: Tensor | None = None  # [B, T]: the row of `hidden` that predicts each token
    old_logps: Tensor | None = None
    ref_logps: Tensor | None = None
    upstream: Tensor | None = None  # [B, T]: the loss is sum(upstream * log-probs) instead of the objective's
    temperature: float = 1.0
    logit_scale: float = 1.0
    softcap: float | None = None
    beta: float = 0.0
    entropy_bonus: float = 0.0  # with `upstream`, the entropy is taken off the log-probs with this weight
    loss_scale: float = 1.0  # multiplies the loss before the backward pass
    tied: bool = False  # the tokens' rows of the head also feed the hidden states
    frozen: bool = False  # the head takes no gradient
    master: bool = True  # the head is kept in fp32, whatever the precision of the hidden states
    chunk_rows: int | None = None  # for kernels that work in chunks of rows
    steps: int = 0  # optimizer steps on this batch; the weights after them are compared

    def tensors(self) -> dict[str, Tensor]:
        return {key: value for key, value in vars(self).items() if isinstance(value, Tensor)}

    def changed(self, changes: Mapping[str, Any]) -> "Case":
        return replace(self, **changes)

    def to(self, device: torch.device) -> "Case":
        return self.changed({key: tensor.to(device) for key, tensor in self.tensors().items()})

    def head(self, weight: Tensor, bias: Tensor | None) -> Head:
        return Head(weight, bias, self.temperature, self.logit_scale, self.softcap)

    def inputs(self) -> tuple[Tensor, Tensor | None]:
        """The `hidden` and `states` of the unmasked tokens, as a kernel takes them."""
        return (self.hidden[self.mask], None) if self.states is None else (self.hidden, self.states[self.mask])
