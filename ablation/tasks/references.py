"""Has the verifier read every reference answer at planning, so that none can fail silently in a run."""

import time
from dataclasses import replace
from functools import cache
from typing import Any

from ablation.tasks.items import Item, TaskData, listing

TRAIN_CHECK_SECONDS = 10.0


def read_references(data: TaskData, verifier: Any, thorough: bool) -> None:
    """Reduce worked solutions to their final answers, and move the items that have none to `data.faults`.

    Parsing LaTeX takes milliseconds an answer. Unless `thorough`, it stops after a while in the training split.
    """
    read = getattr(verifier, "read_reference", str)
    check = cache(getattr(verifier, "check_reference", bool))
    checking, unchecked = 0.0, 0
    unreadable: list[str] = []
    for split, items in data.splits.items():
        kept: list[Item] = []
        for item in items:
            is_checked = split != "train" or thorough or checking <= TRAIN_CHECK_SECONDS
            unchecked += not is_checked
            given, readable, faults = [item.answer, *item.also_accepted], [], []
            for answer in given:
                try:
                    answer = read(answer)
                    if is_checked:
                        started = time.perf_counter()
                        check(answer)
                        checking += time.perf_counter() - started
                    readable.append(answer)
                except ValueError as error:
                    faults.append(f"{item.source or repr(item.text)}: the answer {error}")
            if not readable:
                data.faults.append(faults[0])
                continue
            unreadable += [] if item.choices else faults  # a choice's letter is enough
            kept.append(
                item if readable == given else replace(item, answer=readable[0], also_accepted=tuple(readable[1:]))
            )
        data.splits[split] = kept
    if unreadable:
        data.warnings.append(
            f"Left out {len(unreadable):,} accepted answer(s) of problems that have others:{listing(unreadable)}"
        )
    if unchecked:
        data.warnings.append(
            f"To keep planning short, the last {unchecked:,} training answers were checked for form but not parsed. "
            "A run counts an unreadable one as a verifier error."
        )
