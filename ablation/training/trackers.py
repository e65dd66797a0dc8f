"""Mirrors of the step metrics. The files remain the record, so a tracker that fails never costs a run."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ablation.config import RunConfig
from ablation.errors import UsageError
from ablation.metrics import METRICS, StepRecord
from ablation.storage.schema import digest, to_plain

_log = logging.getLogger(__name__)


class Tracker:
    """Mirrors nothing. Subclass it for a service of your own."""

    def __init__(self, config: RunConfig, folder: Path) -> None:
        pass

    def log(self, step: int, metrics: dict[str, float]) -> None:
        pass

    def close(self) -> None:
        pass


class TensorBoard(Tracker):
    def __init__(self, config: RunConfig, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases(Tracker):
    def __init__(self, config: RunConfig, folder: Path, project: str | None, entity: str | None, mode: str) -> None:
        os.environ.setdefault("WANDB_SILENT", "true")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # which is sent even by an offline run
        import wandb

        folder = folder.resolve()
        study = folder.parents[1].name if folder.parent.name == "runs" else None
        own_id = digest(str(folder))[:16]  # so that a resumed run continues its curves
        # What is passed to `init` overrides the environment, so a default is passed only where that is silent.
        defaults: dict[str, tuple[str, Any]] = {
            "WANDB_PROJECT": ("project", "grpo-ablation"),
            "WANDB_DIR": ("root_dir", str(folder)),
            "WANDB_NAME": ("run_name", folder.name),
            "WANDB_RUN_GROUP": ("run_group", study),
            "WANDB_RUN_ID": ("run_id", own_id),
            "WANDB_RESUME": ("resume", "allow"),
            "WANDB_INIT_TIMEOUT": ("init_timeout", 15),  # these waits are paid from the allowance
            "WANDB_LOGIN_TIMEOUT": ("login_timeout", 1),
        }
        settings = dict(default for variable, default in defaults.items() if not os.environ.get(variable))
        chosen = {
            "project": project,
            "entity": entity,
            "mode": None if mode == "online" else mode,  # it is W&B's default, and must not undo a user's "offline"
            "run_id": study and own_id,  # under one id, a study's runs would overwrite each other
        }
        settings |= {key: value for key, value in chosen.items() if value}
        self._run = wandb.init(config=to_plain(config), settings=wandb.Settings(**settings))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step)

    def close(self) -> None:
        self._run.finish()


class Mirror:
    """Sends step records to the configured tracker, and drops it with a warning once it fails."""

    def __init__(self, config: RunConfig, folder: Path) -> None:
        self._name = config.tracker.name
        self._tracker = self._silent = Tracker(config, folder)
        with self._guarded():
            self._tracker = config.tracker.build(config, folder)

    def log(self, record: StepRecord) -> None:
        values = {name: getattr(record, name) for name in METRICS}
        values |= {f"outcomes/{name}": count for name, count in record.outcomes.items()} | record.own_metrics
        metrics = {name: value for name, value in values.items() if isinstance(value, int | float)}
        with self._guarded():
            self._tracker.log(record.step, metrics)

    def close(self) -> None:
        with self._guarded():
            self._tracker.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            self._tracker = self._silent
            _log.warning("tracker=%s failed, and the run goes on without it: %r", self._name, error)
