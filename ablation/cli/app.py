"""The Hydra application: one run, or with `-m` a sweep."""

import os
import sys
from contextlib import chdir
from enum import Enum
from pathlib import Path

import hydra
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ablation.cli.arms import command_line, first_values
from ablation.cli.commands import complain
from ablation.cli.compose import (
    compose_with_hydra,
    config_dir_of,
    freeze,
    freeze_plain,
    own_overrides,
    resolve,
    split_arguments,
    with_hydra_defaults,
)
from ablation.cli.plan import grid_total, is_study_sweeper, memory_line
from ablation.cli.sweeper import register_sweeper
from ablation.cli.terminal import Terminal
from ablation.cli.views import say
from ablation.config import RunConfig
from ablation.config.support import check_supported
from ablation.errors import UsageError, require
from ablation.runner import finish
from ablation.study.planning.draft import Request
from ablation.study.planning.sweep import create_sweep, require_unused
from ablation.study.record.waves import Arm

_MULTIRUN = ("-m", "--multirun")
_SHOWING_FLAGS = ("--cfg", "-c", "--package", "-p", "--info", "-i", "--resolve", "--hydra-help")
_SHOWING_VALUES = ("job", "hydra", "all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class RunUnfinished(Exception):
    """Tells Hydra that a run did not complete. Its cause has been printed."""


def main(argv: list[str]) -> int:
    showing, rest = _take_showing_flags(argv)
    overrides, config_dir = split_arguments([word for word in rest if word not in (*_MULTIRUN, "-r", "--run")])
    flags = ["--config-dir", config_dir] if config_dir else []
    multirun = bool(set(_MULTIRUN) & set(rest))
    # Composed before Hydra does, which would answer bad input with a stack trace, or after making its folder.
    baseline = first_values(overrides, config_dir) if multirun or showing else overrides
    composed = compose_with_hydra(baseline, config_dir)
    # Optuna minimises unless told otherwise. Its own default is an enum, and whatever a user writes is text.
    aim = ["hydra.sweeper.direction=maximize"] if isinstance(composed.hydra.sweeper.get("direction"), Enum) else []
    if showing:
        return start_hydra([*with_hydra_defaults(baseline), *aim, *flags, *showing])
    if not multirun and composed.hydra.mode != RunMode.MULTIRUN:
        _check_single(composed, config_dir)
    elif not is_study_sweeper(composed):
        _require_no_arms(freeze(composed, [Path(config_dir).resolve()] if config_dir else []))
        # Hydra would write its own files over an earlier grid's before any job could refuse.
        if folder := OmegaConf.select(composed, "hydra.sweep.dir", throw_on_resolution_failure=False):
            require_unused(Path(folder))
            require_unused(Path(folder, "0"))
        say(grid_total(overrides, config_dir))
    return start_hydra([*with_hydra_defaults(overrides), *aim, *flags, *(["--multirun"] if multirun else [])])


def run_one(composed: DictConfig) -> float | None:
    """Hydra's task function. Returns dev success to a sweeper that optimises, and held-out success otherwise."""
    own = HydraConfig.get()
    if own.mode == RunMode.MULTIRUN:
        return _run(composed, own)
    try:  # to an exception, Hydra would add a line of its own
        return _run(composed, own)
    except UsageError as error:
        sys.exit(complain(str(error), status=2))
    except RunUnfinished:
        sys.exit(1)


def _run(composed: DictConfig, own: HydraConf) -> float | None:
    config_dir, overrides = config_dir_of(own), own_overrides(own)
    # Any sweeper but the plain grid may choose by what it is given, and held-out items must choose nothing.
    optimised = own.mode == RunMode.MULTIRUN and not own.sweeper._target_.endswith(".BasicSweeper")
    with chdir(own.runtime.cwd):
        folders = [Path(config_dir)] if config_dir else []
        config = freeze_plain(resolve(composed), dict(own.runtime.choices), folders, overrides)
        _require_no_arms(config)
        request = Request(
            single=True,
            command=command_line(own.overrides.task, config_dir),
            overrides=tuple(overrides),
            config_dir=config_dir,
            arms=(Arm(stage=2, name="baseline", overrides=(), config=config),),
            seeds=(config.seed,),
            split="dev" if optimised else "held_out",
        )
        sweep = create_sweep({"": request}, Path(own.runtime.output_dir))
    say(memory_line(sweep.first.plan))
    status, result = finish(sweep, Terminal()), sweep.first.reread().runs[0].result
    if optimised and result.is_final:  # a setting that diverges scores 0, and the search goes on
        return result.dev_success
    if status:
        raise RunUnfinished
    return result.held_out_success


def _take_showing_flags(argv: list[str]) -> tuple[list[str], list[str]]:
    """Splits off Hydra's flags that print something in place of running, with their values."""
    showing: list[str] = []
    rest: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        is_value = previous in ("--package", "-p") or (previous in _SHOWING_FLAGS and word in _SHOWING_VALUES)
        (showing if is_value or word.partition("=")[0] in _SHOWING_FLAGS else rest).append(word)
    require(showing != ["--resolve"], "--resolve goes with --cfg job.")
    return showing, rest


def _check_single(composed: DictConfig, config_dir: str | None) -> None:
    launcher = composed.hydra.runtime.choices["hydra/launcher"]
    _require_no_arms(config := freeze(composed, [Path(config_dir).resolve()] if config_dir else []))
    check_supported(config)
    require(
        launcher == "basic",
        f"hydra/launcher={launcher} works only with -m (--multirun); without it Hydra would train here. Add -m.",
    )
    require_unused(Path(resolve(composed.hydra.run)["dir"]))


def _require_no_arms(config: RunConfig) -> None:
    require(
        not (config.study.stage1 or config.study.stage2 or config.study.seeds),
        "This study names its arms or seeds, which only the study sweeper runs. Use -m, without hydra/sweeper=basic.",
    )
    require(not config.study.tune, "Only the study sweeper runs study.tune. Use -m, without hydra/sweeper=basic.")


def start_hydra(arguments: list[str]) -> int:
    register_sweeper()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # errors come back here instead of being printed with a trace
    sys.argv = [sys.argv[0], *arguments]
    try:
        hydra.main("pkg://ablation.conf", "config", version_base="1.3")(run_one)()
    except RunUnfinished:
        return 1
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(" ".join(str(error).partition("Config search path")[0].split())) from error
    return 0
