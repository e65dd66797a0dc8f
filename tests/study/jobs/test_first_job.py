import sys

import pytest

from ablation.errors import UsageError
from ablation.study.jobs.checks import build_components


def test_a_function_that_fails_only_where_the_jobs_run_is_refused_there(rehearse, load_tiny, tmp_path, monkeypatch):
    (tmp_path / "needs_a_key.py").write_text("import os\ndef term(completion):\n    return len(os.environ['JUDGE'])\n")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("JUDGE", "here")
    study = rehearse("reward.functions=[needs_a_key.term]", config_dir=str(tmp_path)).study
    monkeypatch.delenv("JUDGE")
    with pytest.raises(UsageError, match="term raised KeyError"):
        build_components(study, load_tiny()[1])
