"""`ablate resume DIR`: finish a study, or a single run, from its frozen plan."""

from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablation.cli.compose import compose_config, compose_with_hydra, parse_overrides, resolve
from ablation.cli.terminal import Terminal
from ablation.cli.views import say
from ablation.errors import UsageError, require
from ablation.runner import finish
from ablation.study.launch import slurm
from ablation.study.launch.control import reopen
from ablation.study.launch.slurm_options import checked_keys, store_keys
from ablation.study.planning.frozen import check_unchanged, freeze_code
from ablation.study.record.plan import Plan
from ablation.study.record.study import Study
from ablation.study.store import read_sweep

_LAUNCHER, _STEP = "hydra.launcher.", "study.step_sbatch"
_PLANNED_TIME = "hydra.launcher.timeout_min=null"  # the stock launcher has no such value


def main(argv: list[str]) -> int:
    parser = ArgumentParser(
        prog="ablate resume",
        usage="ablate resume DIR [--retry-failed] [hydra.launcher.KEY=VALUE ...]",
        description="Finish a study or a run. No finished run is repeated. On Slurm it takes new values for the keys "
        "of hydra.launcher and study.step_sbatch, and submits the jobs that are waiting again with them.",
    )
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--retry-failed", action="store_true", help="try failed jobs again; earlier attempts are kept")
    arguments, words = parser.parse_known_args(argv)
    changes = _launcher_changes(words)
    sweep = read_sweep(arguments.folder)
    studies = sweep.studies
    launchers = {name: checked_keys(study, changes) for name, study in studies.items() if changes}
    for note in dict.fromkeys(note for study in studies.values() for note in require_unchanged(study)):
        say(f"Note: {note}")
    for name, study in studies.items():
        freeze_code(study.folder, study.plan.arms)
        if changes:
            store_keys(study, launchers[name])
            slurm.withdraw_waiting(study)
        reopen(study, retry_failed=arguments.retry_failed)
    return finish(sweep.reread(), Terminal())


def require_unchanged(study: Study) -> list[str]:
    """Returns what has changed since planning, and is only worth a note."""
    notes = check_unchanged(study)
    _check_tolerances(study.plan)
    return notes


def _launcher_changes(words: list[str]) -> dict[str, Any]:
    """By the launcher's key, with `study.step_sbatch` as one more."""
    frozen = [word for word in words if not word.lstrip("+").startswith((_LAUNCHER, f"{_STEP}."))]
    require(
        not frozen,
        f"resume runs the frozen plan, and cannot take {' '.join(frozen)}. It can change the keys of hydra.launcher "
        "and study.step_sbatch, and `ablate extend` adds hours or arms.",
    )
    if not words:
        return {}
    keys = [override.key_or_group for override in parse_overrides(words)]
    # A key inside a mapping is new to the stock launcher, even if the study has it already.
    given = [
        f"++{word.lstrip('+')}" if key.count(".") > 2 or key.startswith(_STEP) else word
        for word, key in zip(words, keys, strict=True)
        if word != _PLANNED_TIME
    ]
    composed = compose_with_hydra(["hydra/launcher=submitit_slurm", *given])
    values = resolve(composed.hydra.launcher) | {"step_sbatch": resolve(composed.study.step_sbatch)}
    values |= {"timeout_min": None} if _PLANNED_TIME in words else {}
    named = {"step_sbatch" if key.startswith(_STEP) else key.split(".")[2] for key in keys}
    return {name: values[name] for name in named if name in values}


def _check_tolerances(plan: Plan) -> None:
    """Jobs never read YAML, but whoever has edited the tolerances expects the new ones to count."""
    gate = plan.config.gate
    with suppress(UsageError):  # the config files may be gone, and the frozen plan needs none
        overrides = [override for override in plan.overrides if override.lstrip("+").startswith(("gate", "study="))]
        gate = compose_config(overrides, plan.config_dir if Path(plan.config_dir or "").is_dir() else None).gate
    require(
        not plan.jobs_of("gate") or gate == plan.config.gate,
        "The gate's tolerances in the config files have changed since planning. Put them back, or start a new study.",
    )
