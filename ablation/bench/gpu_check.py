"""`make gpu-check`: gates and times the kernels, the updates and decoding, and resumes a run, on random models.

It runs from a checkout that has only torch, triton and transformers, with no network and nothing installed.
"""

import argparse
import random
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from ablation.bench.gpu_rollouts import check_rollouts, decoding_speed
from ablation.bench.gpu_setup import QWEN_0_5B, QWEN_1_5B, TINY, RandomModelSize, random_policy
from ablation.bench.gpu_steps import check_steps
from ablation.bench.kernel_costs import BARE, REFERENCE, SHAPES, Costs, HeadShape, measure_costs, table
from ablation.bench.measure import interleaved_seconds
from ablation.config import RunConfig, RuntimeConfig, UpdateConfig
from ablation.config.defaults import shipped_config
from ablation.gate.describe import describe
from ablation.gate.kernel import KernelGate
from ablation.gate.results import Check, GateResult
from ablation.gate.update import check_update
from ablation.loss.objective import Objective
from ablation.model.device import pick_device, pick_precision, prepare_process
from ablation.model.policy import Policy
from ablation.records import Completion, Group, Problem
from ablation.stats.ratios import mean_ratio
from ablation.training.batch import make_batch
from ablation_kernels import FusedKernel, Kernel, ReferenceKernel, TritonKernel

TIME_TARGET, MEMORY_TARGET = 1.15, 0.25
REPEATS = 9
_UPDATES = {
    "dense": UpdateConfig(target="ablation.training.dense.DenseUpdate", name="dense"),
    "packed": UpdateConfig(target="ablation.training.packed.PackedUpdate", name="packed"),
}


class _Sizes(NamedTuple):
    heads: list[HeadShape]
    trained: RandomModelSize
    decoded: RandomModelSize
    updates: list[tuple[int, int]]  # the tokens of a prompt and of the longest completion
    prompt_tokens: int  # these are of rollouts
    max_tokens: int
    stop: str  # what the tokens that end a completion hold
    groups: int  # of a whole step
    repeats: int


_FULL = _Sizes([*SHAPES.values()], QWEN_0_5B, QWEN_1_5B, [(32, 6), (128, 256)], 128, 256, "00>", 8, REPEATS)
_SMALL = _Sizes([HeadShape(64, 32, 500)], TINY, TINY, [(12, 5)], 6, 4, "0>", 4, 1)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny shapes, on the CPU too: tries the script itself")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="the parts to run")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check"), help="where failed batches are kept")
    arguments = parser.parse_args(argv)
    device, sizes = pick_device(RuntimeConfig()), _SMALL if arguments.small else _FULL
    if device.type != "cuda" and not arguments.small:
        parser.error("torch sees no GPU. To try the script on the CPU, add --small.")
    prepare_process(RuntimeConfig())
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", "with torch", torch.__version__)
    config = shipped_config(
        {"kernel": "triton" if device.type == "cuda" else "fused"},
        rollout={"fixed_step": True},
        decoding={"max_tokens": sizes.max_tokens, "stop": [sizes.stop]},
        sampling={"prompts_per_step": sizes.groups},
    )
    passed = True
    for name in arguments.only:
        for finding in _findings(name, config, sizes, arguments.output):
            if isinstance(finding, GateResult):
                passed &= finding.passed
                finding = describe(f"{finding.group}={finding.option}", finding)
            print(finding, flush=True)
        print()
    return 0 if passed else 1


def _findings(part: str, config: RunConfig, sizes: _Sizes, output: Path) -> Iterator[GateResult | str]:
    """Time on a GPU is scarce, so one part's error does not hide the others' results."""
    try:
        yield from _PARTS[part](config, sizes, output)
    except Exception as error:
        traceback.print_exc()
        yield GateResult("part", part, (Check.raised(part, "any", error),))


def _kernels(config: RunConfig, sizes: _Sizes, output: Path) -> Iterator[GateResult | str]:
    device, objective = pick_device(config.runtime), Objective.named("grpo")
    dtype = pick_precision(config.runtime, device)
    kernels: dict[str, Kernel] = {REFERENCE: ReferenceKernel(), "fused": FusedKernel(), "triton": TritonKernel()}
    for name, kernel in kernels.items():
        gate = KernelGate(kernel, objective, config.gate, device, output / name)
        gate.check_built_in()
        yield gate.result(name)
    for shape in sizes.heads:
        costs = measure_costs(kernels, objective, shape, device, dtype, sizes.repeats)
        yield f"\n{shape}, {dtype}\n{table(costs, intervals=False)}"
    yield from _targets(costs)


def _updates(config: RunConfig, sizes: _Sizes, output: Path) -> Iterator[GateResult | str]:
    policy, objective = random_policy(sizes.trained, config), Objective.named("grpo")
    for prompt, completion in sizes.updates:
        groups = _random_groups(policy, prompt, completion)
        yield f"{len(groups)} groups of 8, prompts of {prompt} tokens, completions of up to {completion}"
        for name, option in _UPDATES.items():
            # Few rows, because the model's own forward pass holds all of their logits at once.
            checks = check_update(option, policy, objective, _gate_groups(groups), config.gate, 1.0, completion)
            yield GateResult("update", name, tuple(checks))
        yield _update_times(policy, config.kernel.build(), groups, completion, sizes.repeats)


def _rollouts(config: RunConfig, sizes: _Sizes, output: Path) -> Iterator[GateResult | str]:
    yield check_rollouts(config, random_policy(sizes.trained, config), sizes.prompt_tokens)
    timed = random_policy(sizes.decoded, config)
    yield from decoding_speed(timed, sizes.prompt_tokens, sizes.max_tokens, sizes.repeats)


def _steps(config: RunConfig, sizes: _Sizes, output: Path) -> Iterator[GateResult | str]:
    output.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output) as folder:  # the system's own may be too small for a checkpoint
        yield check_steps(config, partial(random_policy, sizes.trained, config), sizes.prompt_tokens, Path(folder))


_PARTS = {"kernels": _kernels, "updates": _updates, "rollouts": _rollouts, "steps": _steps}


def _targets(costs: Costs) -> Iterator[str]:
    if not {BARE, REFERENCE, "triton"} <= costs.seconds.keys():
        yield "The targets for kernel=triton were not measured."
        return
    time = mean_ratio(costs.seconds[BARE], costs.seconds["triton"])
    memory = costs.extra("triton") / max(1, costs.extra(REFERENCE))
    for name, value, target in ("time / bare", time, TIME_TARGET), ("extra / reference", memory, MEMORY_TARGET):
        yield f"kernel=triton, {name}: {value:.2f}, target {target}: {'met' if value <= target else 'MISSED'}"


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


def _update_times(policy: Policy, kernel: Kernel, groups: list[Group], max_tokens: int, repeats: int) -> str:
    objective = Objective.named("grpo")
    batch = make_batch(groups, objective, max_tokens, policy.device)
    work = {
        name: partial(option.build(policy, kernel, objective, option, 1.0).backward, batch)
        for name, option in _UPDATES.items()
    }
    seconds = interleaved_seconds(work, repeats, policy.device)
    policy.model.zero_grad()
    times = ", ".join(f"{name} {1000 * median(values):.0f} ms" for name, values in seconds.items())
    return f"{times}; packed is {mean_ratio(seconds['packed'], seconds['dense']):.2f} times as fast"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
