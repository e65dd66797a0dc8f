import pytest

from ablation.cli.compose import compose_config
from ablation.errors import UsageError


@pytest.fixture
def compose_own(tmp_path):
    def compose(group, parameters, keys, *overrides):
        (tmp_path / "own_target.py").write_text(f"def make({parameters}):\n    pass\n")
        (tmp_path / group).mkdir()
        (tmp_path / group / "own.yaml").write_text(f"_target_: own_target.make\n{keys}\n")
        return getattr(compose_config([f"{group}=own", *overrides], str(tmp_path)), group)

    return compose


@pytest.mark.parametrize(
    ("key", "parameters", "keys", "overrides"),
    [
        ("sampling.temperature", "problems, config, seed, temperature=1", "temperature: -3", ()),
        ("sampling.max_tokens", "problems, config, seed, max_tokens=7", "max_tokens: null", ()),
        ("sampling.temperature", "problems, config, seed, **keys", "temperature: 0.1", ()),
        ("sampling.temperature", "problems, config, seed, temperature=1", "", ("+sampling.temperature=-3",)),
        ("sampling.group_size", "problems, config, seed, group_size=2", "", ("sampling.group_size=4",)),
        ("objective.minibatches", "config, minibatches", "minibatches: 1", ()),
        ("task.name", "name", "name: sums", ()),
        ("reward.weight", "weight", "weight: 0.5", ()),
    ],
)
def test_a_key_that_could_be_the_groups_or_the_options_is_refused(compose_own, key, parameters, keys, overrides):
    with pytest.raises(UsageError, match=rf"=own sets {key}, .* rename it"):
        compose_own(key.partition(".")[0], parameters, keys, *overrides)


@pytest.mark.parametrize(
    ("key", "value", "parameters", "keys", "overrides"),
    [
        ("sampling.temperature", 0.5, "problems, config, seed", "temperature: 0.5", ()),
        ("sampling.temperature", 0.5, "problems, config, seed, **keys", "", ("sampling.temperature=0.5",)),
        ("sampling.temperature", None, "problems, config, seed, temperature=1", "", ()),
        ("optimizer.lr", 0.1, "weights, lr", "lr: 0.1", ()),
        ("reward.weight", 0.5, "completions, **columns", "weight: 0.5", ()),
    ],
)
def test_a_key_with_one_reading_is_the_groups(compose_own, key, value, parameters, keys, overrides):
    group, name = key.split(".")
    part = compose_own(group, parameters, keys, *overrides)
    assert (getattr(part, name), part.options) == (value, {})
