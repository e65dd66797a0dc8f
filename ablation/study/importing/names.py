"""What a name says: which arm and seed a file or a column is, and whether a logged metric is held-out success."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from ablation.errors import UsageError, require
from ablation.study.importing.options import ImportOptions
from ablation.study.record.imported import Seed
from ablation.tasks.cells import plain_name

TRL_STATE = "trainer_state.json"

_SEED = re.compile(r"(?:^|[-_/., ]+)(?:seed[-_=: ]?|s)(\d{1,18})(?![^-_/, ])", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+?)[-_/ ](?:run[-_ ]?)?(\d{1,18})")
_ENDINGS = re.compile(
    r"((/checkpoint-\d+)?/trainer_state)?\.(csv|tsv|txt|jsonl?|ndjson|xlsx|parquet|arrow|feather)(\.gz)?$", re.I
)
_PLACEHOLDERS = {"{arm}": "(?P<arm>[^/]+?)", "{seed}": r"(?P<seed>\d+(?!\d)|[^/]+?)", "*": ".*?"}
_SUCCESS = ("success", "held_out_success")
_HELD_OUT = {"eval", "val", "valid", "validation", "test", "held", "heldout", "dev"}
_RIGHT = {"success", "acc", "accuracy", "pass@"}
_TRAINING = {"train", "training", "critic", "actor"}
_REWARD = {"reward", "rewards"}
_OTHER_STATISTICS = {"aux", "best@", "worst@", "maj@", "std", "stderr", "min", "max", "token"}
_SHOWN = 12


def tidy(cell: object) -> str:
    return "" if cell is None else " ".join(unicodedata.normalize("NFC", str(cell)).split())


def as_seed(text: str) -> Seed:
    return int(whole[1]) if (whole := re.fullmatch(r"(-?\d{1,18})([.,]0*)?", text)) else text


def some(names: Collection[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(name[:100] for name in list(names)[:_SHOWN]) + more


def file_names(paths: Sequence[Path]) -> list[str]:
    """What tells the files apart: their paths below the folder that they share, less what TRL calls its own."""
    runs = [_ENDINGS.sub("", each) for each in map(os.path.abspath, paths)]
    shared = os.path.commonpath([Path(run).parent for run in runs])
    parts = [Path(run).relative_to(shared).parts for run in runs]
    same_name = len({own[-1:] for own in parts}) == 1 and min(map(len, parts)) > 1  # such as metrics.csv
    return ["/".join(own[:-1] if same_name and not _SEED.search(own[-1]) else own) for own in parts]


def arm_and_seed(name: str, options: ImportOptions, numbered: bool = False) -> tuple[str, Seed | None] | None:
    """None if the name does not say. With `numbered`, a number at its end is a seed."""
    if options.names:
        pieces = re.split(r"(\{arm\}|\{seed\}|\*)", options.names)
        found = re.fullmatch("".join(_PLACEHOLDERS.get(piece, re.escape(piece)) for piece in pieces), name)
        return (found["arm"], as_seed(found["seed"]) if "seed" in found.groupdict() else None) if found else None
    if len(seeds := _SEED.findall(name)) == 1:
        return _SEED.sub("", name).strip("-_/., "), int(seeds[0])
    found = _NUMBERED.fullmatch(name) if numbered else None
    return (found[1], int(found[2])) if found else None


def are_numbered(names: Collection[str], baseline: str) -> bool:
    """A number at the end of a name may be a setting. It is a seed if the baseline is named without it."""
    return baseline not in names and any(found[1] == baseline for found in map(_NUMBERED.fullmatch, names) if found)


def success_among(metrics: Collection[str], options: ImportOptions, source: str) -> str:
    """The one that was asked for, or else the only one that can be nothing but held-out success."""
    by_name = {plain_name(metric): metric for metric in metrics}
    for wanted in options.success_column or _SUCCESS:
        if wanted in metrics or plain_name(wanted) in by_name:
            return wanted if wanted in metrics else by_name[plain_name(wanted)]
    held_out = [metric for metric in metrics if _words(metric) & _HELD_OUT]
    scores = [each for each in held_out if _words(each) & (_RIGHT | _REWARD) and not _words(each) & _OTHER_STATISTICS]
    likely = scores or held_out or metrics
    require(
        not options.success_column,
        f"{source} has no {' or '.join(options.success_column)}. Give --success-column one of: {some(likely)}.",
    )
    sure = [
        metric
        for metric in metrics
        if (words := _words(metric)) & _RIGHT
        and (words & _HELD_OUT or words <= {"success", "rate", "pct", "percent"})
        and not words & (_TRAINING | _REWARD | _OTHER_STATISTICS)
    ]
    if len(sure) == 1:
        return sure[0]
    raise UsageError(
        f"Cannot tell what in {source} is held-out success. Choose with --success-column from: {some(sure or likely)}."
        + ("" if sure else " It must be the share of test items that were right, which a training reward is not.")
    )


def is_doubtful(metric: str) -> bool:
    """A reward on the evaluation set is not: a user who chose it knows whether it is 1 for right and 0 for wrong."""
    words = _words(metric)
    return bool(words & (_TRAINING | _REWARD)) and not words & _HELD_OUT


def is_reward(metric: str) -> bool:
    return bool(_words(metric) & _REWARD)


def _words(metric: str) -> set[str]:
    return set(re.findall("[a-z]+@?", metric.casefold()))
