"""The one-pass head in plain torch, for any device."""

import torch
from torch import Tensor

from ablation_kernels.chunked import ChunkedKernel, RowStatistics
from ablation_kernels.interface import Head

# Logits handled at a time. On a CPU the temporaries then stay in cache; on a GPU they stay small beside the chunk.
_CPU_BLOCK_LOGITS = 2**18
_GPU_BLOCK_LOGITS = 2**25
# exp of anything lower is lost in the sum, and a logit of -inf would make the entropy 0 * inf.
_LOWEST_SHIFTED_LOGIT = -80.0


class FusedKernel(ChunkedKernel):
    def row_statistics(self, products: Tensor, head: Head) -> RowStatistics:
        blocks = []
        for block in products.split(_block_rows(products)):
            logits = head.transform(block)
            maximum = logits.amax(1)
            shifted = (logits - maximum[:, None]).clamp_(min=_LOWEST_SHIFTED_LOGIT)
            weights = shifted.exp()
            blocks.append((maximum, weights.sum(1), weights.mul_(shifted).sum(1)))
        maximum, total, moment = (torch.cat(column) for column in zip(*blocks, strict=True))
        return RowStatistics(maximum, total.log(), total.log() - moment / total)

    def write_softmax_gradient(self, products: Tensor, head: Head, rows: RowStatistics, factors: Tensor) -> None:
        columns = products, rows.maximum[:, None], (factors / rows.log_sum.exp())[:, None]
        for block, maximum, factor in zip(*(column.split(_block_rows(products)) for column in columns), strict=True):
            logits = head.transform(block)
            factor = factor * head.slope(logits)
            torch.mul(logits.sub_(maximum).exp_(), factor, out=block)

    def write_tilted_gradient(
        self, products: Tensor, head: Head, rows: RowStatistics, factors: Tensor, tilts: Tensor
    ) -> None:
        total = rows.log_sum.exp()
        columns = products, rows.maximum[:, None], (factors / total)[:, None], (tilts / total)[:, None]
        blocks = zip(*(column.split(_block_rows(products)) for column in columns), strict=True)
        for block, maximum, factor, tilt in blocks:
            logits = head.transform(block)
            slope = head.slope(logits)
            shifted = logits.sub_(maximum)
            factor = shifted.clamp(min=_LOWEST_SHIFTED_LOGIT).mul_(tilt).add_(factor).mul_(slope)
            torch.mul(shifted.exp_(), factor, out=block)


def _block_rows(products: Tensor) -> int:
    budget = _GPU_BLOCK_LOGITS if products.is_cuda else _CPU_BLOCK_LOGITS * torch.get_num_threads()
    return max(1, budget // products.shape[1])
