"""`make gpu-check`: the kernel gate, the kernel benchmark, and packed against dense on a random model.

It runs from a checkout that has only torch, triton and transformers, with no network and nothing installed.
"""

import argparse
import random
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from ablation.bench.kernel_costs import BARE, REFERENCE, SHAPES, Costs, Shape, measure_costs, table
from ablation.bench.measure import interleaved_seconds, paired_ratio
from ablation.config import RuntimeConfig, UpdateConfig
from ablation.config.gate import GateConfig
from ablation.gate.describe import describe
from ablation.gate.kernel import KernelGate
from ablation.gate.results import GateResult
from ablation.gate.update import check_update
from ablation.model.device import pick_device, pick_precision, prepare_process
from ablation.model.policy import Policy
from ablation.objective import Objective
from ablation.records import Completion, Group, Problem
from ablation.schema import from_plain
from ablation.training.batch import make_batch
from ablation_kernels import FusedKernel, Kernel, ReferenceKernel, TritonKernel

TIME_TARGET, MEMORY_TARGET = 1.15, 0.25
REPEATS = 9
_UPDATES = {
    "dense": UpdateConfig(target="ablation.training.dense.DenseUpdate", name="dense"),
    "packed": UpdateConfig(target="ablation.training.packed.PackedUpdate", name="packed"),
}
_MODEL_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_MODEL, _SMALL_MODEL = (151_936, 896, 4864, 24, 14), (128, 32, 64, 2, 4)  # the first is Qwen2.5-0.5B's shape
# The tokens of a prompt and of the longest completion.
_LENGTHS, _SMALL_LENGTHS = [(32, 6), (128, 256)], [(12, 5)]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny shapes, on the CPU too: tries the script itself")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check"), help="where failed batches are kept")
    arguments = parser.parse_args(argv)
    device, small = pick_device(RuntimeConfig()), arguments.small
    if device.type != "cuda" and not small:
        parser.error("torch sees no GPU. To try the script on the CPU, add --small.")
    prepare_process(RuntimeConfig())
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", "with torch", torch.__version__)
    config, objective, dtype = _gate_config(), Objective.named("grpo"), pick_precision(RuntimeConfig(), device)
    kernels: dict[str, Kernel] = {REFERENCE: ReferenceKernel(), "fused": FusedKernel(), "triton": TritonKernel()}

    results = []
    for name, kernel in kernels.items():
        gate = KernelGate(kernel, objective, config, device, arguments.output / name)
        gate.check_built_in()
        results.append(gate.result(name))
        print(describe(f"kernel={name}", results[-1]), flush=True)

    for shape in [Shape(64, 32, 500)] if small else SHAPES.values():
        costs = measure_costs(kernels, objective, shape, device, dtype, REPEATS)
        print(f"\n{shape}, {dtype}", table(costs), sep="\n", flush=True)
    print(*_targets(costs), "", sep="\n")

    policy = _random_policy(_SMALL_MODEL if small else _MODEL, device, dtype)
    for prompt, completion in _SMALL_LENGTHS if small else _LENGTHS:
        groups = _random_groups(policy, prompt, completion)
        print(f"{len(groups)} groups of 8, prompts of {prompt} tokens, completions of up to {completion}")
        for name, option in _UPDATES.items():
            # Few rows, because the model's own forward pass holds all of their logits at once.
            checks = check_update(option, policy, objective, _gate_groups(groups), config, 1.0, completion)
            results.append(GateResult("update", name, tuple(checks)))
            print(describe(f"update={name}", results[-1]), flush=True)
        print(_update_times(policy, kernels["triton" if device.type == "cuda" else "fused"], groups, completion))
    return 0 if all(result.passed for result in results) else 1


def _gate_config() -> GateConfig:
    package = Path(__file__).parents[1]
    folder = package / "conf" if (package / "conf").is_dir() else package.parent / "conf"
    return from_plain(GateConfig, yaml.safe_load((folder / "gate" / "default.yaml").read_text()), "gate")


def _targets(costs: Costs) -> Iterator[str]:
    if not {BARE, REFERENCE, "triton"} <= costs.seconds.keys():
        yield "The targets for kernel=triton were not measured."
        return
    time = paired_ratio(costs.seconds[BARE], costs.seconds["triton"]).median
    memory = costs.extra("triton") / costs.extra(REFERENCE)
    for name, value, target in ("time / bare", time, TIME_TARGET), ("extra / reference", memory, MEMORY_TARGET):
        yield f"kernel=triton, {name}: {value:.2f}, target {target}: {'met' if value <= target else 'MISSED'}"


def _random_policy(sizes: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Policy:
    settings = dict(zip(_MODEL_KEYS, sizes, strict=True))
    architecture = AutoConfig.for_model("qwen2", num_key_value_heads=2, tie_word_embeddings=True, **settings)
    torch.manual_seed(0)
    with device:
        return Policy(AutoModelForCausalLM.from_config(architecture), precision=dtype)


def _random_groups(policy: Policy, prompt_tokens: int, longest: int) -> list[Group]:
    """Eight groups, of which two have no contrast. Completions share nothing but their prompt."""
    generator = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(generator.choices(range(policy.architecture.vocab_size), k=count))

    def group(index: int) -> Group:
        lengths = [longest, 1, *(generator.randint(longest // 2, longest) for _ in range(6))]
        completions = tuple(Completion(tokens(length), truncated=row == 0) for row, length in enumerate(lengths))
        rewards = tuple(float(row % 2 and index % 4 > 0) for row in range(8))
        return Group(Problem(str(index), "", ""), tokens(prompt_tokens), completions, rewards)

    return [group(index) for index in range(8)]


def _gate_groups(groups: list[Group]) -> list[Group]:
    return [replace(group, completions=group.completions[:4], rewards=group.rewards[:4]) for group in groups[:3]]


def _update_times(policy: Policy, kernel: Kernel, groups: list[Group], max_tokens: int) -> str:
    objective = Objective.named("grpo")
    batch = make_batch(groups, objective, max_tokens, policy.device)
    work = {
        name: partial(option.build(policy, kernel, objective, option, 1.0).backward, batch)
        for name, option in _UPDATES.items()
    }
    seconds = interleaved_seconds(work, REPEATS, policy.device)
    policy.model.zero_grad()
    times = ", ".join(f"{name} {1000 * median(values):.0f} ms" for name, values in seconds.items())
    return f"{times}; packed is {paired_ratio(seconds['packed'], seconds['dense'])} times as fast\n"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
