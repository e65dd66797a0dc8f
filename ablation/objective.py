"""A released address: stored plans name `ablation.objective.Objective`. The code is in `ablation.loss`."""

from ablation.loss.batch import LossBatch
from ablation.loss.objective import PRESETS, STD_EPSILON, Objective, kl_estimate, policy_loss
from ablation.loss.terms import TokenLoss

__all__ = ["PRESETS", "STD_EPSILON", "LossBatch", "Objective", "TokenLoss", "kl_estimate", "policy_loss"]
