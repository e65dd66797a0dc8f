"""What a kernel is given and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The log-probs [n] of some tokens, and which tokens they are -> those tokens' terms [n] of the loss.
TokenLossFunction = Callable[[Tensor, Tensor | slice], Tensor]


@dataclass(frozen=True)
class Head:
    """A language-model head. Logits go through the scale, then the soft cap, then the temperature."""

    weight: Tensor  # [V, H]; may be an fp32 master of lower-precision hidden states
    bias: Tensor | None = None  # [V]
    temperature: float = 1.0
    logit_scale: float = 1.0
    softcap: float | None = None

    def transform(self, products: Tensor) -> Tensor:
        """`hidden @ weight.T + bias` -> the logits that are sampled from, in fp32 or wider."""
        logits = products.to(torch.promote_types(products.dtype, torch.float32))
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits if self.temperature == 1 else logits / self.temperature

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., H] -> [..., V], with the product in the precision of `hidden`."""
        bias = None if self.bias is None else self.bias.to(hidden.dtype)
        return self.transform(torch.nn.functional.linear(hidden, self.weight.to(hidden.dtype), bias))


class HeadOutput(NamedTuple):
    loss: Tensor  # scalar, differentiable
    logprobs: Tensor  # [N], detached
    entropy: Tensor | None = None  # [N], detached


class Kernel(ABC):
    """Hidden states and a head -> log-probs. Products run in the precision of `hidden`, and the rest in fp32.

    `hidden` is [M, H] and `targets` is [N]. Token n is predicted by `hidden[states[n]]`, so completions that share
    a prefix share its logits. Without `states`, M is N.
    """

    @abstractmethod
    def logprobs(self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None) -> Tensor:
        """The targets' log-probs [N], differentiable."""

    def loss(
        self, hidden: Tensor, head: Head, targets: Tensor, token_loss: TokenLossFunction, states: Tensor | None = None
    ) -> HeadOutput:
        """The sum of `token_loss` over the tokens."""
        logprobs = self.logprobs(hidden, head, targets, states)
        return HeadOutput(token_loss(logprobs, slice(None)).sum(), logprobs.detach())
