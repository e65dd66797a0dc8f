"""Joins a kernel and an objective: the one place where hidden states become a loss."""

from torch import Tensor

from ablation.config import Component
from ablation.objective import LossBatch, Objective, TokenLoss
from ablation_kernels import Head, HeadOutput, Kernel


def build_kernel(config: Component) -> Kernel:
    return config.build()


def needs_whole_groups(kernel: Kernel) -> bool:
    """Whether the kernel computes advantages itself, so that a micro-batch may not split a group."""
    return False


def head_loss(
    kernel: Kernel,
    objective: Objective,
    batch: LossBatch,
    hidden: Tensor,
    head: Head,
    tokens: Tensor,
    states: Tensor | None = None,
) -> HeadOutput:
    """The share of the step's loss that the rows of `batch` hold.

    `tokens` is [B, T]. The N tokens inside `batch.mask`, in row-major order, are predicted by `hidden[states]`
    ([M, H] and [N]), or by `hidden` itself ([N, H]).
    """
    return kernel.loss(hidden, head, tokens[batch.mask], TokenLoss(objective, batch), states)
