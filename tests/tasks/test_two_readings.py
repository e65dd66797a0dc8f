"""Where a file has two readings, planning asks, and the key that it names settles the matter."""

import json
import re

import pandas as pd
import pytest

from ablation.errors import UsageError
from ablation.tasks.prepare import write_splits
from ablation.tasks.scoring import Scorer
from ablation.tasks.store import read_train

SAVERS = {
    "jsonl": lambda rows, path: path.write_text("\n".join(map(json.dumps, rows))),
    "csv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    "parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
}


@pytest.fixture
def plan(prepare, tmp_path):
    """Twelve sums, each with the further cells that `more` gives it."""

    def plan(more, *keys, saved="jsonl"):
        rows = [{"question": f"Add {n} and 20.", "answer": n + 20} | more(n) for n in range(1, 13)]
        SAVERS[saved](rows, path := tmp_path / f"rows.{saved}")
        return prepare("task=file", f"task.train={path}", "task.chat=false", *keys)

    return plan


def first(splits):
    return min((*splits.train, *splits.dev, *splits.held_out), key=lambda problem: int(problem.source.split()[-1]))


@pytest.fixture
def rights(tiny_config):
    scorer = Scorer(tiny_config("task=file", "verifier.seconds=10").verifier, 0, training=False)
    return lambda problem, *answers: [each for each in answers if scorer.accepts(problem, rf"\boxed{{{each}}}")]


def test_a_list_of_truth_values_is_one_answer_once_the_user_says_so(plan, rights):
    def row(n):
        return {"answer": [n % 2 == 1, n % 3 == 1, n > 5]}

    with pytest.raises(UsageError, match=r"row 1: .*task.answer_lists=accepted.*task.answer_lists=whole"):
        plan(row)
    answers = "[true, true, false]", "true", "false", "[true, false, true]"
    assert rights(first(plan(row, "task.answer_lists=whole")), *answers) == ["[true, true, false]"]


@pytest.mark.parametrize("saved", ["jsonl", "csv"])
@pytest.mark.parametrize("named", [list("ABCD"), [0, 1, 2, 3], ["red", "tan", "blue, dark", "grey"]])
def test_a_list_of_choices_is_all_of_them_or_any(named, saved, plan, rights):
    def row(n):
        return {"options": ["red", "tan", "blue, dark", "grey"], "answer": [named[3], named[(n - 1) % 3]]}

    with pytest.raises(UsageError, match=r"task\.answer_lists=whole"):
        plan(row, saved=saved)
    answers = "A, D", "D, A", "A", "D", "A, B, D"
    assert rights(first(plan(row, "task.answer_lists=whole", saved=saved)), *answers) == ["A, D", "D, A"]
    assert rights(first(plan(row, "task.answer_lists=accepted", saved=saved)), *answers) == ["A", "D"]


def test_a_verifier_of_text_is_asked_about_a_list_in_a_cell_too(plan):
    def row(n):
        return {"answer": f'["a{n}", "b{n}"]'}

    with pytest.raises(UsageError, match=r"task\.answer_lists=whole"):
        plan(row, "verifier=exact")
    assert first(plan(row, "verifier=exact", "task.answer_lists=whole")).answer == '["a1", "b1"]'


def test_a_grid_is_asked_about(plan):
    with pytest.raises(UsageError, match=r"task\.answer_lists=whole"):
        plan(lambda n: {"answer": [[n, 1], [2, 3]]})
    assert first(plan(lambda n: {"answer": [[n, 1]]}, "task.answer_lists=whole", "verifier=exact")).answer == "[[1, 1]]"


def test_nothing_is_joined_to_a_finished_prompt(plan):
    with pytest.raises(UsageError, match=r"'context'.*put it in the messages"):
        plan(lambda n: {"question": f"<|user|>Add {n}.<|assistant|>", "context": f"Ann has {n} pears."})


def test_a_rounded_number_is_meant_as_written_or_left_out(plan):
    def row(n):
        return {"answer": "1.23457E+11"} if n == 1 else {}

    with pytest.raises(UsageError, match=r"(?s)task.skip_invalid=true.*row 1: 1.23457E\+11.*task.exact_numbers=true"):
        plan(row)
    assert [first(plan(row, f"task.{key}=true")).answer for key in ("exact_numbers", "skip_invalid")] == [
        "1.23457E+11",
        "22",
    ]


@pytest.mark.parametrize("saved", SAVERS)
def test_columns_that_differ_in_case_are_chosen_by_their_spelling(saved, plan):
    def row(n):
        return {"Question": f"Describe adding {n} and 20."}

    with pytest.raises(UsageError, match=r"task\.prompt_column=question or task\.prompt_column=Question"):
        plan(row, saved=saved)
    assert first(plan(row, "task.prompt_column=question", saved=saved)).prompt == "Add 1 and 20."
    assert first(plan(row, "task.prompt_column=Question", saved=saved)).prompt == "Describe adding 1 and 20."


def test_a_spelling_with_a_space_is_quoted(plan):
    with pytest.raises(UsageError, match=r"or task\.prompt_column=.'question '."):
        plan(lambda n: {"question ": f"Other {n}"})
    assert first(plan(lambda n: {"question ": f"Other {n}"}, "task.prompt_column='question '")).prompt == "Other 1"


def test_so_are_fields_and_context_but_not_columns_that_agree(plan):
    def row(n):
        return {"gold": {"Value": n, "value": -n}, "context": f"Case {n}.", "Context": f"Other {n}."}

    with pytest.raises(UsageError, match=r"'context' and 'Context'.*task\.template"):
        plan(row)
    with pytest.raises(UsageError, match=r"task\.answer_column=gold\.Value or"):
        plan(row, "task.answer_column=gold.VALUE", "task.template='{context} {problem}'")
    chosen = first(plan(row, "task.answer_column=gold.value", "task.template='{context} {problem}'"))
    assert (chosen.prompt, chosen.answer) == ("Case 1. Add 1 and 20.", "-1")
    assert first(plan(lambda n: {"Question": f"Add {n} and 20." if n % 2 else None})).prompt == "Add 1 and 20."


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"Set Up": f"Ann has {n} pears."},
        lambda n: {"facts": [f"It is day {n}.", "It rains."]},
        lambda n: {"given": {"deep": {"rule": f"x = {n}"}}},
        lambda n: {"key": "abcdefghijklm"[n:]},
        lambda n: {"possible_answers": f"A) {n} pears B) all"},
        lambda n: {"expression": f"{n}+20"},
        lambda n: {"question": "Add the two.", "a": n, "b": 20},
        lambda n: {"question": "Solve it.", "equation": f"x - 20 = {n}", "id": n},
    ],
)
def test_an_unseen_column_that_may_be_part_of_the_problem_is_asked_about(row, plan):
    with pytest.raises(UsageError, match="the model would not see") as refusal:
        plan(row)
    dismissing, showing = re.search(r'set (\S+)\. .* as in (task.template=".*")', str(refusal.value)).groups()
    assert len({problem.prompt for problem in plan(row, showing.replace('"', "")).train}) == 9
    if "question" not in row(1):
        assert (
            first(plan(row, dismissing)).prompt
            == first(plan(row, "task.ignore_columns=true")).prompt
            == "Add 1 and 20."
        )


@pytest.mark.parametrize("saved", SAVERS)
def test_ids_labels_sources_and_solutions_stop_nothing(saved, plan):
    def row(n):
        return {
            "ID": f"sum {n}",
            "ref": f"chal-{n}",
            "Topic": f"sums up to {n + 20}",
            "strand": ["number sense", "algebra"][n % 2],
            "data_source": f"Workbook 3, page {n}",
            "Worked Solution": f"{n} + 20 = {n + 20}",
            "Equation": f"( {n} + 20 )",
            "original": f"Add {n}  and 20.",
            "parts": [n, 20],
            "SourceName": f"Workbook of class {n}",
            "Topic (main)": f"adding {n}",
            "problem_number": f"3.{n} a",
            "extra_info": {"index": n, "note": f"from batch {n}"},
        }

    splits = plan(row, saved=saved)
    assert splits.warnings == [] and "see the column(s) id, ref, topic, strand, data_source, worked" in splits.notes[0]


def test_a_column_that_a_reward_takes_is_not_asked_about(plan, tmp_path, monkeypatch):
    (tmp_path / "hinted.py").write_text("def uses(completions, hint, **columns):\n    return []\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert plan(lambda n: {"hint": f"Count on from {n}."}, "reward.functions=[hinted.uses]").train


@pytest.mark.parametrize("saved", ["jsonl", "parquet"])
def test_columns_keep_their_types(saved, plan, tmp_path):
    cells = {"parts": [3, 4], "share": 0.25, "whole": 2.0, "code": "007", "meta": {"rank": [{"of": 2}], "ok": True}}
    write_splits(plan(lambda n: cells, saved=saved), tmp_path)
    problem = read_train(tmp_path)[0]
    assert json.dumps({name: problem.columns[name] for name in cells}) == json.dumps(cells)
    assert problem.columns["answer"] == int(problem.answer)


@pytest.mark.parametrize("saved", SAVERS)
def test_a_field_can_be_named_at_any_depth(saved, plan):
    assert (
        first(plan(lambda n: {"a": {"b": {"c": {"d": -n}}}}, "task.answer_column=a.b.c.d", saved=saved)).answer == "-1"
    )
    splits = plan(lambda n: {"answer": None, "reward_model": {"ground_truth": {"target": str(-n)}}}, saved=saved)
    assert first(splits).answer == "-1"


@pytest.mark.parametrize(
    "chat",
    [
        "<|im_start|>user\nAdd {} and 20.<|im_end|>\n<|im_start|>assistant\n",
        "Be brief.<|user|>Add {} and 20.<|assistant|>",
        "<s>[INST] Add {} and 20. [/INST]",
        "<start_of_turn>user\nAdd {} and 20.<end_of_turn>\n<start_of_turn>model\n<think>",
    ],
)
def test_a_prompt_that_has_its_turn_markers_is_seen_once(chat, plan):
    as_message = plan(lambda n: {"question": [{"role": "user", "content": chat.format(n)}]}, "task.chat=null")
    as_text = plan(lambda n: {"question": chat.format(n)}, "task.chat=true", "task.system=Hello")
    in_template = plan(lambda n: {"question": n}, "task.chat=null", f"task.template='{chat.format('{problem}')}'")
    assert {first(splits).prompt for splits in (as_message, as_text, in_template)} == {chat.format(1)}
    assert "task.system has no effect" in as_text.warnings[-1]
