"""Every command line, option, key and default that the docs show is held to the product."""

import re
from contextlib import suppress
from functools import cache

import pytest
from omegaconf import OmegaConf

from ablation.cli.arms import read_requests
from ablation.cli.commands import COMMANDS
from ablation.cli.compose import compose_config, compose_with_hydra, split_arguments
from ablation.cli.main import dispatch
from ablation.study.planning.problems import unknown_keys

from .pages import PAGES, commands, names, rows, save_files

TAKE_A_RUNS_SETTINGS = ("plan", "doctor", "check", "contrast", "bench", "eval")
OWN_ARGUMENTS = ("bench.", "p=", "group_size=", "problems=")
# The options whose keys a page lists, beside the default ones.
OPTIONS_OF_PAGE = {
    "config.md": [],
    "budget.md": [],
    "studies.md": [],
    "gate.md": [],
    "contrast.md": ["sampling=curriculum"],
    "data.md": ["task=file"],
    "prompts.md": ["task=file"],
    "trl.md": ["trainer=trl"],
    "vllm.md": ["rollout=vllm"],
}
# Empty in the config. The docs give what that stands for.
FILLED_IN = {"task.split_column", "task.chat_date", "study.seeds"}


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_every_command_is_understood(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_files(page, tmp_path)
    for words in commands(page):
        if words[0] in COMMANDS:
            with suppress(SystemExit):
                dispatch([words[0], "--help"])
            described = capsys.readouterr().out
            assert f"ablate {words[0]}" in described
            assert all(flag in described for flag in words if flag.startswith("--") and flag != "--config-dir")
        if words[0] in TAKE_A_RUNS_SETTINGS or words[0] not in COMMANDS:
            settings = [word for word in words[words[0] in COMMANDS :] if not word.startswith(("-m", *OWN_ARGUMENTS))]
            overrides, config_dir = split_arguments(settings[words[0] in ("bench", "eval") :])
            if "hydra/sweeper=optuna" in overrides:
                compose_with_hydra([word for word in overrides if word.startswith("hydra")])
                continue
            for request in read_requests(overrides, config_dir).values():
                assert [*request.problems, *unknown_keys(request.arms)] == [], words


def listed_options():
    for row in rows("config.md", "Role"):
        if len(groups := names(row["Group"])) == 1:
            yield from (f"{groups[0]}={option}" for option in names(row["Options, the default first"]))
    for page, group in (
        ("tasks.md", "task"),
        ("verifiers.md", "verifier"),
        ("studies.md", "study"),
        ("budget.md", "budget"),
    ):
        yield from (f"{group}={names(row[f'`{group}=`'])[0]}" for row in rows(page, f"`{group}=`"))


@pytest.mark.parametrize("option", [*listed_options()])
def test_every_option_can_be_chosen(option):
    group, name = option.split("=")
    assert compose_with_hydra([option]).hydra.runtime.choices[group] == name


def test_the_first_option_listed_is_the_default():
    chosen = compose_with_hydra([]).hydra.runtime.choices
    listed = [(names(row["Group"]), names(row["Options, the default first"])) for row in rows("config.md", "Role")]
    defaults = {group: options[0] for groups, options in listed for group in groups if options}
    assert len(defaults) >= 13 and defaults == {group: chosen[group] for group in defaults}


@pytest.mark.parametrize("row", [*rows("tasks.md", "`task=`")], ids=lambda row: names(row["`task=`"])[0])
def test_a_task_brings_the_verifier_and_the_length_that_are_listed(row):
    config = compose_config([f"task={names(row['`task=`'])[0]}"])
    assert config.verifier.name == names(row["Verifier"])[0]
    assert config.decoding.max_tokens == int(re.match(r"\d+", row["`decoding.max_tokens`"].replace(",", ""))[0])


def keys_and_defaults(page):
    """Each key in a page's tables, with its default if that is written as a plain value."""
    for row in rows(page, r"Key|Key of `\w+`"):
        (heading, cell), (kind, default), *_ = row.items()
        if not kind.startswith("Default"):
            continue
        group, keys = "".join(names(heading)), []
        for key in names(cell):
            group = key.partition(".")[0] if "." in key[1:] else group
            keys.append(key if "." in key[1:] else f"{group}.{key.lstrip('.')}")
        values = default.replace("`", "").split(", ")
        values = values * len(keys) if len(values) == 1 else values
        is_plain = re.fullmatch(r"((`[^` ]+`|[\d.,e-]+)(, |$))+", default) and len(values) == len(keys)
        yield from zip(keys, values if is_plain else [None] * len(keys), strict=True)


@cache
def composed(*overrides):
    return compose_with_hydra(overrides)


@pytest.mark.parametrize("page", OPTIONS_OF_PAGE)
def test_every_key_exists_and_has_its_default(page):
    config, absent = composed(*OPTIONS_OF_PAGE[page]), object()
    listed = [(key, text) for key, text in keys_and_defaults(page) if not (key.startswith("+") or key.endswith("NAME"))]
    assert any(text for _, text in listed)
    for key, text in listed:
        found = OmegaConf.select(config, key, default=absent)
        assert found is not absent, key
        if text and key not in FILLED_IN and found != text:
            written = text.replace(",", "") if text[0].isdigit() else text
            assert found == OmegaConf.create(f"value: {written}").value, key
