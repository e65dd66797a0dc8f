"""Puts what `ablate doctor` measured in the place of a plan's estimates."""

from dataclasses import replace
from pathlib import Path

from ablation.errors import require
from ablation.host import machine
from ablation.study.budget.memory import largest, run_configs, run_memory
from ablation.study.record.doctor import Examination, Measured, implementation_key, read_examination, setup_of
from ablation.study.record.plan import Correction, Estimate, Plan, Sizing

_MIB = 2**20


def with_measurements(plan: Plan) -> Plan:
    """`plan` itself without `study.measured`."""
    if not (name := plan.config.study.measured) or not plan.sizing:
        return plan
    found = read_examination(Path(name).expanduser())
    _require_same_setup(plan, found, name)
    keys = {arm.name: implementation_key(arm.config) for arm in plan.trainable_implementations}
    measured = {arm: found.implementations[key] for arm, key in keys.items() if key in found.implementations}
    require(
        measured,
        f"study.measured={name} holds no step of {' or '.join(keys)} with this plan's kernel, update, rollout and "
        "trainer. Run `ablate doctor` with this study's overrides, and mend what it finds.",
    )
    here = set(machine.visible_gpus().values()) if plan.slurm is None and plan.device == "cuda" else set()
    failed = [finding.subject for finding in found.findings if not finding.passed]
    missing = [arm for arm in keys if arm not in measured]
    doubts = {
        f"has no step of {', '.join(missing)}, whose price is an estimate": missing,
        f"reports failures ({', '.join(failed)}), which the study may meet too": failed,
        f"was measured on {found.device}, and this machine has {', '.join(sorted(here))}": here - {found.device},
    }
    return replace(
        plan,
        estimate=_priced(plan, found, measured),
        sizing=_corrected(plan, plan.sizing, found),
        warnings=(*plan.warnings, *(f"study.measured {doubt}." for doubt, applies in doubts.items() if applies)),
    )


def _require_same_setup(plan: Plan, found: Examination, name: str) -> None:
    then = found.setup | {"the kind of device": found.device_type}
    now = setup_of(plan.config) | {"the kind of device": plan.device}
    changes = [f"{key} was {then.get(key)}, and is {value}" for key, value in now.items() if then.get(key) != value]
    require(
        not changes,
        f"study.measured={name} was measured on another set-up: {'; '.join(changes)}. "
        "Run `ablate doctor` with this study's overrides, or leave study.measured out.",
    )


def _priced(plan: Plan, found: Examination, measured: dict[str, Measured]) -> Estimate:
    guess, runtime = plan.estimate, plan.config.runtime
    steps = {name: each.step_seconds * runtime.world_size for name, each in measured.items()}
    # An arm that was not measured is taken to be as far from its estimate as the others are.
    scale = sum(steps.values()) / sum(guess.steps[name] for name in steps)
    steps = {name: steps.get(name, scale * seconds) for name, seconds in guess.steps.items()}
    starts = [each.startup_seconds for each in measured.values()]
    startup = min(guess.startup, *starts) if guess.engine_start else max(starts)
    # The reserve for evaluating comes from the base model's evaluation, which may hold fewer devices than a run.
    alone = runtime.world_size // plan.devices(plan.base_job)
    evaluation = alone * found.evaluation_seconds if found.evaluation_seconds else guess.evaluation
    return replace(
        guess,
        startup=startup,
        engine_start=max(starts) - startup,
        steps=steps,
        timed_steps={name: seconds * steps[name] / guess.steps[name] for name, seconds in guess.timed_steps.items()},
        gate=startup + scale * (guess.gate - guess.startup),
        evaluation=evaluation,
        mark=guess.mark * evaluation / guess.evaluation,
        saving=found.checkpoint_seconds or guess.saving,
        measured_on=found.device,
    )


def _corrected(plan: Plan, sizing: Sizing, found: Examination) -> Sizing:
    """The doctor's peak is that of the hungriest arm."""
    if found.device_memory_mb and not sizing.device_bytes:
        sizing = replace(sizing, device_bytes=found.device_memory_mb * _MIB)
    configs = [(implementation_key(config), config) for arm in plan.arms for config in run_configs(plan.arms, arm)]
    corrections = {}
    for key, measured in found.implementations.items():
        if own := [run_memory(config, sizing, plan.device) for its, config in configs if its == key]:
            guess = largest(own)
            peak, host = measured.peak_memory_mb / guess.peak_mb, measured.peak_host_memory_mb * _MIB / guess.host
            # Beside a GPU, a run also keeps copies on the host that the doctor has no need of.
            corrections[key] = Correction(peak, max(1.0, host)) if plan.device == "cuda" else Correction(host=peak)
    return replace(sizing, corrections=corrections)
