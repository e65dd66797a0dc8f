"""A released address: stored plans name `ablation.trl_kernel.TrlKernel`."""

from ablation.loss.trl_kernel import TrlKernel

__all__ = ["TrlKernel"]
