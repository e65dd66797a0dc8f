"""Opens a folder. Commands see every folder as a sweep: a whole study for each setting, of which there may be one."""

from dataclasses import dataclass, replace
from pathlib import Path

from ablation.errors import require
from ablation.storage.files import read_json
from ablation.storage.schema import from_plain
from ablation.study.record.imported import is_imported
from ablation.study.record.plan import SETTINGS, read_plan
from ablation.study.record.study import Study

SWEEP_PLAN = "settings.json"


@dataclass(frozen=True, kw_only=True)
class SweepPlan:
    """Hours are kept in the settings' own plans, and the budget is their sum."""

    command: str
    folders: dict[str, str]  # under `SETTINGS`, by the setting's name


@dataclass(frozen=True)
class Sweep:
    """Studies under one budget. If no frozen key is swept there is one, named "", in `folder` itself."""

    folder: Path
    command: str
    studies: dict[str, Study]  # by setting

    @classmethod
    def of(cls, study: Study) -> "Sweep":
        return cls(study.folder, study.plan.command, {"": study})

    def reread(self) -> "Sweep":
        return replace(self, studies={name: study.reread() for name, study in self.studies.items()})

    @property
    def has_settings(self) -> bool:
        return "" not in self.studies

    @property
    def first(self) -> Study:
        """It stands for all of them in what no setting changes, such as the launcher."""
        return next(iter(self.studies.values()))

    @property
    def budget_hours(self) -> float:
        return sum(study.plan.budget_hours for study in self.studies.values())

    @property
    def spent_hours(self) -> float:
        return sum(study.spent_hours for study in self.studies.values())


def read_study(folder: Path) -> Study:
    """Raises UsageError if `folder` holds no study."""
    require(
        not is_imported(folder),
        f"{folder} holds runs that were trained elsewhere and imported, so it has no jobs to follow, resume, extend or "
        "stop. `ablate report` gives its verdicts. To add runs, repeat `ablate import-runs` with a new --out.",
    )
    return Study(folder.absolute(), read_plan(folder), []).reread()


def read_sweep(folder: Path) -> Sweep:
    if not (path := folder / SWEEP_PLAN).is_file():
        return Sweep.of(read_study(folder))
    plan = from_plain(SweepPlan, read_json(path), str(path))
    studies = {name: read_study(folder / SETTINGS / own) for name, own in plan.folders.items()}
    return Sweep(folder.absolute(), plan.command, studies)


def home_of(study: Study) -> Path:
    """The folder that its user knows: that of its sweep, if it is one setting of several."""
    above = study.folder.parent.parent
    return above if study.plan.settings > 1 and (above / SWEEP_PLAN).is_file() else study.folder
