"""Makes a `Kernel` of a user's function, in either of the two forms that people write.

A function is given, by name, those of the offered arguments that its signature takes.
"""

import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ablation.errors import UsageError, require
from ablation.objective import LossBatch, Objective
from ablation_kernels import FusedKernel, Head, HeadOutput, Kernel

HEAD_ARGUMENTS = ("bias", "temperature", "logit_scale", "softcap")
LOSS_ARGUMENTS = (
    *("logits", "tokens", "mask", "rewards", "advantages", "old_logps", "ref_logps", "temperature"),
    *("group_size", "max_tokens", "std_scaling", "reduction", "epsilon", "epsilon_high", "beta"),
)


class OwnKernel(Kernel):
    def __init__(
        self, name: str, function: Callable, options: dict[str, Any], offered: Collection[str], positional: int = 0
    ) -> None:
        self.name, self._function, self._options = name, function, options
        signature = _signature(function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self.takes = {key for key in offered if takes_all or key in signature.parameters}
        clashes = ", ".join(sorted(self.takes.intersection(options)))
        require(not clashes, f"kernel={name} sets {clashes}, which the run gives to each call. Remove it there.")
        try:
            signature.bind(*[None] * positional, **dict.fromkeys(self.takes), **options)
        except TypeError as error:
            given = ", ".join([*("hidden", "weight", "targets")[:positional], *offered])
            raise UsageError(f"Cannot call kernel={name}: {error}. It is offered {given} and its own keys.") from error

    def _call(self, *arguments: Tensor, **offered: Any) -> Any:
        return self._function(*arguments, **{key: offered[key] for key in self.takes}, **self._options)

    def is_interpreted(self, device: torch.device) -> bool:
        triton = sys.modules.get("triton")
        return triton is not None and triton.knobs.runtime.interpret


class LogprobsKernel(OwnKernel):
    """`function(hidden [N, H], weight [V, H], targets [N], ...) -> log-probs [N]`."""

    def __init__(self, name: str, function: Callable, options: dict[str, Any]) -> None:
        super().__init__(name, function, options, HEAD_ARGUMENTS, positional=3)

    def logprobs(self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None) -> Tensor:
        offered = {key: getattr(head, key) for key in HEAD_ARGUMENTS}
        for key in offered.keys() - self.takes:
            require(
                not isinstance(offered[key], Tensor) and offered[key] == getattr(Head, key),
                f"kernel={self.name} has no `{key}` argument, and this head needs one. Add it, or use kernel=fused.",
            )
        offered["bias"] = None if head.bias is None else head.bias.to(hidden.dtype)
        rows = hidden if states is None else hidden.index_select(0, states)
        logprobs = self._call(rows, head.weight.to(hidden.dtype), targets, **offered)
        require(
            isinstance(logprobs, Tensor) and logprobs.shape == targets.shape,
            f"kernel={self.name} must return one tensor, with a log-prob for each of the {len(targets)} targets.",
        )
        return logprobs.to(torch.promote_types(logprobs.dtype, torch.float32))


class WholeLossKernel(OwnKernel):
    """`function(logits [B, T, V], tokens, mask, rewards, ...) -> loss`, reduced over the whole groups it is given."""

    def __init__(self, name: str, function: Callable, options: dict[str, Any]) -> None:
        super().__init__(name, function, options, LOSS_ARGUMENTS)
        self._scorer = FusedKernel()

    def logprobs(self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None) -> Tensor:
        """The function gives only a loss, so old and reference log-probs come from the fused kernel."""
        return self._scorer.logprobs(hidden, head, targets, states)

    def batch_loss(
        self, objective: Objective, batch: LossBatch, hidden: Tensor, head: Head, tokens: Tensor, states: Tensor | None
    ) -> HeadOutput:
        rows = hidden if states is None else hidden.index_select(0, states)
        padded = rows.new_zeros(*batch.mask.shape, rows.shape[1]).index_put((batch.mask,), rows)
        bias = None if head.bias is None else head.bias.to(hidden.dtype)
        logits = torch.nn.functional.linear(padded, head.weight.to(hidden.dtype), bias)
        # The function applies the temperature if it takes one.
        before = replace(head, temperature=1.0) if "temperature" in self.takes else head
        if (before.temperature, before.logit_scale, before.softcap) != (1, 1, None):
            logits = before.transform(logits)
        after = Head(head.weight, temperature=head.temperature / before.temperature)
        with torch.no_grad():  # first, because the function may overwrite its logits
            picked = [
                after.transform(row).log_softmax(-1).gather(1, ids[:, None])
                for row, ids in zip(logits, tokens, strict=True)
            ]
        loss = self.loss_from_logits(objective, batch, logits, tokens, head.temperature)
        return HeadOutput(loss, torch.stack(picked)[..., 0][batch.mask])

    def loss_from_logits(
        self, objective: Objective, batch: LossBatch, logits: Tensor, tokens: Tensor, temperature: float
    ) -> Tensor:
        """The function's loss, with its own denominators exchanged for those of the whole step."""
        config = objective.config
        require(
            batch.old_logps is None or "old_logps" in self.takes,
            f"kernel={self.name} has no `old_logps` argument, so it cannot train off policy. "
            "Add it, or set objective.iterations=1.",
        )
        own_weights = objective.token_weights(batch.mask.to(batch.weights.dtype), batch.max_tokens)
        share = batch.weights.sum() / own_weights.sum() if batch.mask.any() else 1.0
        require(
            torch.allclose(own_weights * share, batch.weights, rtol=1e-4, atol=0),
            f"kernel={self.name} reduces its own loss, and this objective's token weights do not split into "
            "micro-batches that way. Use kernel=fused.",
        )
        offered = vars(config) | vars(batch)
        offered |= {"logits": logits, "tokens": tokens, "temperature": temperature}
        offered["epsilon_high"] = config.epsilon if config.epsilon_high is None else config.epsilon_high
        loss = self._call(**offered)
        require(isinstance(loss, Tensor) and loss.numel() == 1, f"kernel={self.name} must return a scalar tensor.")
        return loss.reshape(()).to(batch.weights.dtype) * share


def adapt(name: str, function: Any, options: dict[str, Any]) -> OwnKernel:
    require(callable(function), f"The _target_ of kernel={name} must be a function, a callable class or a Kernel.")
    form = WholeLossKernel if "logits" in _signature(function).parameters else LogprobsKernel
    return form(name, function, options)


def _signature(function: Callable) -> inspect.Signature:
    return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
