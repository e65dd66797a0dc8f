"""The one-pass head with Triton programs between its products: one read of the logits, then one rewrite."""

from importlib import import_module

import torch
from torch import Tensor

from ablation_kernels.chunked import ChunkedKernel, RowStatistics
from ablation_kernels.interface import Head


class TritonKernel(ChunkedKernel):
    def __init__(self, chunk_rows: int | None = None) -> None:
        super().__init__(chunk_rows)
        try:
            self._programs = import_module("ablation_kernels.triton_programs")
        except ModuleNotFoundError as error:
            raise ValueError(
                f"The triton kernel needs the triton package, which exists for Linux only ({error}). "
                "Install it, or use kernel=fused."
            ) from error

    def is_interpreted(self, device: torch.device) -> bool:
        return self._programs.is_interpreted(device)

    def row_statistics(self, products: Tensor, head: Head) -> RowStatistics:
        if products.dtype == torch.float64:
            raise ValueError("The triton kernel computes in fp32. For float64, use the fused kernel.")
        rows = RowStatistics(*(products.new_empty(len(products), dtype=torch.float32) for _ in range(3)))
        outputs = {"maxima": rows.maximum, "log_sums": rows.log_sum, "entropies": rows.entropy}
        self._programs.launch(self._programs.row_statistics, products, head, vocabulary=products.shape[1], **outputs)
        return rows

    def write_softmax_gradient(self, products: Tensor, head: Head, rows: RowStatistics, factors: Tensor) -> None:
        factors = factors / rows.log_sum.exp()
        self._rewrite(products, head, maxima=rows.maximum, factors=factors, tilts=factors)  # it reads no tilts

    def write_tilted_gradient(
        self, products: Tensor, head: Head, rows: RowStatistics, factors: Tensor, tilts: Tensor
    ) -> None:
        total = rows.log_sum.exp()
        self._rewrite(products, head, maxima=rows.maximum, factors=factors / total, tilts=tilts / total, TILTED=True)

    def _rewrite(self, products: Tensor, head: Head, **arguments: Tensor | bool) -> None:
        self._programs.launch(self._programs.softmax_gradient, products, head, **arguments)
