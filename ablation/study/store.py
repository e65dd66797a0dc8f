"""Opens a folder: a study, or a sweep over a frozen key, which is a whole study for each setting under one budget."""

from dataclasses import dataclass
from pathlib import Path

from ablation.storage.files import read_json
from ablation.storage.schema import from_plain
from ablation.study.record.plan import SETTINGS, read_plan
from ablation.study.record.study import Study

JOINT_PLAN = "settings.json"


@dataclass(frozen=True, kw_only=True)
class JointPlan:
    """Hours are kept in the settings' own plans, and the budget is their sum."""

    command: str
    folders: dict[str, str]  # under `SETTINGS`, by the setting's name


@dataclass(frozen=True)
class JointStudy:
    folder: Path
    plan: JointPlan
    studies: dict[str, Study]

    @property
    def budget_hours(self) -> float:
        return sum(study.plan.budget_hours for study in self.studies.values())

    @property
    def spent_hours(self) -> float:
        return sum(study.spent_hours for study in self.studies.values())


def read_study(folder: Path) -> Study:
    """Raises UsageError if `folder` holds no study."""
    return Study(folder.absolute(), read_plan(folder), []).reread()


def is_joint(folder: Path) -> bool:
    return (folder / JOINT_PLAN).is_file()


def read_joint(folder: Path) -> JointStudy:
    plan = from_plain(JointPlan, read_json(folder / JOINT_PLAN), str(folder / JOINT_PLAN))
    studies = {name: read_study(folder / SETTINGS / own) for name, own in plan.folders.items()}
    return JointStudy(folder.absolute(), plan, studies)


def read_studies(folder: Path) -> dict[str, Study]:
    """Those of each setting, or the one study in `folder` under the name ""."""
    return read_joint(folder).studies if is_joint(folder) else {"": read_study(folder)}


def home_of(study: Study) -> Path:
    """The folder that its user knows: that of its sweep, if it is one setting of several."""
    above = study.folder.parent.parent
    return above if study.plan.settings > 1 and is_joint(above) else study.folder
