"""Settings of the task and its verifier."""

from dataclasses import dataclass

from ablation.config.component import Component


@dataclass(frozen=True, kw_only=True)
class TaskConfig(Component):
    pass


@dataclass(frozen=True, kw_only=True)
class VerifierConfig(Component):
    pass
