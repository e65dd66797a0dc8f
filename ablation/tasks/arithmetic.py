"""Sums, differences and products, graded by operator, terms and digits."""

import math
from functools import partial
from random import Random

from ablation.errors import require
from ablation.tasks.generated import generate, whole_numbers, with_digits
from ablation.tasks.items import Item, TaskData

_SIGNS = {"add": "+", "subtract": "-", "multiply": "*"}


def arithmetic(
    *, operations: str | list[str], terms: int | list[int], digits: int | list[int], sizes: dict[str, int]
) -> TaskData:
    names = operations if isinstance(operations, list) else [operations]
    require(
        names and all(str(name) in _SIGNS for name in names),
        f"task.operations must be one or more of {', '.join(_SIGNS)}, not {operations!r}.",
    )
    levels = [
        partial(_draw, name, count, width)
        for name in names
        for count in whole_numbers("terms", terms, 2, 20)
        for width in whole_numbers("digits", digits, 1, 12)
    ]
    return generate(levels, sizes)


def _draw(operation: str, terms: int, digits: int, random: Random) -> Item:
    values = random.choices(with_digits(digits), k=terms)
    result = {"add": sum(values), "subtract": values[0] - sum(values[1:]), "multiply": math.prod(values)}[operation]
    prompt = f" {_SIGNS[operation]} ".join(map(str, values))
    # Sorted for differences too: b - a gives away a - b.
    return Item(prompt, str(result), f"{operation}, {terms} terms, {digits}-digit", key=f"{operation}{sorted(values)}")
