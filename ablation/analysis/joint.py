"""What a sweep over a frozen key found: each arm's verdict in each setting."""

from dataclasses import dataclass
from functools import cached_property

from ablation.analysis.comparisons import Comparison
from ablation.analysis.findings import ArmKey, Findings, draw_findings
from ablation.study.store import JointStudy


@dataclass(frozen=True)
class Effect:
    """One arm against its baseline, in every setting that has it."""

    stage: int
    arm: str
    baseline: str
    by_setting: dict[str, Comparison]

    @property
    def settings_by_verdict(self) -> dict[str, list[str]]:
        grouped: dict[str, list[str]] = {}
        for setting, found in self.by_setting.items():
            grouped.setdefault(found.word or "no verdict", []).append(setting)
        return grouped


@dataclass(frozen=True)
class JointFindings:
    joint: JointStudy
    settings: dict[str, Findings]

    @cached_property
    def effects(self) -> list[Effect]:
        effects: dict[ArmKey, Effect] = {}
        for setting, findings in self.settings.items():
            for key, found in findings.comparisons.items():
                effects.setdefault(key, Effect(*key, found.baseline, {})).by_setting[setting] = found
        return sorted(effects.values(), key=lambda effect: effect.stage)

    def follow_up_hours(self, stage: int) -> float:
        """What the next look at a stage costs, in all the settings that have an undecided arm there."""
        steps = (
            [step.hours for (number, _), step in findings.follow_ups.items() if number == stage]
            for findings in self.settings.values()
        )
        return sum(max(hours, default=0.0) for hours in steps)


def draw_joint_findings(joint: JointStudy) -> JointFindings:
    return JointFindings(joint, {name: draw_findings(study) for name, study in joint.studies.items()})
