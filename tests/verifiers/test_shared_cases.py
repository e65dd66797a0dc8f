"""The files of cases beside this one are model-written and model-labelled."""

import json
from pathlib import Path

import pytest

from ablation_verifiers import MathVerifier

CASES = [
    json.loads(line)
    for name in ("verifier_cases.jsonl", "answer_format_cases.jsonl", "public_kind_cases.jsonl")
    for line in Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
]
ENDLESS = ("power-tower", "huge-number")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_a_labelled_case_gets_its_label(case):
    verifier = MathVerifier(seconds=0.1 if case["kind"] in ENDLESS else 10)
    verdict = verifier(completion=case["completion"], answer=case["answer"])
    assert (verdict.correct, verdict.outcome == "error") == (case["correct"], False)
