"""What a step leaves on file: its line in `steps.jsonl`, and now and then a group in `samples.jsonl`."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from ablation.records import METRICS, SAMPLES, Group, StepFacts, StepRecord, mean_or_none, prompt_text
from ablation.storage.files import append_line, read_lines, write_text
from ablation.training.trainer import StepWork

MAX_STEPS, MAX_COMPLETIONS, MAX_CHARACTERS = 32, 8, 4000


def step_record(step: int, device_seconds: float, seconds: float, work: StepWork) -> StepRecord:
    groups, logged = work.groups, dict(work.metrics or {})
    facts = StepFacts(groups, seconds)
    numbers: dict[str, Any] = {}
    for name, row in METRICS.items():
        if row.compute:
            numbers[name] = row.compute(facts)
        elif row.tallied:
            numbers[name] = logged.pop(name, None)
        elif name in work._fields:
            numbers[name] = getattr(work, name)
    terms = {name: [value for group in groups for value in group.terms.get(name, ())] for name in groups[0].terms}
    for name in dict.fromkeys(name for group in groups for name in group.logged):
        logged[f"reward/{name}"] = fmean(group.logged[name] for group in groups if name in group.logged)
    return StepRecord(
        step=step,
        device_seconds=device_seconds,
        **numbers,
        outcomes=dict(Counter(outcome for group in groups for outcome in group.outcomes)),
        reward_terms={name: mean for name, values in terms.items() if (mean := mean_or_none(values)) is not None},
        constant_terms={name: values[0] for name, values in terms.items() if len(set(values)) == 1},
        metrics=logged,
    )


def keep_sample(folder: Path, step: int, groups: Sequence[Group]) -> None:
    """One group of the step: the first with contrast, if any has. Those kept are spread evenly over any run."""
    if _stride(step) > _stride(step - 1):
        thin_samples(folder, step - 1, _stride(step))
    if (step - 1) % _stride(step):
        return
    group = next((group for group in groups if group.has_contrast), groups[0])
    completions = [
        {
            "text": _clipped(text),
            "length": len(group.completions[row].tokens),
            "outcome": group.outcomes[row],
            "reward": group.rewards[row],
            "terms": {name: values[row] for name, values in group.terms.items()},
        }
        for row, text in enumerate(group.texts[:MAX_COMPLETIONS])
    ]
    problem = group.problem
    shown = {"problem": problem.id, "prompt": _clipped(prompt_text(problem)), "answer": _clipped(problem.answer)}
    append_line(folder / SAMPLES, {"step": step, **shown, "completions": completions})


def thin_samples(folder: Path, last_step: int, stride: int = 1) -> None:
    if (path := folder / SAMPLES).exists():
        kept = (line for line in read_lines(path) if line["step"] <= last_step and (line["step"] - 1) % stride == 0)
        write_text(path, "".join(json.dumps(line) + "\n" for line in kept))


def _stride(step: int) -> int:
    """It doubles whenever the file is full."""
    return 1 << (max(0, step - 1) // MAX_STEPS).bit_length()


def _clipped(text: str) -> str:
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
