"""Finds held-out problems that training has in other words: under another instruction, or slightly changed."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from ablation.config import TaskConfig
from ablation.tasks.items import Item, TaskData, fold, listing
from ablation.tasks.splitting import normalise

NEAR_DUPLICATE = 0.7  # the share of a held-out problem's three-word runs that another problem repeats
MAX_COMPARED = 10_000  # different held-out problems searched for near-duplicates

_BOILERPLATE = 4  # a run of words that is in more held-out problems than this points to none of them
_MAX_ALIKE = 64  # held-out problems with one answer that one sentence may point to
_LONGEST_FORMULA = 200
_OPERATOR = re.compile(r"[-+*/^=]")
_WORD = re.compile(r"\w+|[-+*/^=<>]")
_SENTENCE_END = re.compile(r"\n|[.?!:]\s|,\s+(?=[^\W\d])|[。？！：]|(?<=[$\]}])\s+(?=[A-Z][a-z])")  # noqa: RUF001
_NUMBERING = re.compile(r"(?:problem|question|exercise|task|q)#?\d+")
# The words before a bare formula: "Compute" and "What is" ask the same, since the answer is the same.
_BEFORE_A_FORMULA = re.compile(r"[^\d$\\(=+*/^]*\s(?=(?!.*[^\W\d\\]{3} )[^-+*/^=]{1,20}[-+*/^=])")

Core = tuple[str, tuple[str, ...]]  # a problem's answer, and its sentences that are no instruction


def check_leaks(data: TaskData, task: TaskConfig) -> None:
    """Warn of both kinds. With `task.drop_overlap`, the first kind leaves the training and dev splits."""
    cores: dict[Core, Item] = {}
    for split in (split for split in data.splits if split not in ("train", "dev")):
        # Generated problems, which have no source, are all alike by design, and their keys keep them apart.
        for core, item in _cores([item for item in data.splits[split] if item.source]):
            cores.setdefault(core, item)
    if not cores:
        return
    leaked: dict[Core, str] = {}
    finder, dropped = _SameProblems(cores), 0
    for split in "train", "dev":
        kept = []
        for item in data.splits[split]:
            found = finder.within(item)
            for core in found:
                leaked.setdefault(core, f"{cores[core].source} is {item.source} ({split})")
            if found and task.drop_overlap:
                dropped += 1
            else:
                kept.append(item)
        data.splits[split] = kept
    if leaked:
        outcome = (
            f"Left out those {dropped:,} row(s)"
            if task.drop_overlap
            else "That leak flatters held-out success. Remove them from the training data, or set "
            "task.drop_overlap=true"
        )
        data.warnings.append(
            f"{len(leaked):,} held-out problem(s) are also in train or dev under another instruction, with the same "
            f"answer. {outcome}:{listing(list(leaked.values()))}"
        )
    rest = [item for core, item in cores.items() if core not in leaked]
    if near := near_duplicates(rest[:MAX_COMPARED], [*data.splits["train"], *data.splits["dev"]]):
        data.warnings.append(
            f"{len(near):,} held-out problem(s) have a near-duplicate in train or dev, "
            f"which may flatter held-out success. Questions made from one template are alike by design; "
            f"to keep variants of one problem in one split, name a task.key_column:{listing(near)}"
        )


class _SameProblems:
    """Looks a problem up by its answer and its rarest sentence, so that the time for a row is bounded."""

    def __init__(self, cores: Collection[Core]) -> None:
        uses = Counter(sentence for _, sentences in cores for sentence in sentences)
        self._by_answer: dict[str, dict[str, list[Core]]] = {}
        for answer, sentences in cores:
            alike = self._by_answer.setdefault(answer, {}).setdefault(min(sentences, key=uses.__getitem__), [])
            if len(alike) < _MAX_ALIKE:
                alike.append((answer, sentences))

    def within(self, item: Item) -> list[Core]:
        if not (index := self._by_answer.get(_answer(item))):
            return []
        sentences = _sentences(item)
        return [core for each in sentences for core in index.get(each, ()) if all(map(sentences.__contains__, core[1]))]


def _cores(items: Sequence[Item]) -> Iterable[tuple[Core, Item]]:
    """Each with its item, of which only the place and the core's text are left."""
    split = [(_answer(item), _sentences(item)) for item in items]
    instructions = _instructions(split)
    for item, (answer, sentences) in zip(items, split, strict=True):
        if own := tuple(each for each in sentences if each not in instructions) or tuple(sentences):
            yield (answer, own), Item(" ".join(map(sentences.__getitem__, own)), answer, source=item.source)


def _instructions(problems: Sequence[tuple[str, dict[str, str]]]) -> set[str]:
    """The sentences that come with several answers, in many problems.

    However often a problem is repeated, its own sentences come with one answer. One that has digits, or that
    comes with only two answers, is more likely a fact in a templated problem, and must be in half of the problems.
    """
    uses = Counter(sentence for _, sentences in problems for sentence in sentences)
    answers = defaultdict(set)
    for index, (answer, sentences) in enumerate(problems):
        for sentence in (sentence for sentence in sentences if uses[sentence] > 1):
            answers[sentence].add(answer or str(index))
    return {
        sentence
        for sentence, own in answers.items()
        if len(own) > 1
        and uses[sentence] >= len(problems) * (0.5 if len(own) == 2 or re.search(r"\d", sentence) else 0.01)
    }


def _sentences(item: Item) -> dict[str, str]:
    """Each as it is compared, and as it is written."""
    sentences = {}
    for part in _SENTENCE_END.split(item.text):
        lead = _BEFORE_A_FORMULA.match(part) if len(part) < _LONGEST_FORMULA and _OPERATOR.search(part) else None
        compared = normalise(part[lead.end() :] if lead else part).rstrip(".?!:")
        if compared and not _NUMBERING.fullmatch(compared):
            sentences[compared] = part
    return sentences


def _answer(item: Item) -> str:
    return normalise(item.answer).replace(",", "")


def near_duplicates(held_out: Sequence[Item], others: Sequence[Item]) -> list[str]:
    """A line for each held-out problem that one of `others` nearly repeats."""
    if not held_out:
        return []
    holders = defaultdict(list)
    for index, item in enumerate(held_out):
        for run in _word_runs(item):
            holders[run].append(index)
    # An instruction that is no sentence of its own would hide a short problem that is repeated without it.
    shared = {run for run, indices in holders.items() if len(indices) > max(_BOILERPLATE, 0.9 * len(held_out))}
    runs_of = lru_cache(maxsize=2000)(lambda index: _word_runs(held_out[index]) - shared)
    telling = {run for run, indices in holders.items() if len(indices) <= _BOILERPLATE}
    found: dict[int, str] = {}
    for other in others:
        runs = _word_runs(other)
        votes = Counter(index for run in runs & telling for index in holders[run])
        for index in sorted(votes, key=lambda index: (-votes[index], index))[:2]:
            if index not in found and len(runs & runs_of(index)) >= NEAR_DUPLICATE * len(runs_of(index)):
                found[index] = f"{held_out[index].source} is close to {other.source}"
    return list(found.values())


def _word_runs(item: Item) -> set[tuple[str, ...]]:
    words = _WORD.findall(fold(item.text))
    return set(zip(words, words[1:], words[2:], strict=False))
