"""Verifiers that decide whether a completion answers a problem. None of them executes the model's text."""

from ablation_verifiers.choice import ChoiceVerifier
from ablation_verifiers.countdown import CountdownVerifier
from ablation_verifiers.exact import ExactVerifier
from ablation_verifiers.maths import MathVerifier, verify
from ablation_verifiers.number import NumberVerifier
from ablation_verifiers.verdict import Outcome, Verdict

__all__ = [
    "ChoiceVerifier",
    "CountdownVerifier",
    "ExactVerifier",
    "MathVerifier",
    "NumberVerifier",
    "Outcome",
    "Verdict",
    "verify",
]
