"""`ablate bench kernel`: the time and memory of kernels, beside the three matrix products that none can avoid."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from ablation.bench.measure import interleaved_seconds, peak_bytes, timed_on
from ablation.bench.settings import KERNEL_DEFAULTS
from ablation.config import Component, RunConfig
from ablation.errors import UsageError, require, suggest
from ablation.gate.case import DTYPES, precision_name
from ablation.loss.head import build_kernel, head_loss
from ablation.loss.objective import Objective
from ablation.model.device import pick_device, pick_precision, prepare_process
from ablation.stats.ratios import ratio_text
from ablation.text import columns, split_commas
from ablation_kernels import Head, Kernel
from ablation_kernels.products import onednn_linear, onednn_takes

BARE, REFERENCE = "bare products", "reference"
_GROUP_SIZE = 8
_SHIPPED = {
    "reference": "ablation_kernels.ReferenceKernel",
    "fused": "ablation_kernels.FusedKernel",
    "triton": "ablation_kernels.TritonKernel",
    "trl": "ablation.loss.trl_kernel.TrlKernel",
}
_FEWEST_REPEATS = 2  # that give an interval
_LEGEND = (
    "Ratios are geometric means over interleaved repeats, with 95% intervals. "
    "Peak is memory above the inputs; extra leaves out the gradients too."
)


class HeadShape(NamedTuple):
    tokens: int
    hidden: int
    vocabulary: int

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens x {self.hidden:,} x {self.vocabulary:,}"


HEAD_SHAPES = {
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


def run(config: RunConfig, settings: dict[str, str]) -> None:
    """`settings` are the `bench.KEY=VALUE` arguments, without the prefix."""
    for key in settings:
        require(
            key in KERNEL_DEFAULTS, f"ablate bench kernel has no key 'bench.{key}'. {suggest(key, KERNEL_DEFAULTS)}"
        )
    settings = KERNEL_DEFAULTS | settings
    device, repeats = pick_device(config.runtime), _count("repeats", settings["repeats"], _FEWEST_REPEATS)
    precision = settings["precision"] or precision_name(pick_precision(config.runtime, device))
    require(precision in DTYPES, f"bench.precision cannot be '{precision}'. {suggest(precision, DTYPES)}")
    options = {name: Component(target=target, name=name) for name, target in _SHIPPED.items()}
    options[config.kernel.name] = config.kernel
    chosen = split_commas(settings["kernels"])
    for name in chosen:
        require(name in options, f"bench.kernels has no '{name}'. {suggest(name, options)}")
    shapes = [_shape(name, config, device) for name in split_commas(settings["shapes"]) or ["model"]]
    if settings["tokens"]:
        counts = [_count("tokens", text, 1) for text in split_commas(settings["tokens"])]
        shapes = [shape._replace(tokens=count) for shape in shapes for count in counts]
    for shape in shapes:
        _require_memory(shape, device)

    prepare_process(config.runtime)
    kernels = {}
    for name in chosen or options:
        try:
            kernels[name] = build_kernel(options[name])
        except UsageError as error:
            if chosen or name == config.kernel.name:
                raise
            print(f"Left out: {error}")
    for shape in shapes:
        print(f"{shape}, {precision}, forward and backward, {repeats} repeats on {timed_on(device)}", flush=True)
        objective = config.objective.build(config.objective)
        costs = measure_costs(kernels, objective, shape, device, DTYPES[precision], repeats)
        print(cost_table(costs, intervals=True), end="\n\n")
    print(_LEGEND)


def _count(key: str, text: str, least: int) -> int:
    valid = re.fullmatch(r"[0-9]{1,9}", text) and int(text) >= least
    require(valid, f"bench.{key} must be a whole number of at least {least}, not '{text}'.")
    return int(text)


def _shape(name: str, config: RunConfig, device: torch.device) -> HeadShape:
    if re.fullmatch(r"([1-9][0-9]{0,8}x){2}[1-9][0-9]{0,8}", name):
        return HeadShape(*map(int, name.split("x")))
    if name != "model":
        hint = suggest(name, ["model", *HEAD_SHAPES])
        require(name in HEAD_SHAPES, f"bench.shapes takes names or TOKENSxHIDDENxVOCABULARY, not '{name}'. {hint}")
        return HEAD_SHAPES[name]
    from transformers import AutoConfig

    from ablation.model.hub_cache import location

    found = location(config.model)
    try:
        model = AutoConfig.from_pretrained(found, revision=config.model.revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot read the shapes of model.name={config.model.name}: {str(error).splitlines()[0]} "
            "Name a model, or a shape such as bench.shapes=2048x576x49152."
        ) from error
    text = model.get_text_config()
    return HeadShape(8192 if device.type == "cuda" else 2048, text.hidden_size, text.vocab_size)


def _require_memory(shape: HeadShape, device: torch.device) -> None:
    """A GPU reports running out of memory, kernel by kernel. On the CPU the process would be killed instead."""
    # Four sets of fp32 logits, of which the reference holds three, and four of the head and of the hidden states.
    needed = 16 * (shape.tokens * shape.vocabulary + shape.hidden * (shape.vocabulary + shape.tokens))
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    require(
        device.type == "cuda" or needed <= present,
        f"{shape} needs about {needed / 2**30:,.0f} GiB, and this machine has {present / 2**30:.0f}. "
        "Lower bench.tokens, or use a GPU.",
    )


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
    width = -(-shape.tokens // _GROUP_SIZE)
    tokens = torch.randint(shape.vocabulary, (_GROUP_SIZE, width), generator=generator, device=device)
    mask = (torch.arange(tokens.numel(), device=device) < shape.tokens).view_as(tokens)
    reference = torch.full(mask.shape, -10.0, device=device)
    batch = objective.batch(mask, random(_GROUP_SIZE), group_size=_GROUP_SIZE, max_tokens=width, ref_logps=reference)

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
    seconds = interleaved_seconds(work, repeats, device, warmups=int(device.type == "cuda"))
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


def cost_table(costs: Costs, *, intervals: bool) -> str:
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
