"""`ablate bench kernel`."""

import os
import re

import torch

from ablation.bench.kernel_costs import SHAPES, HeadShape, measure_costs, table
from ablation.bench.settings import KERNEL_DEFAULTS
from ablation.config import Component, RunConfig
from ablation.errors import UsageError, require, suggest
from ablation.gate.case import DTYPES, precision_name
from ablation.loss.head import build_kernel
from ablation.model.device import pick_device, pick_precision, prepare_process
from ablation.text.commas import split_commas

SHIPPED = {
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
    options = {name: Component(target=target, name=name) for name, target in SHIPPED.items()}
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
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    for shape in shapes:
        print(f"{shape}, {precision}, forward and backward, {repeats} repeats on {hardware}", flush=True)
        objective = config.objective.build(config.objective)
        costs = measure_costs(kernels, objective, shape, device, DTYPES[precision], repeats)
        print(table(costs, intervals=True), end="\n\n")
    print(_LEGEND)


def _count(key: str, text: str, least: int) -> int:
    valid = re.fullmatch(r"[0-9]{1,9}", text) and int(text) >= least
    require(valid, f"bench.{key} must be a whole number of at least {least}, not '{text}'.")
    return int(text)


def _shape(name: str, config: RunConfig, device: torch.device) -> HeadShape:
    if re.fullmatch(r"([1-9][0-9]{0,8}x){2}[1-9][0-9]{0,8}", name):
        return HeadShape(*map(int, name.split("x")))
    if name != "model":
        hint = suggest(name, ["model", *SHAPES])
        require(name in SHAPES, f"bench.shapes takes names or TOKENSxHIDDENxVOCABULARY, not '{name}'. {hint}")
        return SHAPES[name]
    from transformers import AutoConfig

    try:
        model = AutoConfig.from_pretrained(config.model.name, revision=config.model.revision, trust_remote_code=False)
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
