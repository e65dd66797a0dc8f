"""Evaluated items are distinct problems, in an order that the data's own does not decide."""

from dataclasses import replace

from ablation.config import TaskConfig
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.tasks.store import read_dev


def splits_of(tiny_config, monkeypatch, records):
    monkeypatch.setattr(TaskConfig, "resolve", lambda _: lambda: records)
    return prepare_splits(replace(tiny_config(), task=TaskConfig(target="own", chat=False)))


def test_a_fifth_of_the_keys_is_held_out_and_their_rows_are_one_family(tiny_config, tmp_path):
    rows = [f"what is {key} in wording {row},{key + 100},k{key}" for key in range(100) for row in range(20)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["question,answer,source", *rows]))
    splits = prepare_splits(tiny_config("task=file", f"task.train={path}", "task.key_column=source"))
    assert (len(splits.held_out), len({problem.answer for problem in splits.held_out})) == (400, 20)
    assert len({problem.answer for problem in splits.held_out[:20]}) == 20
    assert len({(problem.answer, problem.family or problem.id) for problem in splits.held_out}) == 20
    write_splits(splits, tmp_path)
    assert read_dev(tmp_path) == splits.dev and len({problem.family or problem.id for problem in splits.dev}) == 10


def test_an_own_tasks_sorted_splits_are_shuffled_the_same_way_every_time(tiny_config, monkeypatch):
    def records(name):
        return [
            {"prompt": f"{name} {n}", "answer": "1", "difficulty": "easy" if n < 100 else "hard"} for n in range(200)
        ]

    given = {name: records(name) for name in ("train", "dev", "held_out")}
    splits = splits_of(tiny_config, monkeypatch, given)
    for split in splits.dev, splits.held_out:
        assert 15 < sum(problem.difficulty == "hard" for problem in split[:50]) < 35
    backwards = splits_of(tiny_config, monkeypatch, {name: rows[::-1] for name, rows in given.items()})
    assert [problem.prompt for problem in backwards.held_out] == [problem.prompt for problem in splits.held_out]
