"""What a sweep costs under a sweeper that is not the study's: each of its jobs is a run with a budget of its own."""

from collections.abc import Sequence
from math import prod

from omegaconf import DictConfig

from ablation.cli.arms import choices_of, first_values, last_of_each_key, with_sweeper_params
from ablation.cli.compose import compose_with_hydra


def is_study_sweeper(composed: DictConfig) -> bool:
    return composed.hydra.sweeper._target_.endswith(".StudySweeper")


def grid_total(overrides: Sequence[str], config_dir: str | None) -> str:
    overrides = with_sweeper_params(overrides, config_dir)
    composed = compose_with_hydra(shared := first_values(overrides, config_dir), config_dir)
    sweeper = composed.hydra.sweeper
    sweeps = [override for override in last_of_each_key(overrides) if override.is_sweep_override()]
    hours = [composed.budget.hours]
    for sweep in (
        sweep for sweep in sweeps if sweep.key_or_group in ("budget", "budget.hours") and sweep.is_discrete_sweep()
    ):
        hours = [compose_with_hydra([*shared, one], config_dir).budget.hours for one in choices_of(sweep, config_dir)]
    each = f"budget.hours={','.join(f'{value:g}' for value in hours)} of its own"
    if sweeper._target_.endswith(".BasicSweeper"):
        runs = prod(len(choices_of(sweep, config_dir)) for sweep in sweeps)
        total = runs * sum(hours) / len(hours)
    elif runs := sweeper.get("n_trials"):
        total = runs * max(hours)
    else:
        return f"This sweeper gives every run {each}, however many it launches."
    return f"This sweeper launches {runs:,} separate run(s), each with {each}: up to {total:,g} device-hours in all."
