"""Times kernels and measures their memory, beside the three matrix products that no kernel can avoid."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from ablation.bench.measure import interleaved_seconds, peak_bytes
from ablation.loss.head import head_loss
from ablation.loss.objective import Objective
from ablation.stats.ratios import ratio_text
from ablation.text.columns import columns
from ablation_kernels import Head, Kernel
from ablation_kernels.products import onednn_linear, onednn_takes

BARE, REFERENCE = "bare products", "reference"
GROUP_SIZE = 8


class HeadShape(NamedTuple):
    tokens: int
    hidden: int
    vocabulary: int

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens x {self.hidden:,} x {self.vocabulary:,}"


SHAPES = {
    "smollm2_135m": HeadShape(2048, 576, 49_152),
    "qwen2_5_1_5b": HeadShape(8192, 1536, 151_936),
    "qwen3_8b": HeadShape(8192, 4096, 151_936),
}


@dataclass(frozen=True)
class Costs:
    shape: HeadShape
    seconds: dict[str, list[float]]  # paired by repeat; the bare products are among them
    peak: dict[str, int]  # bytes above the inputs
    gradient_bytes: int  # the part of each peak that is the result
    untimed: dict[str, str]  # a kernel's name -> why it has no figures

    def extra(self, name: str) -> int:
        return self.peak[name] - self.gradient_bytes


def measure_costs(
    kernels: Mapping[str, Kernel],
    objective: Objective,
    shape: HeadShape,
    device: torch.device,
    dtype: torch.dtype,
    repeats: int,
) -> Costs:
    """One training call each, forward and backward, with an fp32 master head and hidden states in `dtype`."""
    generator = torch.Generator(device).manual_seed(0)
    random = partial(torch.randn, generator=generator, device=device)
    hidden = random(shape.tokens, shape.hidden).to(dtype).requires_grad_()
    weight = random(shape.vocabulary, shape.hidden).mul_(2 / shape.hidden**0.5).requires_grad_()
    width = -(-shape.tokens // GROUP_SIZE)
    tokens = torch.randint(shape.vocabulary, (GROUP_SIZE, width), generator=generator, device=device)
    mask = (torch.arange(tokens.numel(), device=device) < shape.tokens).view_as(tokens)
    reference = torch.full(mask.shape, -10.0, device=device)
    batch = objective.batch(mask, random(GROUP_SIZE), group_size=GROUP_SIZE, max_tokens=width, ref_logps=reference)

    def step(kernel: Kernel) -> None:
        try:
            head_loss(kernel, objective, batch, hidden, Head(weight), tokens).loss.backward()
        finally:
            hidden.grad = weight.grad = None

    work: dict[str, Callable[[], object]] = {}
    peak, untimed = {}, {}
    for name, kernel in kernels.items():
        if kernel.is_interpreted(device):
            untimed[name] = "runs in Triton's interpreter here, so its time is not its speed"
            continue
        try:
            peak[name] = peak_bytes(partial(step, kernel), device)  # also the warm-up
            work[name] = partial(step, kernel)
        except torch.OutOfMemoryError:
            untimed[name] = "out of memory"
    try:
        work = {BARE: _bare_products(hidden.detach(), weight.detach().to(dtype)), **work}
    except torch.OutOfMemoryError:
        untimed[BARE] = "out of memory"
    seconds = interleaved_seconds(work, repeats, device, warmups=int(device.type == "cuda")) if work else {}
    return Costs(shape, seconds, peak, hidden.nbytes + weight.nbytes, untimed)


def _bare_products(hidden: Tensor, weight: Tensor) -> Callable[[], object]:
    """Each product by its fastest route: either layout of the logits, or oneDNN where there is one."""
    storage = hidden.new_zeros(len(hidden) * len(weight))
    layouts = storage.view(len(hidden), -1), storage.view(len(weight), -1).T
    hidden_grad, weight_grad = torch.zeros_like(hidden), torch.zeros_like(weight)
    candidates: list[list[Callable[[], object]]] = [
        [partial(torch.mm, hidden, weight.T, out=logits) for logits in layouts],
        [partial(torch.mm, logits, weight, out=hidden_grad) for logits in layouts],
        [partial(torch.mm, logits.T, hidden, out=weight_grad) for logits in layouts],
    ]
    if onednn_takes(hidden):
        candidates[0].append(partial(onednn_linear, hidden, weight))
        candidates[1].append(partial(onednn_linear, layouts[0], weight.T))
    fastest = []
    for routes in candidates:
        seconds = interleaved_seconds(dict(zip("abc", routes, strict=False)), 2, hidden.device, warmups=0)
        best = [min(times) for times in seconds.values()]
        fastest.append(routes[best.index(min(best))])
    return lambda: [product() for product in fastest]


def table(costs: Costs, *, intervals: bool) -> str:
    rows = [["", "ms", "time / bare", "speed / reference", "peak MiB", "extra MiB", "extra / reference"]]
    for name, seconds in costs.seconds.items():
        row = [name, f"{1000 * median(seconds):.1f}", *[""] * 5]
        if name != BARE:
            row[4:6] = f"{costs.peak[name] / 2**20:,.0f}", f"{costs.extra(name) / 2**20:,.0f}"
            if BARE in costs.seconds:
                row[2] = ratio_text(costs.seconds[BARE], seconds, interval=intervals)
            if name != REFERENCE and REFERENCE in costs.seconds:
                row[3] = ratio_text(seconds, costs.seconds[REFERENCE], interval=intervals)
                row[6] = f"{costs.extra(name) / max(1, costs.extra(REFERENCE)):.2f}"
        rows.append(row)
    return "\n".join([columns(rows, numbers=True), *(f"{name}: {reason}" for name, reason in costs.untimed.items())])
