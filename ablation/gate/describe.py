"""A gate result as lines for a terminal."""

from collections.abc import Iterator

from ablation.gate.results import GateResult
from ablation.text.printable import printable

_FAILURES_SHOWN = 8


def describe(label: str, result: GateResult) -> str:
    return "\n".join(map(printable, _lines(label, result)))


def _lines(label: str, result: GateResult) -> Iterator[str]:
    failed = [check for check in result.checks if not check.passed]
    where = ", in Triton's interpreter" if result.interpreted else ""
    if result.passed:
        yield f"PASS {label}: {len(result.checks)} checks{where}"
    else:
        yield f"FAIL {label}: {len(failed)} of {len(result.checks)} checks{where}"
    # One failure of each case before a second of any, and fp32 first, where rounding is least to blame.
    ranked = sorted(failed, key=lambda check: check.precision != "fp32")
    first_of_case = list({check.case: check for check in reversed(ranked)}.values())
    shown = sorted(ranked, key=lambda check: check not in first_of_case)[:_FAILURES_SHOWN]
    yield from (f"  {check}" for check in shown)
    if len(failed) > len(shown):
        yield f"  ... and {len(failed) - len(shown)} more"
    if shown and (kept := shown[0].replay):
        again = {"kernel": f"gate.batches=[{kept}]", "rollout": ""}.get(result.group, f"gate.groups={kept}")
        yield f"  To replay the first, add '{again}'" if again else f"  The samples are in {kept}"
    if result.sizes:
        yield f"  Sizes reached, not all in one case: {result.reach}."
    yield from (f"  Note: {note}" for note in result.notes)
