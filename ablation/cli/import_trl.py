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
from ablation.text import printable

MAX_BYTES = 1 << 20

_MAX_LINE_BYTES = 120_000  # at 128 KiB, xargs deals the words to several commands

_BARE_TEXT = re.compile(r"(?!(?:null|true|false|inf|nan)$)[A-Za-z_/][\w./-]*", re.ASCII | re.IGNORECASE)
# What OmegaConf would interpret, and what a pipe or a terminal may not pass on, with the backslashes before it.
_SPECIAL = re.compile(r"(?<!\\)(\\*)(\$\{|[^ -~])")


def main(argv: list[str]) -> int:
    parser = ArgumentParser(
        prog="ablate import-trl",
        description="Print a GRPOConfig YAML file as overrides, with the installed TRL's defaults for the keys that it "
        "leaves out. What cannot be carried is named on standard error. "
        "To train: ablate import-trl FILE | xargs -r ablate",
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
    line = shlex.join(overrides)
    require(
        len(line.encode()) <= _MAX_LINE_BYTES,
        f"{arguments.file} makes a command of over {_MAX_LINE_BYTES:,} bytes. Take out its longest text, and set that "
        "in a config file of your own.",
    )
    print(line, flush=True)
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
    if _BARE_TEXT.fullmatch(value):
        return value
    return QuotedString(_SPECIAL.sub(_escaped, value), Quote.double).with_quotes()


def _escaped(match: re.Match[str]) -> str:
    backslashes, special = match.groups()
    if special == "${":
        return f"{2 * backslashes}\\${{"
    passes = special.isprintable() and sys.stdout.encoding.lower() == sys.getfilesystemencoding() == "utf-8"
    return match[0] if passes else f"{2 * backslashes}${{char:{ord(special)}}}"
