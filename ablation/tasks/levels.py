"""Chooses training problems by their label of difficulty."""

from collections.abc import Sequence

from ablation.errors import require
from ablation.records import Problem

_SHOWN = 20


def of_levels(problems: Sequence[Problem], levels: Sequence[int | str]) -> Sequence[Problem]:
    """A level is a whole label or one of its comma-separated parts, in any case, and 3 also means "Level 3"."""
    if not (levels and problems):
        return problems
    labels = {problem.difficulty for problem in problems}
    chosen: set[str] = set()
    for level in levels:
        matching = {label for label in labels if _plain(str(level)) in map(_plain, (label, *label.split(",")))}
        known = "; ".join(sorted(filter(None, labels))[:_SHOWN])
        require(
            matching,
            f"sampling.levels names {level!r}, and no training problem has that difficulty. "
            + (f"The labels are: {known}." if known else "They have no labels: name a task.difficulty_column."),
        )
        chosen |= matching
    return [problem for problem in problems if problem.difficulty in chosen]


def _plain(label: str) -> str:
    return label.strip().casefold().removeprefix("level").strip()
