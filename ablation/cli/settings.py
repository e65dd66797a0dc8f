"""Reads a sweep over frozen keys as one study for each of their settings."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ablation.cli.arms import (
    choices_of,
    command_line,
    crossed,
    is_under,
    last_of_each_key,
    read_request,
    request_of,
    stage_of,
    with_sweeper_params,
)
from ablation.config import FROZEN_GROUPS
from ablation.errors import require
from ablation.study.planning.draft import Request
from ablation.study.planning.sweep import naming

MAX_SETTINGS = 64

_SETTING_KEYS = (*FROZEN_GROUPS, "runtime", "budget.steps", "budget.run_hours")


def read_requests(overrides: Sequence[str], config_dir: str | None) -> dict[str, Request]:
    """By the name of each setting. Without a swept frozen key there is one, with the name ""."""
    parsed = last_of_each_key(with_sweeper_params(overrides, config_dir))
    swept = [each for each in parsed if each.is_sweep_override() and _is_frozen(each.key_or_group)]
    if not swept:
        return {"": request_of(parsed, overrides, config_dir)}
    lists = [choices_of(each, config_dir) for each in swept]
    count = prod(map(len, lists))
    require(count <= MAX_SETTINGS, f"That is {count} settings of the frozen keys, and a study holds {MAX_SETTINGS}.")
    settings = crossed(lists, 1)
    require(len(settings) == count, "A frozen key has the same value twice. List each once.")
    requests = {}
    for name, setting in settings.items():
        chosen = dict(zip((each.key_or_group for each in swept), setting, strict=True))
        with naming(name):
            request = read_request([chosen.get(each.key_or_group, str(each.input_line)) for each in parsed], config_dir)
        requests[name] = replace(request, command=command_line(["-m", *overrides], request.config_dir), settings=count)
    return requests if count > 1 else {"": requests.popitem()[1]}


def _is_frozen(key: str) -> bool:
    return not stage_of(key) and is_under(key, *_SETTING_KEYS)
