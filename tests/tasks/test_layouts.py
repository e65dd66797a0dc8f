"""Layouts of public data sets. The rows in `layouts/` are made up."""

import json
from pathlib import Path

import pandas as pd
import pytest

from ablation.cli.plan import main
from ablation.errors import UsageError
from ablation.records import Message
from ablation.tasks.from_files import read_task
from ablation.tasks.prepare import write_splits
from ablation.tasks.scoring import Scorer
from ablation.tasks.store import read_train

LAYOUTS = Path(__file__).with_name("layouts")
LETTERED = "Which of these equals 13 + 4?\nA) 17\nB) 18\nC) 15\nD) 22"


def everything(splits):
    return [*splits.train, *splits.dev, *splits.held_out]


def first_row(splits):
    (problem,) = (each for each in everything(splits) if each.source.endswith("row 1"))
    return problem


@pytest.fixture
def layout(prepare):
    return lambda name, *more: prepare("task=file", f"task.train={LAYOUTS / name}", "task.chat=false", *more)


@pytest.fixture
def rights(tiny_config):
    scorer = Scorer(tiny_config("task=file", "verifier.seconds=10").verifier, 0, training=False)
    return lambda problem, *answers: [
        answer for answer in answers if scorer.score(problem, [rf"\boxed{{{answer}}}"])[0] == (1.0,)
    ]


@pytest.fixture
def read_rows(write_rows):
    return lambda rows, **options: read_task(train=str(write_rows("rows.jsonl", rows)), **options)


@pytest.mark.parametrize(
    ("name", "prompt", "right", "wrong"),
    [
        (
            "context_column.jsonl",
            "A shelf holds 13 marbles, and 4 more are added.\n\nHow many marbles are on the shelf now?",
            ["17"],
            ["13"],
        ),
        ("options_text.jsonl", "Which of these equals 13 + 4?\nA) 17 B) 18 C) 15 D) 22", ["A", "17"], ["B", "18"]),
        ("choices_index.jsonl", LETTERED, ["A", "A) 17", "17"], ["0", "B", "B) 17"]),
        ("options_mapping_label.jsonl", LETTERED, ["A"], ["C"]),
        ("input_label.jsonl", "Double 13.", ["26"], ["13"]),
        ("bracketed_unit.jsonl", "A jar has 13 marbles and gains 4. How many has it now?", ["17"], ["18"]),
        ("accepted_answers_list.jsonl", "Write 1 eighths as a number.", ["1/8", "0.125"], ["8"]),
        ("from_value_messages.json", (Message("user", "Multiply 13 by 4."),), ["52"], ["4"]),
        ("dialogue_pairs.json", (Message("user", "Take 4 from 13."),), ["9"], ["4"]),
        ("plain.jsonl", "What is 13 plus 4?", ["17"], ["4"]),
    ],
)
def test_a_layout_gives_its_right_reading(name, prompt, right, wrong, layout, rights):
    splits = layout(name)
    assert len(everything(splits)) == 12
    assert first_row(splits).prompt == prompt
    assert rights(first_row(splits), *right, *wrong) == right
    assert all("task.chat=false" in warning for warning in splits.warnings)


def test_a_list_in_a_string_is_asked_about_and_its_answers_survive_freezing(layout, rights, tmp_path):
    name = "accepted_answers_json_string.jsonl"
    with pytest.raises(UsageError, match=r"row 1.*task.answer_lists=accepted.*task.answer_lists=whole"):
        layout(name)
    assert first_row(layout(name, "task.answer_lists=whole")).answer == "[4, -4]"
    splits = layout(name, "task.answer_lists=accepted")
    assert rights(first_row(splits), "4", "-4", "16", "4, -4") == ["4", "-4"]
    write_splits(splits, tmp_path)
    assert read_train(tmp_path) == splits.train


def test_an_interval_stays_one_answer(read_rows):
    (item,) = read_rows([{"question": "Where?", "answer": "[2, 5]"}]).splits["train"]
    assert (item.answer, item.also_accepted) == ("[2, 5]", ())


def test_an_unreadable_accepted_answer_is_left_out_aloud(prepare, write_rows):
    rows = [{"question": f"Say {n}.", "answer": ["it is the number there", str(n)]} for n in range(10)]
    splits = prepare("task=file", f"task.train={write_rows('a.jsonl', rows)}", "task.answer_lists=accepted")
    assert (first_row(splits).answer, first_row(splits).also_accepted) == ("0", ())
    assert splits.warnings[0].startswith("Left out 10 accepted answer(s)")


def test_a_last_assistant_turn_is_dropped_aloud_or_continued(layout):
    dropped, continued = (
        layout("assistant_prefill.jsonl"),
        layout("assistant_prefill.jsonl", "task.continue_last_turn=true"),
    )
    assert first_row(dropped).prompt == (Message("user", "Triple 13."),)
    assert any("task.continue_last_turn=true" in warning for warning in dropped.warnings)
    assert first_row(continued).prompt[-1] == Message("assistant", "I will work it out first.\n<think>")
    assert not any("continue_last_turn" in warning for warning in continued.warnings)


def test_one_training_problem_plans_unless_dev_is_asked_for(layout):
    task = "one_example_train.jsonl", f"task.held_out={LAYOUTS / 'plain.jsonl'}"
    splits = layout(*task)
    assert (len(splits.train), len(splits.dev), len(splits.held_out)) == (8, 0, 12)
    with pytest.raises(UsageError, match=r"task\.dev=PATH"):
        layout(*task, "eval.dev_points=2")


def test_repeated_held_out_problems_count_once(layout):
    splits = layout("plain.jsonl", f"task.held_out={LAYOUTS / 'repeated_held_out.jsonl'}")
    assert len(splits.held_out) == len({problem.prompt for problem in splits.held_out}) == 12


def test_problems_under_another_instruction_are_a_leak(layout):
    with pytest.raises(UsageError, match=r"12 held-out problem\(s\) are also in train"):
        layout("leak_train.jsonl", f"task.held_out={LAYOUTS / 'repeated_held_out.jsonl'}")


OPTIONS = ["red", "green", "dark blue"]


@pytest.mark.parametrize(
    "row",
    [
        lambda i: {"choices": OPTIONS, "answer": i},
        lambda i: {"choices": OPTIONS, "answer": i + 1},
        lambda i: {"options": OPTIONS, "answer": OPTIONS[i]},
        lambda i: {"options": ["A)red", "B)green", "C)dark blue"], "correct": "ABC"[i]},
        lambda i: {"choices": {"text": OPTIONS, "label": ["1", "2", "3"]}, "answerKey": str(i + 1)},
        lambda i: {"choices": [{"label": a, "text": b} for a, b in zip("abc", OPTIONS, strict=True)], "gold": "abc"[i]},
        lambda i: {"options": dict(zip("ABC", OPTIONS, strict=True)) | {"D": None}, "answer": f"({'ABC'[i]})"},
        lambda i: dict(zip("ABC", OPTIONS, strict=True)) | {"D": "", "answer": f"{'ABC'[i]}) {OPTIONS[i]}"},
        lambda i: {f"option_{n}": text for n, text in enumerate(OPTIONS, 1)} | {"answer": i + 1},
        lambda i: {"choices": "['red' 'green'\n 'dark blue']", "answer": i},  # as NumPy prints a list
        lambda i: {"choices": json.dumps(OPTIONS), "answer": i},
    ],
)
def test_choices_are_lettered_however_they_come(row, read_rows):
    data = read_rows([{"question": f"Colour {i}?"} | row(i) for i in range(3)])
    assert [(item.prompt, item.answer) for item in data.splits["train"]] == [
        (f"Colour {i}?\nA) red\nB) green\nC) dark blue", "ABC"[i]) for i in range(3)
    ]
    assert data.faults + data.warnings == []


def test_an_answer_that_could_name_two_choices_is_asked_about(prepare, write_rows):
    rows = [{"question": f"Pick {n}.", "choices": ["2", "0", "1"], "answer": n % 3} for n in range(12)]
    task = "task=file", f"task.train={write_rows('a.jsonl', rows)}"
    with pytest.raises(UsageError, match=r"row 1.*choice A or B.*choice_answers=from_0.*choice_answers=text"):
        prepare(*task)
    assert [first_row(prepare(*task, f"task.choice_answers={how}")).answer for how in ("from_0", "text")] == ["A", "B"]


def test_each_file_has_its_own_reading_and_a_small_one_follows_the_others(write_rows):
    def rows(name, *answers):
        return str(write_rows(name, [{"question": f"{n}?", "choices": OPTIONS, "answer": n} for n in answers]))

    data = read_task(train=rows("a.jsonl", 1, 2, 3), dev=rows("b.jsonl", "c", "a"), held_out=rows("c.jsonl", 2))
    assert ["".join(item.answer for item in items) for items in data.splits.values()] == ["ABC", "CA", "B"]


def test_choices_are_not_shown_twice_and_an_answer_beyond_them_is_a_fault(read_rows):
    rows = [{"question": f"{n}?\n(A) red\n(B) green", "choices": OPTIONS[:2], "answer": "ABE"[n]} for n in range(3)]
    data = read_rows(rows)
    assert [item.prompt for item in data.splits["train"]] == [row["question"] for row in rows[:2]]
    assert "row 3: the answer 'E' names none of its choices" in data.faults[0]


def test_choices_that_differ_in_a_unit_are_told_apart_by_letter_alone(read_rows):
    (item,) = read_rows([{"question": "How far?", "choices": ["3 km", "3 m"], "answer": "3 km"}]).splits["train"]
    assert (item.answer, item.also_accepted) == ("A", ())


def test_columns_called_a_and_b_are_no_choices_unless_the_answers_name_them(read_rows):
    rows = [{"question": f"The least of {n} and 2?", "a": n, "b": 2, "answer": min(n, 2)} for n in range(4)]
    assert [(item.prompt, item.answer) for item in read_rows(rows).splits["train"]] == [
        (row["question"], str(row["answer"])) for row in rows
    ]


def test_an_instruction_goes_before_its_input(read_rows):
    rows = [{"instruction": "Add.", "input": "2 3", "output": 5}, {"instruction": "Halve 8.", "input": "", "output": 4}]
    assert [(item.prompt, item.answer) for item in read_rows(rows).splits["train"]] == [
        ("Add.\n\n2 3", "5"),
        ("Halve 8.", "4"),
    ]


def test_every_text_column_that_the_model_would_not_see_is_named(read_rows):
    row = {"id": 7, "question": "How many?", "answer": 2, "Set Up": "Ann has two.", "nums": [1, 2], "empty": None}
    with pytest.raises(UsageError, match=r"column\(s\) 'set_up', 'a.b.c', where .*=\[set_up,a.b.c\]"):
        read_rows([row | {"a": {"b": {"c": "count"}, "rank": 1}}])
    with pytest.raises(UsageError, match="'context'"):
        read_rows([{"context": "Ann has two.", "stem": "How many?", "answer": 2}], prompt_column="stem")


@pytest.mark.parametrize("name", ["choices_index.jsonl", "options_mapping_label.jsonl", "leak_train.jsonl"])
@pytest.mark.parametrize("through_parquet", [False, True])
def test_nested_columns_read_the_same_from_a_csv_file(name, through_parquet, tmp_path):
    frame = pd.read_json(LAYOUTS / name, lines=True, dtype=False)
    if through_parquet:  # which turns lists into NumPy's arrays
        frame.to_parquet(tmp_path / "a.parquet")
        frame = pd.read_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    saved, given = (read_task(train=str(path)).splits["train"] for path in (tmp_path / "a.csv", LAYOUTS / name))
    assert [(item.prompt, item.answer) for item in saved] == [(item.prompt, item.answer) for item in given]


@pytest.mark.parametrize(
    ("answer", "is_reported"),
    [
        ("1.23457E+11", True),
        ("1E+20", True),
        ("3.33333E-05", True),
        ("2.5E-05", False),
        ("1.2345678901234568e+17", True),
        ("123456789012345000", True),
        ("0.333333333", True),
        ("1.25E+02", False),
        ("6.02e+23", False),
        ("1000000000000000000", False),
        ("123456789012", False),
        ("0.015625", False),
    ],
)
def test_a_number_that_a_spreadsheet_rounded_is_reported(answer, is_reported, read_rows):
    faults = read_rows([{"question": "How much?", "answer": answer}]).faults
    assert [f"row 1: {answer}" in fault for fault in faults] == [True] * is_reported


def test_plan_prints_a_training_prompt_its_reference_and_the_unused_columns(tiny_model, write_rows, capsys):
    rows = [{"question": f"say {n}", "answer": [n, -n], "hint": "be brief\x1b[2J"} for n in range(1, 4)]
    held_out = write_rows("b.jsonl", [{"question": f"secret {n}", "answer": n} for n in range(2)])
    data = f"task.train={write_rows('a.jsonl', rows[:1])}", f"task.held_out={held_out}"
    data += "task.answer_lists=accepted", "task.ignore_columns=[hint]"
    assert main([f"model.name={tiny_model}", "task=file", *data, "seed=0,1,2", "budget.hours=9"]) == 0
    shown = capsys.readouterr().out
    assert "\n<s>user say 1\nassistant \n" in shown and "Its reference: 1  or  -1" in shown
    assert "does not see the column(s) hint." in shown and "an empty answer 0 of 1" in shown and "secret" not in shown


def test_a_question_that_numbers_its_choices_keeps_its_answer(read_rows):
    question = "Which?\n1. red\n2. green\n3. dark blue\nReply with the number."
    data = read_rows([{"question": question, "choices": OPTIONS, "answer": 1}])
    assert [(item.prompt, item.answer) for item in data.splits["train"]] == [(question, "1")]


@pytest.mark.parametrize(
    ("row", "accepted"),
    [
        ({"choices": ["2 apples", "3 apples"], "answer": "3 apples"}, ("B", "3 apples")),
        ({"choices": ["B", "A"], "answer": "A"}, ("A",)),
        ({"options": "Options: A) red B) green", "gold": "[0]"}, ("A",)),
        ({"choices": {"text": ["red", "green"], "label": True}, "answer": "b"}, ("B",)),
        ({"answer": 10, "answer_1": 10, "answer_2": 11}, ("10",)),
    ],
)
def test_what_a_row_of_choices_accepts(row, accepted, read_rows):
    (item,) = read_rows([{"question": "Which?"} | row]).splits["train"]
    assert (item.answer, *item.also_accepted) == accepted


def test_a_column_that_only_some_prompts_show_is_named(read_rows):
    options = ["A) 12 B) 13", "A) 1 B) 2", "first 1, second 2"]
    with pytest.raises(UsageError, match=r"would not see the column\(s\) 'options'"):
        read_rows([{"question": f"{n}?", "options": each, "answer": "A"} for n, each in enumerate(options)])


def test_short_context_is_kept_and_an_empty_cell_of_pandas_is_not(read_rows):
    rows = [{"context": each, "question": "Add 120.", "answer": 1} for each in ("12", float("nan"))]
    assert [item.prompt for item in read_rows(rows).splits["train"]] == ["12\n\nAdd 120.", "Add 120."]


def test_a_rounded_number_in_a_prompt_is_reported(read_rows):
    (fault,) = read_rows([{"instruction": "Halve it.", "input": "1.23410E+11", "output": 1}]).faults
    assert "row 1: 1.23410E+11" in fault


def test_nested_columns_read_from_a_mapping_of_lists_and_conversations_from_a_csv_file(tmp_path):
    frame = pd.read_json(LAYOUTS / "leak_train.jsonl", lines=True)
    (tmp_path / "a.json").write_text(json.dumps(frame.to_dict("list")))
    assert read_task(train=str(tmp_path / "a.json")).splits["train"][0].answer == "32"
    turns = [{"from": "human", "value": "1+1?"}, {"from": "gpt", "value": "#### 2"}]
    pd.DataFrame({"conversations": [turns]}).to_csv(tmp_path / "a.csv")
    assert read_task(train=str(tmp_path / "a.csv")).splits["train"][0].answer == "#### 2"
