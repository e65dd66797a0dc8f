import gzip
import json

import pandas as pd
import pytest

from ablation.errors import UsageError
from ablation.records import Message
from ablation.tasks.from_files import read_task

PROBLEMS = [("Zoë has 2, then 3; how many?", "5"), ('Half of "5"\nis what?', "2.5"), ("What is {1} - 4?", "-3")]
ROWS = [{"question": question, "answer": answer} for question, answer in PROBLEMS]
FRAME = pd.DataFrame(ROWS)
CSV, JSONL = FRAME.to_csv(index=False), FRAME.to_json(orient="records", lines=True, force_ascii=False)

SAVED = {
    "clean.csv": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";").replace("2.5", "2,5"),
    "tabs.csv": FRAME.to_csv(index=False, sep="\t"),
    "utf16.tsv": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "windows.csv": CSV.encode("cp1252"),
    "title.CSV": "Week 3, maths\n\n" + CSV.replace("question,answer", " QUESTION , Answer") + ",\n\n",
    "index.csv": FRAME.to_csv(),
    "joined.csv": FRAME[:1].to_csv(index=False) + FRAME[1:].to_csv(index=False),
    "decomposed.csv": CSV.replace("ë", "e\u0308"),
    "no-break.csv": CSV.replace(" ", "\N{NO-BREAK SPACE}"),
    "clean.jsonl": JSONL,
    "untidy.jsonl": "\ufeff"
    + JSONL.replace("\n", "\r\n\r\n").replace("question", "Problem").replace("answer", "target"),
    "numbers.jsonl": JSONL.replace(':"5"', ":5.0").replace('"2.5"', "2.5").replace('"-3"', "-3"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps(FRAME.to_dict("list")),
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "index", "split")},
    "text.parquet": FRAME.to_parquet(),
    "floats.parquet": FRAME.astype({"answer": "float32"}).to_parquet(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_task(train=str(tmp_path / name), **options)

    return read


def pairs(data):
    return [(item.prompt, item.answer) for item in data.splits["train"]]


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_problems_however_it_was_saved(name, read):
    data = read(SAVED[name], name)
    assert (pairs(data), data.faults) == (PROBLEMS, [])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "question,answer\n", "holds no problems"),
        ("a.csv", "1+1,2\n2+2,4\n", "no header row"),
        ("a.csv", 'question,answer\n1+1,2\n"2+2,4\n3+3,6\n', "row 3 has a stray or unclosed quote"),
        ("a.csv", "question,answer,answer\n1+1,2,3\n", "several columns named 'answer'"),
        ("a.csv", "question;answer\nA thousand?;1.000\n", "row 2.*task.decimal"),
        ("a.csv", 'question,answer\nHalf of 5?,"2,5"\n', "row 2.*task.decimal"),
        ("a.csv", b"question,answer\n\x81\xd8\xd8,12\n", "cannot be read as text"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "not a whole gzip file"),
        ("a.csv.gz", gzip.compress(b"\x1f\x8b", mtime=0), "compressed twice"),
        ("a.arrow", b"ARROW1\0\0 cut", "not a whole Arrow file"),
        ("a.xlsx", b"PK\x03\x04...", "Save the sheet as CSV"),
        ("a.jsonl", JSONL + '{"question": "cut', "line 4.*not valid JSON"),
        ("a.jsonl", '{"text": "1+1", "answer": 2}', "task.prompt_column"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
        ("a.parquet", SAVED["text.parquet"][:-20], "not a whole Parquet file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_unusable_file_is_refused_with_its_cause(name, content, cause, read):
    with pytest.raises(UsageError, match=cause):
        read(content, name)


def test_unusable_rows_are_named_as_a_spreadsheet_numbers_them(read):
    faults = read('Title\nquestion,answer\n"two\nlines",1\n\nno answer, \n,4\nadd 1, 2,3\n').faults
    assert sorted(fault.partition("data.csv, ")[2][:26] for fault in faults) == [
        "row 5: the answer is blank",
        "row 6: the prompt is blank",
        "row 7: more cells than the",
    ]


def test_a_total_row_and_latex_that_json_ate_are_not_taken_for_problems(read):
    assert "row 3: 'Total' is a spreadsheet's total" in read("question,answer\n1+1,2\nTotal,2\n").faults[0]
    assert "backslash is written twice" in read(r'{"question": "1/2?", "answer": "\frac12"}', "a.jsonl").faults[0]


def test_an_answer_of_zero_is_not_blank_and_long_numbers_keep_their_digits(read):
    data = read('{"prompt": "a", "answer": 0}\n{"prompt": "b", "answer": 12345678901234567891.5}', "a.jsonl")
    assert pairs(data) == [("a", "0"), ("b", "12345678901234567891.5")]


def test_plain_tsv_keeps_its_quotes(read):
    assert pairs(read('question\tanswer\n"Six" less one\t5\n', "a.tsv")) == [('"Six" less one', "5")]


def test_the_user_settles_an_ambiguous_separator(read):
    content = "question;answer\nHow many?;1.250\n"
    assert [pairs(read(content, decimal=mark))[0][1] for mark in ("comma", "point")] == ["1250", "1.250"]


def test_columns_can_be_named_and_a_misspelt_one_gets_a_suggestion(read):
    content = json.dumps({"Task Text": "1+1", "gold": {"value": 2}, "answer": "a draft"})
    assert pairs(read(content, "a.jsonl", prompt_column="Task Text", answer_column="gold.value")) == [("1+1", "2")]
    with pytest.raises(UsageError, match="Did you mean 'task_text'"):
        read(content, "a.jsonl", prompt_column="task_txt")


@pytest.mark.parametrize("save", [pd.DataFrame.to_csv, pd.DataFrame.to_parquet, pd.DataFrame.to_json])
def test_chat_messages_are_taken_as_they_are(save, read):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]
    data = read(save(pd.DataFrame([{"prompt": messages, "solution": "2"}])), "chat")
    assert pairs(data) == [((Message("system", "Be brief."), Message("user", "1+1?")), "2")]


def test_a_closing_assistant_turn_is_the_answer_and_leaves_the_prompt(read):
    row = {"messages": [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "#### 2"}]}
    assert pairs(read(json.dumps(row), "a.jsonl")) == [((Message("user", "1+1?"),), "#### 2")]


def test_a_data_set_loads_through_the_datasets_library(write_rows, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    write_rows("train.jsonl", [{"problem": "1+1", "solution": r"\boxed{2}", "level": "Level 1"}])
    write_rows("test.jsonl", [{"problem": "2+2", "solution": r"\boxed{4}", "level": "Level 2"}])
    splits = read_task(dataset=str(tmp_path)).splits
    found = {split: (item.prompt, item.difficulty) for split, (item,) in splits.items()}
    assert found == {"train": ("1+1", "Level 1"), "held_out": ("2+2", "Level 2")}


def test_the_splits_of_a_data_set_can_be_named(tmp_path):
    import datasets

    parts = {name: datasets.Dataset.from_list([{"question": name, "answer": 1}]) for name in ("easy", "hard", "test")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)

    def prompts(**names):
        return {split: item.prompt for split, (item,) in read_task(dataset=str(tmp_path), **names).splits.items()}

    assert prompts(train_split="easy", held_out_split="hard") == {"train": "easy", "held_out": "hard"}
    assert prompts(train_split="easy", dev_split="test") == {"train": "easy", "dev": "test"}
    with pytest.raises(UsageError, match=r"no split 'hart'.*'hard'"):
        prompts(train_split="easy", held_out_split="hart")
