"""Ties the scoring rule's version to what the verifiers make of the cases beside this file.

Run this file as a script to record their judgements under a raised version.
"""

import json
from pathlib import Path

from ablation.storage.schema import digest
from ablation.study.record.scoring_rule import VERSION
from ablation_verifiers import ChoiceVerifier, CountdownVerifier, ExactVerifier, MathVerifier, NumberVerifier

HERE = Path(__file__).parent
RECORD = HERE / "judgements.json"
ENDLESS = ("power-tower", "huge-number")  # a time limit decides these
RAISE = (
    f"Raise VERSION in ablation/study/record/scoring_rule.py, and run `python tests/verifiers/{Path(__file__).name}`."
)


def cases():
    """By a hash of what a verifier sees, so that adding, moving or relabelling one changes no judgement."""
    lines = (line for path in sorted(HERE.glob("*.jsonl")) for line in path.read_text(encoding="utf-8").splitlines())
    found = (case for case in map(json.loads, lines) if case.get("kind") not in ENDLESS)
    return {digest([case["completion"], case["answer"]])[:10]: case for case in found}


def judgements():
    verifiers = MathVerifier(seconds=10), NumberVerifier(), ExactVerifier(), ChoiceVerifier(), CountdownVerifier()
    return {
        key: " ".join(verify(completion=case["completion"], answer=case["answer"]).outcome for verify in verifiers)
        for key, case in cases().items()
    }


def changed(recorded, now):
    return [(case, recorded[key], now[key]) for key, case in cases().items() if recorded.get(key, now[key]) != now[key]]


def test_a_judgement_changes_only_with_the_version():
    record = json.loads(RECORD.read_bytes())
    assert record["version"] == VERSION, f"Record the new version's judgements: run {__file__} as a script."
    now = judgements()
    assert now.keys() & record["judgements"].keys()
    assert not changed(record["judgements"], now), RAISE


if __name__ == "__main__":
    now, record = judgements(), json.loads(RECORD.read_bytes()) if RECORD.exists() else {}
    if record.get("version") == VERSION and changed(record["judgements"], now):
        raise SystemExit(f"A judgement has changed. {RAISE}")
    RECORD.write_text(json.dumps({"version": VERSION, "judgements": now}, indent=0, sort_keys=True) + "\n")
