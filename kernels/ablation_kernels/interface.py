"""What a kernel is given and what it returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ablation_kernels.transfers import on_host

# The log-probs [n] of some tokens, and which tokens they are -> those tokens' terms [n] of the loss.
TokenLossFunction = Callable[[Tensor, Tensor | slice], Tensor]
# The same, with the entropy [n] at each of those tokens as a third argument.
EntropyLossFunction = Callable[[Tensor, Tensor | slice, Tensor], Tensor]


@dataclass(frozen=True)
class Head:
    """A language-model head. Logits go through the scale, then the soft cap, then the temperature."""

    weight: Tensor  # [V, H]; may be an fp32 master of lower-precision hidden states
    bias: Tensor | None = None  # [V]
    temperature: float = 1.0
    logit_scale: float = 1.0
    softcap: float | None = None

    def __post_init__(self) -> None:
        for name, value in {"temperature": self.temperature, "softcap": self.softcap}.items():
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be above 0, not {value}.")

    def transform(self, products: Tensor) -> Tensor:
        """`hidden @ weight.T + bias` -> the logits that are sampled from, in fp32 or wider."""
        logits = products.to(torch.promote_types(products.dtype, torch.float32))
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits if self.temperature == 1 else logits / self.temperature

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of `transform`, from its result."""
        slope = self.logit_scale / self.temperature
        return slope if self.softcap is None else slope * (1 - (logits * (self.temperature / self.softcap)).square())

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

    def logprobs_and_entropy(
        self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Both [N] and differentiable. Only an objective that trains on the entropy needs it."""
        raise NotImplementedError

    def entropy_loss(
        self, hidden: Tensor, head: Head, targets: Tensor, token_loss: EntropyLossFunction, states: Tensor | None = None
    ) -> HeadOutput:
        """`loss`, for a `token_loss` that also depends on the entropy."""
        logprobs, entropy = self.logprobs_and_entropy(hidden, head, targets, states)
        return HeadOutput(token_loss(logprobs, slice(None), entropy).sum(), logprobs.detach(), entropy.detach())

    @property
    def differentiates_entropy(self) -> bool:
        """Not if it only inherits `logprobs_and_entropy` from a kernel whose computation it has replaced."""
        for kind in type(self).__mro__:
            if own := vars(kind).keys() & {"logprobs", "loss", "logprobs_and_entropy"}:
                return kind is not Kernel and "logprobs_and_entropy" in own
        return False

    def is_interpreted(self, device: torch.device) -> bool:
        """Whether it runs in Triton's interpreter there, so that its time is not its speed."""
        return False


def check_inputs(hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None) -> None:
    """Raise ValueError for tensors that do not fit together, or for an index that would read another row."""
    weight, bias = head.weight, head.bias
    if hidden.ndim != 2 or weight.ndim != 2 or hidden.shape[1] != weight.shape[1] or not len(weight):
        raise ValueError(f"Expected hidden [N, H] and weight [V, H]; got {[*hidden.shape]} and {[*weight.shape]}.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"Expected a bias of shape [{len(weight)}]; got {[*bias.shape]}.")
    count = len(hidden if states is None else states)
    for name, indices, limit in ("targets", targets, len(weight)), ("states", states, len(hidden)):
        if indices is None:
            continue
        if indices.shape != (count,) or indices.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"Expected {name} to be {count} integers; got {indices.dtype} {[*indices.shape]}.")
        indices = on_host(indices)
        if ((indices < 0) | (indices >= limit)).any():
            raise ValueError(f"{name} must be from 0 to {limit - 1}. Leave padding out, such as a label of -100.")
