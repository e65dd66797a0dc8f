"""The baseline kernel: full logits and plain autograd."""

import torch
from torch import Tensor

from ablation_kernels.interface import Head, Kernel


class ReferenceKernel(Kernel):
    def logprobs(self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None) -> Tensor:
        rows = torch.arange(len(targets), device=targets.device) if states is None else states
        return head.logits(hidden).log_softmax(-1)[rows, targets]
