"""TRL's fused head as a kernel, called as its `GRPOTrainer` calls it: with entropy, and at its own tile width."""

from torch import Tensor

from ablation.config.options import TrlKernelOption
from ablation_kernels import Head, HeadOutput, Kernel
from ablation_kernels.interface import TokenLossFunction


class TrlKernel(Kernel):
    def __init__(self, chunk_size: int = TrlKernelOption.chunk_size) -> None:
        from trl.kernels import ChunkedLogProbFunction

        self._apply, self._chunk_size = ChunkedLogProbFunction.apply, chunk_size

    def logprobs(self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None) -> Tensor:
        return self._score(hidden, head, targets, states, ())[0]

    def loss(
        self, hidden: Tensor, head: Head, targets: Tensor, token_loss: TokenLossFunction, states: Tensor | None = None
    ) -> HeadOutput:
        logprobs, entropy = self.logprobs_and_entropy(hidden, head, targets, states)
        return HeadOutput(token_loss(logprobs, slice(None)).sum(), logprobs.detach(), entropy.detach())

    def logprobs_and_entropy(
        self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy, *_ = self._score(hidden, head, targets, states, ("entropy",))
        return logprobs, entropy

    def _score(
        self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None, outputs: tuple[str, ...]
    ) -> tuple[Tensor, ...]:
        rows = hidden if states is None else hidden.index_select(0, states)
        settings = head.temperature, self._chunk_size, head.softcap, head.logit_scale, outputs, None, None
        return self._apply(rows, head.weight, head.bias, targets.contiguous(), *settings)
