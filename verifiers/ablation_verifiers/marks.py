"""The order in which every verifier looks for a marked answer: tags, then the last box, then an announcement.

Each step scans the text a fixed number of times, and all else works on a bounded stretch of it, so time stays linear in
the length of the completion.
"""

from typing import NamedTuple

from ablation_verifiers.announcements import announced_answer
from ablation_verifiers.boxes import boxed_answer
from ablation_verifiers.hedges import together
from ablation_verifiers.tags import tagged_answers


class Mark(NamedTuple):
    text: str
    is_whole: bool = False  # a box holds the answer alone; a tag or a line may also hold words about it


def find_mark(text: str, *, words: bool = False) -> Mark | None:
    """The marked answer in `text`, which holds no thinking. With `words` it may be words, and not only maths."""
    tagged = tagged_answers(text)
    if tagged is None:
        return _box_or_line(text, words)
    marks = [_box_or_line(content, words) or Mark(content.strip()) for content in tagged]
    if len({mark.text for mark in marks}) == 1:
        return marks[-1]
    return Mark(together([mark.text for mark in marks], " or " if words else ", "), is_whole=True)


def _box_or_line(text: str, words: bool) -> Mark | None:
    if (boxed := boxed_answer(text, words=words)) is not None:
        return Mark(boxed, is_whole=True)
    announced = announced_answer(text, words=words)
    return None if announced is None else Mark(announced)
