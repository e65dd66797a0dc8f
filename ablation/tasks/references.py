"""Has the verifier read every reference answer at planning, so that none can fail silently in a run."""

import time
from dataclasses import replace
from functools import cache
from typing import Any

from ablation.config import VerifierConfig
from ablation.tasks.items import Item, TaskData
from ablation.tasks.scoring import build_verifier, close_verifier

TRAIN_CHECK_SECONDS = 10.0


def read_references(data: TaskData, config: VerifierConfig, thorough: bool) -> None:
    """Reduce worked solutions to their final answers, and move the items that have none to `data.faults`.

    Parsing LaTeX takes milliseconds an answer. Unless `thorough`, it stops after a while in the training split.
    """
    verifier: Any = build_verifier(config)
    read = getattr(verifier, "read_reference", str)
    check = cache(getattr(verifier, "check_reference", bool))
    checking, unchecked = 0.0, 0
    try:
        for split, items in data.splits.items():
            kept: list[Item] = []
            for item in items:
                try:
                    answer = read(item.answer)
                    if split == "train" and not thorough and checking > TRAIN_CHECK_SECONDS:
                        unchecked += 1
                    else:
                        started = time.perf_counter()
                        check(answer)
                        checking += time.perf_counter() - started
                    kept.append(item if answer == item.answer else replace(item, answer=answer))
                except ValueError as error:
                    data.faults.append(f"{item.source or repr(item.text)}: the answer {error}")
            data.splits[split] = kept
    finally:
        close_verifier(verifier)
    if unchecked:
        data.warnings.append(
            f"To keep planning short, the last {unchecked:,} training answers were checked for form but not parsed. "
            "A run counts an unreadable one as a verifier error."
        )
