"""The kernels as one function, for use outside this project's training loop."""

from collections.abc import Callable

import torch
from torch import Tensor

from ablation_kernels.fused import FusedKernel
from ablation_kernels.interface import Head, Kernel, check_inputs
from ablation_kernels.reference import ReferenceKernel
from ablation_kernels.triton_kernel import TritonKernel

KERNELS: dict[str, Callable[[], Kernel]] = {"reference": ReferenceKernel, "fused": FusedKernel, "triton": TritonKernel}


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    kernel: str,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """Hidden states [N, H], a head [V, H] and targets [N] -> differentiable log-probs [N], in fp32 or wider.

    Logits go through the scale, then the soft cap, then the temperature. Products run in the precision of `hidden`,
    or of autocast where that is on.
    """
    if kernel not in KERNELS:
        raise ValueError(f"There is no kernel {kernel!r}. Choose from: {', '.join(KERNELS)}.")
    head, device = Head(weight, bias, temperature, logit_scale, softcap), hidden.device.type
    check_inputs(hidden, head, targets)
    if torch.is_autocast_enabled(device) and hidden.dtype != torch.float64:
        hidden = hidden.to(torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):
        return KERNELS[kernel]().logprobs(hidden, head, targets)
