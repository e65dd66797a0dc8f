"""Gates one stage-1 option of a run's config."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ablation.config import RunConfig
from ablation.errors import require
from ablation.files import write_json
from ablation.gate.capture import capture_groups, captured_case, short_decoding, short_prompts, write_groups
from ablation.gate.case import precision_name
from ablation.gate.case_files import read_case
from ablation.gate.kernel import KernelGate
from ablation.gate.results import GROUPS, Check, GateResult
from ablation.gate.rollout import RolloutGate
from ablation.gate.update import check_update
from ablation.head_loss import build_kernel
from ablation.model.device import pick_device
from ablation.model.policy import load_policy


def needs_model(group: str, config: RunConfig) -> bool:
    return group != "kernel" or config.gate.capture


def check_option(group: str, config: RunConfig, data: Path, folder: Path) -> GateResult:
    """`data` holds the frozen splits. The batches of failed checks are kept in `folder`."""
    require(group in GROUPS, f"The gate covers {', '.join(GROUPS)}; not {group}.")
    if group == "kernel":
        return _check_kernel(config, data, folder)
    checks = (
        _check_rollout(config, data, folder) if group == "rollout" else _check_gradients(group, config, data, folder)
    )
    return GateResult(group, getattr(config, group).name, tuple(checks))


def _check_kernel(config: RunConfig, data: Path, folder: Path) -> GateResult:
    objective, device = config.objective.build(config.objective), pick_device(config.runtime)
    own_cases = [
        read_case(Path(path), config.sampling.group_size, config.objective.beta) for path in config.gate.batches
    ]
    try:
        kernel = build_kernel(config.kernel)
    except Exception as error:
        return GateResult("kernel", config.kernel.name, (Check.raised("start", "any", error),))
    gate = KernelGate(kernel, objective, config.gate, device, folder)
    if config.gate.capture:
        policy = load_policy(config.model, config.runtime, config.seed)
        case = captured_case(config, policy, objective, capture_groups(config, policy, data))
        precision = precision_name(policy.precision)
        del policy
        # In the run's precision only: the others are slow at a real head's size, and on some CPUs very slow.
        gate.check(case, [precision])
    else:
        gate.note("No batch was captured from the model (gate.capture=false).")
    gate.check_built_in()
    for case in own_cases:
        gate.check(case, config.gate.precisions)
    return gate.result(config.kernel.name)


def _check_gradients(group: str, config: RunConfig, data: Path, folder: Path) -> list[Check]:
    policy = load_policy(config.model, config.runtime, config.seed)
    groups = capture_groups(config, policy, data)
    if group == "update":
        objective, decoding = config.objective.build(config.objective), config.decoding
        checks = check_update(
            config.update, policy, objective, groups, config.gate, decoding.temperature, decoding.max_tokens
        )
    else:
        try:
            from ablation.gate.trainer import check_trainer

            checks = check_trainer(config, policy, groups)
        except Exception as error:
            checks = [Check.raised("start", precision_name(policy.precision), error)]
    if not all(check.passed for check in checks):
        write_groups(groups, folder / "groups.json")
    return _pointing_to(folder / "groups.json", checks)


def _check_rollout(config: RunConfig, data: Path, folder: Path) -> list[Check]:
    policy = load_policy(config.model, config.runtime, config.seed)
    gate = RolloutGate(policy, short_decoding(config), config.gate, config.seed)
    gate.check(config.rollout, [prompt for _, prompt in short_prompts(config, policy, data)])
    if not all(check.passed for check in gate.checks):
        samples = [{"prompt": prompt, "completion": completion} for prompt, completion in gate.samples]
        write_json(folder / "samples.json", {"samples": samples})
    return _pointing_to(folder / "samples.json", gate.checks)


def _pointing_to(kept: Path, checks: Sequence[Check]) -> list[Check]:
    return [check if check.passed else replace(check, replay=str(kept)) for check in checks]
