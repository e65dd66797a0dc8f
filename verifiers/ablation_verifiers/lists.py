"""Answers that are several items in order.

The LaTeX parser would read words as products, add up spaced numbers, and forget the order.
"""

import re
from typing import NamedTuple

from ablation_verifiers.marks import find_mark
from ablation_verifiers.notation import MAX_ANSWER_LENGTH, Number, read_number, undress, without_fonts
from ablation_verifiers.prose import BULLET, FUNCTIONS
from ablation_verifiers.remarks import without_markup
from ablation_verifiers.statements import predicate, stated_words
from ablation_verifiers.tags import after_thinking
from ablation_verifiers.verdict import Outcome, Verdict

Item = Number | str

_BRACKETS = (("[", "]"), ("(", ")"), (r"\{", r"\}"))
_NAME = re.compile(rf"(?!(?:{FUNCTIONS}|oo|infinity)\b)[^\W\d_]{{2,}}\d*(?:[ '-][^\W_]+)*")
# The digits that `\log_2 8` and `\frac 1 2` take as arguments are passed over.
_SIDE_BY_SIDE = re.compile(r"[\^_] ?\d+|\\[dt]?frac ?\d ?\d|\\sqrt ?\d|(?P<spaced>\d \.?\d)")


class ItemList(NamedTuple):
    items: tuple[Item, ...]
    is_ordered: bool = True


def reference_list(reference: str) -> ItemList | None:
    """The items of a reference that lists words, as `[true, false]` and `red, blue` do, or three or more numbers."""
    plain = _plain(reference)
    inside = _inside_brackets(plain)
    texts = [text.strip("'\" ") for text in inside.split(",")]
    items = tuple(map(_item, texts))
    names = [text for text in texts if _NAME.fullmatch(text) and not re.search(r"\b(?:or|and)\b", text)]
    is_letters = len(texts) > 1 and all(len(text) == 1 and text.isupper() for text in texts)
    if plain.startswith("[") and inside != plain:
        is_numbers = len(items) > 2 and all(isinstance(item, Number) for item in items)
        has_no_formula = all(isinstance(item, Number) or not set(item) & set("\\^+*/()[]") for item in items)
        is_list = is_numbers or is_letters or (bool(names) and has_no_formula)
    else:
        # Two letters are as likely a product, as in `(ab, cd)`.
        has_word = any(len(name) > 2 or name.lower() == "no" for name in names)
        is_words = len(names) == len(texts) > 1 and has_word and all(name.count(" ") < 2 for name in names)
        is_list = is_words or (is_letters and len(set(texts)) < len(texts))
    return ItemList(items, is_ordered=not plain.startswith(r"\{")) if is_list and all(texts) else None


def is_spaced(text: str) -> bool:
    """Whether two numbers stand side by side in `text`, which the LaTeX parser would add up."""
    return any(found["spaced"] for found in _SIDE_BY_SIDE.finditer(text))


def reference_sequence(reference: str) -> ItemList | None:
    """The numbers of a reference such as `2 7 0 4` or `5 -3`. `1 250` and `2 1/2` are one number each."""
    inside = _inside_brackets(_plain(reference))
    texts = inside.split()
    # `120 450 300` reads both ways, and both keep its digits in order.
    if not is_spaced(inside.replace(" -", " ")) or (len(texts) < 3 and read_number(reference)):
        return None
    items = tuple(map(_item, texts))
    is_numbers = all(isinstance(item, Number) for item in items) and not any(text[-1] in ",;" for text in texts)
    return ItemList(items) if is_numbers else None


def judge_list(completion: str, expected: ItemList) -> Verdict:
    """The longest reading of the answer that is such a list decides, so a part of a longer list is never right."""
    for reading in _readings(completion):
        if len(reading) <= MAX_ANSWER_LENGTH and (given := _given_items(reading, expected.items)):
            if expected.is_ordered:
                return Verdict.of(given == expected.items)
            return Verdict.of(sorted(map(str, given)) == sorted(map(str, expected.items)))
    return Verdict(Outcome.NO_ANSWER)


def _readings(completion: str) -> list[str]:
    """Where the list may be, longest first. It may end a sentence, and unmarked it must end the text."""
    text = after_thinking(completion).strip()
    mark = find_mark(text, words=True)
    if mark and mark.is_whole:
        return [mark.text]
    text = without_markup(text[-2 * MAX_ANSWER_LENGTH :])
    readings = stated_words(mark) if mark else [text, text.rpartition("\n")[2]]
    sentences = (reading.replace(verb, " is ") for reading in readings[1:] for verb in (": ", " gives ", " get "))
    return [*readings, *map(predicate, dict.fromkeys(sentences))]


def _given_items(reading: str, like: tuple[Item, ...]) -> tuple[Item, ...]:
    """The items of `reading`, or none unless they are of the kinds that `like` has."""
    lines = [BULLET.sub("", line).strip().rstrip(",") for line in reading.splitlines()]
    inside = _inside_brackets(_plain(", ".join(filter(None, lines))).replace("[, ", "[").replace(", ]", "]"))
    words = [item for item in like if isinstance(item, str)]
    spaces = max((word.count(" ") for word in words), default=0)
    has_and = any(" and " in word for word in words)
    parts = (inside if has_and else inside.replace(", and ", ",").replace(" and ", ",")).replace(";", ",").split(",")
    if not spaces and (len(parts) == 1 or not words):
        parts = [part for text in parts for part in text.split()]
    if not words and len(spaced := inside.replace(", ", " ").split()) == len(like):  # `1,000 2,000`
        parts = spaced
    items = tuple(_item(part.strip("'\" ")) for part in parts)
    given = [item for item in items if isinstance(item, str)]
    fits = all(
        words and (word in words or (_NAME.fullmatch(f"{word}x") and word.count(" ") <= spaces)) for word in given
    )
    is_sentence = "," not in inside and len(given) > 1 and not set(given) <= set(words)
    return items if fits and not is_sentence else ()


def _plain(text: str) -> str:
    return without_fonts(undress(text.replace(r"\texttt", r"\text")))


def _inside_brackets(text: str) -> str:
    for opening, closing in _BRACKETS:
        if text.startswith(opening) and text.endswith(closing):
            return text[len(opening) : -len(closing)].strip()
    return text


def _item(text: str) -> Item:
    """A number with a unit is text here, so that `5 km` is not `5 m`."""
    return (not text[-1:].isalpha() and read_number(text)) or text.casefold()
