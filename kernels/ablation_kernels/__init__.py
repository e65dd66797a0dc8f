"""Language-model heads: hidden states to token log-probs and their gradients."""

from ablation_kernels.by_name import token_logprobs
from ablation_kernels.fused import FusedKernel
from ablation_kernels.interface import Head, HeadOutput, Kernel
from ablation_kernels.reference import ReferenceKernel
from ablation_kernels.triton_kernel import TritonKernel

__all__ = ["FusedKernel", "Head", "HeadOutput", "Kernel", "ReferenceKernel", "TritonKernel", "token_logprobs"]
