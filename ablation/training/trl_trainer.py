"""A released address: stored plans name `ablation.training.trl_trainer.TrlTrainer`."""

from ablation.training.trl_arm.trainer import TrlTrainer

__all__ = ["TrlTrainer"]
