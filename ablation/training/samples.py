"""Keeps a bounded sample of training completions, spread evenly over a run of any length."""

import json
from collections.abc import Sequence
from pathlib import Path

from ablation.records import SAMPLES, Group
from ablation.sampling.features import prompt_text
from ablation.storage.files import append_line, read_lines, write_text

MAX_STEPS, MAX_COMPLETIONS, MAX_CHARACTERS = 32, 8, 4000


def keep_sample(folder: Path, step: int, groups: Sequence[Group]) -> None:
    """One group of the step: the first with contrast, if any has."""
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
