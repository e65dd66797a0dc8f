import json

import hydra
import pytest

from ablation.cli.compose import compose_with_hydra, freeze
from ablation.config import RunConfig
from ablation.errors import UsageError
from ablation.storage.files import append_line, read_json, read_lines, replacing, write_json
from ablation.storage.schema import from_plain, to_plain


def test_config_survives_json(tiny_config):
    config = tiny_config("model.lora.targets=[q_proj,v_proj]", "objective=dapo")
    assert from_plain(RunConfig, json.loads(json.dumps(to_plain(config)))) == config
    assert config.model.lora.targets == ("q_proj", "v_proj")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampling.group_size=1", "group_size must be at least 2"),
        ("sampling.group_size=2.5", "must be a whole number"),
        ("optimizer.lr=nan", "optimizer.lr must be at least 0"),
        ("decoding.temperature=0", "must be above 0"),
        ("objective.reduction=tokens", "Did you mean 'token'"),
        ("+decoding.temprature=1", "Did you mean 'temperature'"),
        ("decoding.stop=x", "must be a list"),
    ],
)
def test_bad_values(tiny_config, override, message):
    with pytest.raises(UsageError, match=message):
        tiny_config(override)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "a.json"
    write_json(path, {"value": 1})
    with pytest.raises(OSError), replacing(path) as scratch:
        scratch.write_text("{")
        raise OSError("disk full")
    assert read_json(path) == {"value": 1}
    assert list(tmp_path.iterdir()) == [path]


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "a.json").write_text('{"format_version": 99}')
    with pytest.raises(UsageError, match="format 99"):
        read_json(tmp_path / "a.json")


def test_a_torn_line_costs_only_itself(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"n": 1}\n{"n": ')
    append_line(path, {"n": 3})
    assert read_lines(path) == [{"n": 1}, {"n": 3}]


def test_the_compositions_that_tests_remember_are_hydras(monkeypatch):
    overrides = ["optimizer.lr=0.5", "kernel=reference", "+sampling.more=[1]", "seed=3", "hydra.run.dir=here"]
    remembered = compose_with_hydra(overrides)
    monkeypatch.setattr("ablation.cli.compose.compose", hydra.compose)
    fresh = compose_with_hydra(overrides)
    assert remembered.hydra.overrides == fresh.hydra.overrides
    assert freeze(remembered, []) == freeze(fresh, [])
