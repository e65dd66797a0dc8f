"""Frozen, validated settings. They load without torch or Hydra."""

from ablation.config.component import Component
from ablation.config.gate import GateConfig
from ablation.config.run import (
    DecodingConfig,
    EvalConfig,
    LoraConfig,
    ModelConfig,
    ObjectiveConfig,
    OptimizerConfig,
    RunConfig,
    RuntimeConfig,
    SamplingConfig,
    UpdateConfig,
)
from ablation.config.study import BudgetConfig, StudyConfig
from ablation.config.task import TaskConfig, VerifierConfig

__all__ = [
    "BudgetConfig",
    "Component",
    "DecodingConfig",
    "EvalConfig",
    "GateConfig",
    "LoraConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimizerConfig",
    "RunConfig",
    "RuntimeConfig",
    "SamplingConfig",
    "StudyConfig",
    "TaskConfig",
    "UpdateConfig",
    "VerifierConfig",
]
