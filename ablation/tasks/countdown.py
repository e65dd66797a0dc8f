"""Countdown: reach a target with + - * / and each given number once. Every puzzle has a solution."""

from collections.abc import Mapping
from functools import partial
from random import Random
from typing import Any

from ablation.tasks.cells import is_blank
from ablation.tasks.generated import generate, whole_numbers
from ablation.tasks.items import Item, TaskData

_MAX_TARGET = 999


def countdown(*, numbers: int | list[int], largest: int | list[int], sizes: dict[str, int]) -> TaskData:
    levels = [
        partial(_draw, count, top)
        for count in whole_numbers("numbers", numbers, 2, 8)
        for top in whole_numbers("largest", largest, 2, 999)
    ]
    return generate(levels, sizes)


def puzzle_in(cells: Mapping[str, Any]) -> str | None:
    """The reference of a row that has a target beside its numbers, as the public sets do."""
    for outer in (name.removesuffix("target") for name in cells if name.rpartition(".")[2] == "target"):
        numbers = cells.get(f"{outer}nums") or cells.get(f"{outer}numbers")
        if not (is_blank(numbers) or is_blank(target := cells[f"{outer}target"])):
            listed = str(numbers).translate(str.maketrans("[](),;'", " " * 7)).split()
            return f"{str(target).strip().removesuffix('.0')} from {', '.join(listed)}"
    return None


def _draw(count: int, largest: int, random: Random) -> Item | None:
    values = random.choices(range(1, largest + 1), k=count)
    target, expression = values[0], str(values[0])
    for step, value in enumerate(values[1:]):
        results = {"+": target + value, "-": target - value, "*": target * value}
        if target % value == 0:
            results["/"] = target // value
        sign = random.choice(list(results))
        target, expression = results[sign], f"({expression}) {sign} {value}" if step else f"{expression} {sign} {value}"
    if not 1 <= target <= _MAX_TARGET:
        return None
    random.shuffle(values)
    listed = ", ".join(map(str, values))
    return Item(
        f"Make {target} from {listed}.",
        f"{target} from {listed}",
        f"{count} numbers, up to {largest}",
        key=f"{target} from {sorted(values)}",
        solution=f"\\boxed{{{expression}}}",
    )
