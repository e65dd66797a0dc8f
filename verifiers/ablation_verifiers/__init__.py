"""Verifiers that decide whether a completion answers a problem."""

from ablation_verifiers.number import NumberVerifier
from ablation_verifiers.verdict import Outcome, Verdict

__all__ = ["NumberVerifier", "Outcome", "Verdict"]
