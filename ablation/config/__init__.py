"""Frozen, validated settings. They load without torch or Hydra."""

from ablation.config.component import Component
from ablation.config.gate import GateConfig
from ablation.config.objective import ObjectiveConfig
from ablation.config.reward import RewardConfig
from ablation.config.run import (
    FROZEN_GROUPS,
    LORA,
    STAGE_GROUPS,
    DecodingConfig,
    EvalConfig,
    LoraConfig,
    ModelConfig,
    OptimizerConfig,
    RunConfig,
    RuntimeConfig,
    SamplingConfig,
    UpdateConfig,
)
from ablation.config.study import BudgetConfig, Metric, StudyConfig
from ablation.config.task import TaskConfig, VerifierConfig

__all__ = [
    "FROZEN_GROUPS",
    "LORA",
    "STAGE_GROUPS",
    "BudgetConfig",
    "Component",
    "DecodingConfig",
    "EvalConfig",
    "GateConfig",
    "LoraConfig",
    "Metric",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimizerConfig",
    "RewardConfig",
    "RunConfig",
    "RuntimeConfig",
    "SamplingConfig",
    "StudyConfig",
    "TaskConfig",
    "UpdateConfig",
    "VerifierConfig",
]
