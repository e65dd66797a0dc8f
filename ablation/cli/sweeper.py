"""The Hydra Sweeper plugin behind `ablate -m`: it plans a two-stage study and sees it through."""

import logging
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from ablation.cli.compose import config_dir_of, own_overrides
from ablation.cli.plan import plan_sweep
from ablation.cli.terminal import Terminal
from ablation.runner import finish
from ablation.study.launch import local
from ablation.study.launch.schedule import advance, close_unstarted, reserve_jobs
from ablation.study.record.processes import python_command
from ablation.study.record.study import Study

_PLUGIN_MODULE = "hydra_plugins.grpo_ablation"


class StudySweeper(Sweeper):
    __module__ = _PLUGIN_MODULE

    def __init__(self, params: object = None) -> None:
        """`params` is read with the command line, as `ablate plan` reads it."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._config = hydra_context, config
        self._launched = 0

    def sweep(self, arguments: list[str]) -> None:
        own = self._config.hydra
        if not own.verbose:
            logging.getLogger().setLevel(logging.WARNING)  # Hydra lets every library's chatter through
        sweep = plan_sweep(own_overrides(own), config_dir_of(own), Path(own.sweep.dir))
        is_ours = own.launcher._target_.endswith((".SlurmLauncher", ".BasicLauncher"))
        drive = local.drive if is_ours else self._drive_with_launcher
        if status := finish(sweep, Terminal(), drive):
            raise SystemExit(status)

    def _drive_with_launcher(self, study: Study) -> Iterator[Study]:
        """Any other launcher blocks until a batch is done, so jobs go to it in batches of `study.workers`."""
        while True:
            study, due = advance(study.reread())
            yield study
            if not due:
                yield from local.drive(study)  # waits for any attempt that the launcher left behind
                return
            attempts = reserve_jobs(study, due[: study.plan.workers])
            names = {self._launched + index: attempt.folder.name for index, attempt in enumerate(attempts)}
            launcher = Plugins.instance().instantiate_launcher(
                hydra_context=self._context, task_function=partial(_supervise, study.folder, names), config=self._config
            )
            if attempts:
                launcher.launch([[] for _ in attempts], initial_job_idx=self._launched)
            self._launched += len(attempts)
            close_unstarted(study, attempts, "Its launcher did not start it.")


def register_sweeper() -> None:
    """Hydra builds only plugins that are named under `hydra_plugins`.

    Giving this one that name here, instead of installing a file there, works in editable installs too, and spares
    every other Hydra application its import.
    """
    sys.modules[_PLUGIN_MODULE] = sys.modules[__name__]
    Plugins.instance().register(StudySweeper)


def _supervise(study: Path, attempts: dict[int, str], _recomposed: DictConfig) -> None:
    attempt = attempts[HydraConfig.get().job.num]
    subprocess.run(python_command("ablation.study.launch.supervisor", study, attempt), check=False)
