import pytest

from ablation.tasks.prepare import prepare_splits, write_splits


@pytest.fixture(scope="session")
def data(tiny_config, tmp_path_factory):
    write_splits(prepare_splits(tiny_config()), folder := tmp_path_factory.mktemp("data"))
    return folder
