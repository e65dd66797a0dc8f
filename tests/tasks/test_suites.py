import pytest

from ablation.errors import UsageError
from ablation.study.evaluate import evaluate
from ablation.tasks.levels import of_levels
from ablation.tasks.prepare import prepare_splits, write_splits


def sums(first, last):
    return [{"question": f"{n} + 1", "answer": n + 1, "level": f"Level {n % 3 + 1}"} for n in range(first, last)]


@pytest.fixture
def task(write_rows):
    return "task=file", f"task.train={write_rows('train.jsonl', sums(0, 30))}", "decoding.max_tokens=4"


def test_suites_are_scored_apart_and_leave_the_primary_result_alone(load_tiny, task, write_rows, tmp_path):
    suites = (
        f"task.suites.easy={write_rows('a.jsonl', sums(40, 43))}",
        f"+task.suites.hard=[{write_rows('b.jsonl', sums(50, 70))}]",
    )
    found = []
    for overrides in (), suites:
        config, policy = load_tiny(*task, *overrides)
        write_splits(prepare_splits(config), tmp_path)
        found.append(evaluate(config, policy, tmp_path, "held_out"))
    assert found[0].items == found[1].items
    assert {name: len(suite.items) for name, suite in found[1].suites.items()} == {"easy": 3, "hard": 8}
    assert not evaluate(config, policy, tmp_path, "dev").suites


def test_a_suite_may_overlap_held_out_items_and_nothing_else(prepare, task, write_rows):
    held_out = f"task.held_out={write_rows('test.jsonl', sums(100, 110))}"
    suite = f"task.suites.extra={write_rows('a.jsonl', [*sums(100, 103), {'question': '7+1', 'answer': 8}])}"
    with pytest.raises(UsageError, match=r"train.jsonl, row 8 \(\w+\) is .*a.jsonl, row 4 \(the suite 'extra'\)"):
        prepare(*task, held_out, suite)
    splits = prepare(*task, held_out, suite, "task.drop_overlap=true")
    assert (len(splits.train) + len(splits.dev), len(splits.held_out), len(splits.suites["extra"])) == (29, 10, 4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.suites.extra=absent.jsonl", "Cannot read the suite 'extra'"),
        ("task.suites.extra={pth:a}", "Did you mean 'path'"),
        ("+task.suites={a.b:x}", "Rename the suite"),
    ],
)
def test_a_bad_suite_is_refused(prepare, override, message):
    with pytest.raises(UsageError, match=message):
        prepare(override)


@pytest.mark.parametrize("engine_refuses", [False, True])
def test_greedy_evaluation_keeps_one_length_an_item(load_tiny, tmp_path, monkeypatch, engine_refuses):
    config, policy = load_tiny("eval.samples=0")
    write_splits(prepare_splits(config), tmp_path)
    both = evaluate(load_tiny()[0], policy, tmp_path, "held_out")
    if engine_refuses:
        monkeypatch.setattr("ablation.rollout.forked.shares_prefixes", lambda _: False)
    greedy = evaluate(config, policy, tmp_path, "held_out")
    assert config.study.metric == "greedy" and sum(greedy.outcomes.values()) == 8
    assert [(item.lengths, item.greedy_length) for item in greedy.items] == [
        ((), item.greedy_length) for item in both.items
    ]


def test_the_evaluation_has_its_own_temperature_and_ignores_that_of_training(load_tiny, tmp_path):
    config, policy = load_tiny()
    write_splits(prepare_splits(config), tmp_path)

    def lengths(*overrides):
        stops = "decoding.stop=[a,b,c,d,e,f,g,h]"
        return evaluate(load_tiny(stops, *overrides)[0], policy, tmp_path, "held_out").items

    assert lengths() == lengths("sampling.temperature=0.01", "sampling.max_tokens=2")
    assert all(set(item.lengths) == {item.greedy_length} for item in lengths("eval.temperature=1e-4"))


def test_levels_choose_training_problems(prepare, task):
    train = prepare(*task).train
    assert {problem.difficulty for problem in of_levels(train, [3, "level 1"])} == {"Level 1", "Level 3"}
    with pytest.raises(UsageError, match="The labels are: Level 1; Level 2; Level 3"):
        of_levels(train, [1, 5])


def test_a_suite_reads_the_tasks_columns_where_it_has_them(prepare, write_rows):
    def rows(first):
        return [{"question": f"q{n}", "answer": 0, "final": n, "pid": n % 100} for n in range(first, first + 20)]

    task = "task=file", f"task.train={write_rows('train.jsonl', rows(1))}", "task.answer_column=final"
    suites = f"task.suites.a={write_rows('a.jsonl', rows(101))}", f"task.suites.b={write_rows('b.jsonl', sums(0, 2))}"
    read = prepare(*task, *suites).suites
    assert {problem.answer for problem in read["b"]} == {"1", "2"}
    assert all(problem.answer != "0" and problem.columns["question"] for problem in read["a"])
    with pytest.raises(UsageError, match="A suite overlaps"):
        prepare(*task, *suites, "task.key_column=pid")
