"""The baseline kernel: full logits and plain autograd."""

import torch
from torch import Tensor

from ablation_kernels.interface import Head, Kernel


class ReferenceKernel(Kernel):
    def logprobs(self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None) -> Tensor:
        rows = torch.arange(len(targets), device=targets.device) if states is None else states
        return head.logits(hidden).log_softmax(-1)[rows, targets]

    def logprobs_and_entropy(
        self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        rows = torch.arange(len(targets), device=targets.device) if states is None else states
        logprobs = head.logits(hidden).log_softmax(-1)
        finite = logprobs.clamp(min=torch.finfo(logprobs.dtype).min)  # a logit of -inf would give 0 * inf
        return logprobs[rows, targets], -(logprobs.exp() * finite).sum(-1)[rows]
