"""What a kernel is compared with: full logits and plain autograd, in float64 and in the candidate's precision."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ablation.gate.case import Case
from ablation_kernels import Head, HeadOutput, ReferenceKernel
from ablation_kernels.interface import TokenLossFunction

_BLOCK_LOGITS = 2**26


class GateReference(ReferenceKernel):
    """The reference kernel with entropy, and in blocks of tokens where float64 logits would not fit."""

    def logprobs(self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None) -> Tensor:
        return torch.cat(_in_blocks(super().logprobs, hidden, head, targets, states))

    def logprobs_and_entropy(
        self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = zip(*_in_blocks(super().logprobs_and_entropy, hidden, head, targets, states), strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    def loss(
        self, hidden: Tensor, head: Head, targets: Tensor, token_loss: TokenLossFunction, states: Tensor | None = None
    ) -> HeadOutput:
        with torch.no_grad():
            blocks = hidden.split(_block_size(head))
            entropy = torch.cat([torch.special.entr(head.logits(rows).softmax(-1)).sum(-1) for rows in blocks])
        output = super().loss(hidden, head, targets, token_loss, states)
        return output._replace(entropy=entropy if states is None else entropy[states])


def exact_logprobs(case: Case) -> Tensor:
    """[B, T] in float64, with 0 outside the mask."""
    hidden, states = case.inputs()
    head = case.head(case.weight, case.bias)
    logprobs = GateReference().logprobs(hidden.double(), head, case.tokens[case.mask], states)
    return logprobs.new_zeros(case.mask.shape).masked_scatter(case.mask, logprobs)


def _in_blocks(score: Callable, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None) -> list:
    size = _block_size(head)
    if max(len(hidden), len(targets)) <= size:
        return [score(hidden, head, targets, states)]
    blocks = zip((hidden if states is None else hidden[states]).split(size), targets.split(size), strict=True)
    return [checkpoint(score, rows, head, ids, use_reentrant=False) for rows, ids in blocks]


def _block_size(head: Head) -> int:
    return max(1, _BLOCK_LOGITS // len(head.weight))
