"""What a kernel is compared with: full logits and plain autograd, in float64 and in the candidate's precision."""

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
        score, size = super().logprobs, _block_size(head)
        if max(len(hidden), len(targets)) <= size:
            return score(hidden, head, targets, states)
        blocks = zip((hidden if states is None else hidden[states]).split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(score, rows, head, ids, use_reentrant=False) for rows, ids in blocks])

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


def _block_size(head: Head) -> int:
    return max(1, _BLOCK_LOGITS // len(head.weight))
