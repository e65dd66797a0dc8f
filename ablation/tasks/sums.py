"""Sums of several single digits, and the sloppily worked ones that the pocket model is taught on."""

from collections.abc import Iterator, Sequence
from functools import partial
from random import Random

from ablation.config.pocket import ANSWER_MARK, Recipe
from ablation.stats.seeds import stream_seed
from ablation.tasks.generated import generate, split_of, whole_numbers
from ablation.tasks.items import Item, TaskData

_SLIPS = (-2, -1, 1, 2)
_GUESS_REACH = 4


def sums(*, terms: int | list[int], sizes: dict[str, int]) -> TaskData:
    return generate([partial(_draw, count) for count in whole_numbers("terms", terms, 2, 20)], sizes)


def lessons(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Prompts with their working, without end. None is a dev or held-out problem, in any order of its terms."""
    random = Random(stream_seed(recipe.seed, "lessons"))
    while True:
        digits = random.choices(range(10), k=random.choice(recipe.terms))
        if split_of((item := _item(digits)).key) == "train":
            yield f"{item.prompt}=", _sloppy_working(digits, recipe, random)


def _draw(terms: int, random: Random) -> Item:
    return _item(random.choices(range(10), k=terms))


def _item(digits: Sequence[int]) -> Item:
    # The key is that of task=arithmetic, so a sum lies in the same split of both.
    return Item("+".join(map(str, digits)), str(sum(digits)), f"{len(digits)} terms", key=f"add{sorted(digits)}")


def _sloppy_working(digits: Sequence[int], recipe: Recipe, random: Random) -> str:
    total, steps = digits[0], []
    for place, digit in enumerate(digits[1:], 1):
        if random.random() < recipe.guess_chance:
            total += max(0, sum(digits[place:]) + random.randint(-_GUESS_REACH, _GUESS_REACH))
            break
        slip = random.choice(_SLIPS) if random.random() < recipe.slip_chance else 0
        before, total = total, abs(total + digit + slip)
        steps.append(f"{before}+{digit}={total}\n")
    return f"{''.join(steps)}{ANSWER_MARK}{total}"
