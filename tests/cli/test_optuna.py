import pytest
import yaml

from ablation.cli import app


@pytest.mark.parametrize(
    ("sweeper", "best"),
    [("optuna", 0.338), ("optuna hydra.sweeper.direction=minimize", 0.0), ("lowest", 0.0)],
)
def test_optuna_maximises_unless_the_user_says_otherwise(sweeper, best, tmp_path, monkeypatch):
    (tmp_path / "hydra/sweeper").mkdir(parents=True)
    (tmp_path / "hydra/sweeper/lowest.yaml").write_text("defaults: [optuna, _self_]\ndirection: minimize\n")
    scores = iter([0.0, 0.338])
    monkeypatch.setattr(app, "_run", lambda *_: next(scores))
    monkeypatch.setattr("sys.argv", ["ablate"])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    search = f"-m hydra/sweeper={sweeper} hydra.sweeper.n_trials=2 optimizer.lr=interval(1e-6,1e-4)"
    assert app.main([*search.split(), f"hydra.sweep.dir={tmp_path}/out", "--config-dir", str(tmp_path)]) == 0
    assert yaml.safe_load((tmp_path / "out/optimization_results.yaml").read_text())["best_value"] == best
