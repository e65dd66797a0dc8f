import pytest

from ablation.cli.main import dispatch
from ablation.errors import UsageError
from ablation.storage.files import read_json
from ablation.training.run import save_model


def test_it_scores_an_adapter_on_a_task_and_its_suites(load_tiny, tmp_path, capsys):
    save_model(load_tiny("model.lora.rank=2")[1], tmp_path / "adapter")
    (tmp_path / "extra.csv").write_text("question,answer\none,1\ntwo,2\n")
    words = ["eval", str(tmp_path / "adapter"), "eval.items=8", "eval.samples=0", f"hydra.run.dir={tmp_path / 'out'}"]
    assert dispatch([*words, f"task.suites.extra={tmp_path / 'extra.csv'}"]) == 0
    rows = [line.split()[:4] for line in capsys.readouterr().out.splitlines()[1:3]]
    assert rows == [["minimum", "(held-out)", "8", "greedy"], ["extra", "2", "greedy", "0.000"]]
    assert len(read_json(tmp_path / "out" / "evaluation.json")["suites"]["extra"]["items"]) == 2
    with pytest.raises(UsageError, match="already holds an evaluation"):
        dispatch(words)
    with pytest.raises(UsageError, match="trains nothing"):
        dispatch([*words, "optimizer.lr=1"])
