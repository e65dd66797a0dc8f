"""Hydra takes 0.15 s to compose a config, and the tests compose thousands. These remember what cannot have changed."""

import pickle
from functools import cache
from pathlib import Path

import pytest
from hydra import compose
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser

TESTS = Path(__file__).parent
_load_file, _files = ConfigRepository.load_config, {}


def load_file_once(repository, config_path):
    source = repository._find_object_source(config_path, ObjectType.CONFIG)
    if source is None or source.scheme() != "pkg":
        return _load_file(repository, config_path)
    if (key := (source.provider, source.path, config_path)) not in _files:
        _files[key] = pickle.dumps(_load_file(repository, config_path))
    return pickle.loads(_files[key])


@cache
def _with_options(name, options, **flags):
    return pickle.dumps(compose(name, list(options), **flags))


def compose_options_once(name, overrides, **flags):
    """Hydra chooses the options and then sets the values. A folder that a test wrote is read every time."""
    if any(word.startswith("hydra.searchpath") and str(TESTS) not in word for word in overrides):
        return compose(name, overrides, **flags)
    values = [word for word in overrides if "." in word.partition("=")[0] or word.startswith("seed=")]
    values = [word for word in values if not word.lstrip("+~").startswith("hydra")]
    config = pickle.loads(_with_options(name, tuple(word for word in overrides if word not in values), **flags))
    ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(values), config)
    config.hydra.overrides.task = [word for word in overrides if not word.lstrip("+~").startswith("hydra")]
    return config


@pytest.fixture(scope="session", autouse=True)
def remember_compositions():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ConfigRepository, "load_config", load_file_once)
        patch.setattr("ablation.cli.compose.compose", compose_options_once)
        yield
