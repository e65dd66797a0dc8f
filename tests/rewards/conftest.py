import sys

import pytest


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """Saves source as `own_functions`, and returns the folder for --config-dir."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    sys.modules.pop("own_functions", None)

    def save(source):
        (tmp_path / "own_functions.py").write_text(source)
        return str(tmp_path)

    yield save
    sys.modules.pop("own_functions", None)
