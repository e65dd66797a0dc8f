"""`ablation.run_study`: what `ablate -m` does, from a program or a notebook."""

import shlex
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from ablation.cli.arms import first_values
from ablation.cli.compose import compose_with_hydra, split_arguments
from ablation.cli.plan import is_study_sweeper, plan_sweep
from ablation.cli.terminal import Terminal
from ablation.errors import require
from ablation.report.imported import ImportedTables
from ablation.report.loading import JointTables, load_study
from ablation.report.tables import Tables
from ablation.runner import finish


def run_study(
    overrides: str | Sequence[str],
    *,
    config_dir: str | PathLike[str] | None = None,
    folder: str | PathLike[str] | None = None,
) -> Tables | JointTables | ImportedTables:
    """Plans and runs a study, and returns what `load_study` would. Its `folder` attribute says where it is.

    Bad input raises a ValueError. A run that fails is a row of `runs`, as it is for the command.
    """
    words = shlex.split(overrides) if isinstance(overrides, str) else list(map(str, overrides))
    words += ["--config-dir", str(config_dir)] if config_dir else []
    words, own_options = split_arguments([word for word in words if word not in ("-m", "--multirun")])
    composed = compose_with_hydra(first_values(words, own_options), own_options)
    require(
        is_study_sweeper(composed) and composed.hydra.launcher._target_.endswith((".BasicLauncher", ".SlurmLauncher")),
        "run_study runs a study on this machine or on Slurm. For another sweeper or launcher, use `ablate -m`.",
    )
    home = Path(folder or composed.hydra.sweep.dir).expanduser().absolute()
    sweep = plan_sweep(words, own_options, home)
    try:
        finish(sweep, Terminal())
    except SystemExit:  # the command's way to end after Ctrl-C, which would close a notebook's kernel
        raise KeyboardInterrupt from None
    return load_study(home)
