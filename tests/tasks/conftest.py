import json

import pytest

from ablation.cli.compose import compose_config
from ablation.tasks.prepare import prepare_splits


@pytest.fixture
def write_rows(tmp_path):
    def write(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def prepare(tiny_model):
    def prepare(*overrides, config_dir=None):
        return prepare_splits(compose_config([f"model.name={tiny_model}", *overrides], config_dir))

    return prepare
