import pytest

from ablation.cli.main import dispatch
from ablation.errors import UsageError
from ablation.records import Evaluation, ItemOutcome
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
    with pytest.raises(UsageError, match="is a file"):
        dispatch([*words[:-1], f"hydra.run.dir={tmp_path / 'extra.csv'}"])
    with pytest.raises(UsageError, match="trains nothing"):
        dispatch([*words, "optimizer.lr=1"])


def test_it_gives_pass_at_k_with_intervals_on_the_terminal_and_in_its_file(tiny_model, tmp_path, capsys, monkeypatch):
    """One problem has three variants, all solved by one of six samples, and the other is never solved."""
    once = (True,) + (False,) * 5
    items = (*(ItemOutcome(name, "", once, True, "a") for name in "abc"), ItemOutcome("d", "", (False,) * 6, False))
    monkeypatch.setattr("ablation.cli.eval._evaluate", lambda *_: Evaluation(items, {}, (), 0.0))
    dispatch(["eval", str(tiny_model), "eval.samples=6", "study.metric=pass@3", f"hydra.run.dir={tmp_path}"])
    rows = {row["metric"]: row for row in read_json(tmp_path / "evaluation.json")["success"]}
    expected = {"sampled": 1 / 12, "greedy": 0.5, "pass@2": 1 / 6, "pass@3": 0.25, "pass@4": 1 / 3, "pass@6": 0.5}
    assert {metric: row["mean"] for metric, row in rows.items()} == pytest.approx(expected)
    assert "minimum (held-out) 2 pass@6 0.500 0.095 to 0.905" in " ".join(capsys.readouterr().out.split())
