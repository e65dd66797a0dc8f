"""`ablate import-trl FILE`: a `GRPOConfig` YAML file as overrides."""

import re
import shlex
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString

from ablation.cli.compose import compose_config
from ablation.errors import UsageError, require
from ablation.text.printable import printable

MAX_BYTES = 1 << 20

_BARE_TEXT = re.compile(r"(?!(?:null|true|false|inf|nan)$)[A-Za-z_/][\w./-]*", re.ASCII | re.IGNORECASE)
_BARE_WORD = re.compile(r"[\w./=,+\[\]-]+", re.ASCII)


def main(argv: list[str]) -> int:
    parser = ArgumentParser(
        prog="ablate import-trl",
        description="Print a GRPOConfig YAML file as overrides, with the installed TRL's defaults for the keys that it "
        "leaves out. What cannot be carried is named on standard error. "
        "To train: ablate import-trl FILE | xargs ablate",
    )
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.add_argument(
        "--devices", type=int, help="the processes that TRL was launched on, which its batch grows with"
    )
    arguments = parser.parse_args(argv)
    require(arguments.devices is None or arguments.devices >= 1, "--devices must be at least 1.")
    given = _read(arguments.file)

    from ablation.cli.trl_keys import Translation  # importing TRL takes seconds

    try:
        found = Translation(given, arguments.devices)
        overrides = [f"{key}={_written(value)}" for key, value in found.overrides.items()]
        compose_config(overrides)
    except UsageError as error:
        raise UsageError(f"{arguments.file}: {error}") from error
    print(*(word if _BARE_WORD.fullmatch(word) else shlex.quote(word) for word in overrides), flush=True)
    notes = [f"Not carried: {note}" for note in found.lost] + [f"Note: {note}" for note in found.notes]
    if found.unneeded:
        notes.append(f"Left out, since they do not change what is learned: {', '.join(found.unneeded)}.")
    print(*map(printable, notes), sep="\n", file=sys.stderr)
    return 0


def _read(path: Path) -> dict[str, Any]:
    try:
        require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than 1 MiB, which no config is. Check the name.")
        given = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give the path of a YAML file.") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from error
    require(isinstance(given, dict) and given, f"{path} must hold GRPOConfig's keys, as in `learning_rate: 1.0e-6`.")
    return {str(key): value for key, value in given.items()}


def _written(value: Any) -> str:
    """In Hydra's grammar. Text stays text: it is never read as an interpolation."""
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value if _BARE_TEXT.fullmatch(value) else QuotedString(escaped, Quote.double).with_quotes()
