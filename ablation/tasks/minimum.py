"""The default task: the smallest number of a list."""

from functools import partial
from random import Random

from ablation.tasks.generated import generate, whole_numbers, with_digits
from ablation.tasks.items import Item, TaskData

_WORKED_EXAMPLE = [3, 5, 8]  # every prompt shows its answer


def minimum(*, numbers: int | list[int], digits: int | list[int], sizes: dict[str, int]) -> TaskData:
    levels = [
        partial(_draw, count, width)
        for count in whole_numbers("numbers", numbers, 2, 50)
        for width in whole_numbers("digits", digits, 1, 12)
    ]
    return generate(levels, sizes)


def _draw(count: int, digits: int, random: Random) -> Item | None:
    # One-digit numbers may repeat: there is only one set of ten distinct ones.
    values = random.sample(with_digits(digits), count) if digits > 1 else random.choices(range(10), k=count)
    ordered = sorted(values)
    if ordered == _WORKED_EXAMPLE:
        return None
    prompt = f"min({', '.join(map(str, values))})"
    return Item(prompt, str(ordered[0]), f"{count} numbers, {digits}-digit", key=f"min{ordered}")
