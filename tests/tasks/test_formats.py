"""The same problems give the same splits from every format, and a source's own splits are followed."""

import gzip
import json
from dataclasses import replace

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ablation.errors import UsageError
from ablation.tasks.formats import table
from ablation.tasks.from_files import read_task
from ablation.tasks.prepare import prepare_splits, write_splits

ANSWERS = [5, 2.5, -3, 0, 123456789012, 0.1, 1e-5]
FRAME = pd.DataFrame(
    [{"question": f'Zoë\'s "{n}" ½,\nor {n}; which?', "answer": ANSWERS[n % 7], "level": n % 3} for n in range(21)]
)
SPLIT = FRAME.assign(Split=["train", "Test", "train", "validation", "train", "test", "train"] * 3)


def save_dataset(frame, path):
    import datasets

    datasets.Dataset.from_pandas(frame, preserve_index=False).save_to_disk(str(path))


def save_arrow_file(frame, path):
    save_dataset(frame, path.with_suffix(""))
    next(path.with_suffix("").glob("*.arrow")).rename(path)


def save_titled_workbook(frame, path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame([["Notes on the data"]]).to_excel(writer, sheet_name="About", header=False, index=False)
        frame.to_excel(writer, sheet_name="Problems", startrow=3, startcol=2)


SAVERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.csv.gz": lambda frame, path: frame.to_csv(path),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "windows.csv": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", encoding="cp1252"),
    "a.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("records"), indent=1)),
    "a.JSONL.GZ": lambda frame, path: path.write_bytes(
        gzip.compress("\r\n".join(map(json.dumps, frame.to_dict("records"))).encode("utf-8-sig"))
    ),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.parquet.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.to_parquet())),
    "a.feather": lambda frame, path: frame.to_feather(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "titled.xlsx": save_titled_workbook,
    "saved": save_dataset,
    "data.arrow": save_arrow_file,
}


@pytest.mark.parametrize("frame", [FRAME, SPLIT], ids=["split here", "split column"])
def test_every_format_gives_the_same_splits(frame, tiny_config, tmp_path):
    config, hashes = tiny_config("task=file", "task.chat=false"), {}
    for name, save in SAVERS.items():
        save(frame, tmp_path / name)
        task = replace(config.task, options={"train": str(tmp_path / name)})
        hashes[name] = write_splits(prepare_splits(replace(config, task=task)), tmp_path / "splits")
    assert [name for name in hashes if hashes[name] != hashes["a.json"]] == []


def sizes(data):
    return {split: len(items) for split, items in data.splits.items()}


def test_a_split_column_is_followed_and_rows_of_other_splits_never_train(tmp_path):
    SPLIT.to_csv(both := str(tmp_path / "a.csv"), index=False)
    FRAME[:2].to_csv(other := str(tmp_path / "b.csv"), index=False)
    for data in read_task(train=both), read_task(train=both, held_out=both):
        assert (sizes(data), data.warnings) == ({"train": 12, "dev": 3, "held_out": 6}, [])
        assert {item.columns["Split"].lower() for item in data.splits["held_out"]} == {"test"}
    data = read_task(train=both, held_out=other)
    assert sizes(data) == {"train": 12, "dev": 3, "held_out": 2}
    assert "task.train leaves out the rows of other splits: 6 marked 'test'" in data.warnings[0]
    assert sizes(read_task(train=other, held_out=both)) == {"train": 2, "held_out": 6}


def test_a_split_column_can_be_named_or_ignored(prepare, tmp_path):
    SPLIT.to_csv(tmp_path / "a.csv", index=False)
    SPLIT.rename(columns={"Split": "fold"}).to_csv(tmp_path / "b.csv", index=False)
    assert len(prepare("task=file", f"task.train={tmp_path / 'a.csv'}", "task.split_column=false").held_out) == 4
    assert len(prepare("task=file", f"task.train={tmp_path / 'b.csv'}", "task.split_column=fold").held_out) == 6


def test_a_test_set_that_is_given_for_training_is_used_with_a_warning(tmp_path):
    FRAME.assign(split="test").to_csv(tmp_path / "a.csv", index=False)
    data = read_task(train=str(tmp_path / "a.csv"))
    assert sizes(data) == {"train": 21} and "marked ['test']" in data.warnings[0]


def test_sheets_and_saved_splits_are_followed_by_name(tmp_path):
    import datasets

    parts = {"train": FRAME[:15], "test": FRAME[15:]}
    with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
        for name, frame in parts.items():
            frame.to_excel(writer, sheet_name=name.title(), index=False)
    saved = datasets.DatasetDict({name: datasets.Dataset.from_pandas(frame) for name, frame in parts.items()})
    saved.save_to_disk(folder := str(tmp_path / "saved"))
    for data in read_task(train=str(tmp_path / "a.xlsx")), read_task(train=folder), read_task(dataset=folder):
        assert (sizes(data), data.warnings) == ({"train": 15, "held_out": 6}, [])
    assert len(data.sources) == 2


def test_a_workbooks_cells_read_as_it_shows_them_and_an_unread_sheet_is_named(tmp_path):
    book = openpyxl.Workbook()
    for row in ["question", "answer"], ["add", 0.1 + 0.2], [], ["long", 123456789012345678], ["formula", "=1+1"]:
        book.active.append(row)
    book.create_sheet("More").append(["3 + 3", 6])
    book.save(tmp_path / "a.xlsx")
    data = read_task(train=str(tmp_path / "a.xlsx"))
    assert [item.answer for item in data.splits["train"]] == ["0.3"]
    assert "row 5: the answer is blank" in data.faults[0]
    assert "['More']" in data.warnings[0] and "row 4: 1.23456789012346E+17 looks rounded" in data.faults[1]


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx", "a.feather", "a.parquet"])
def test_a_file_that_unpacks_past_the_limit_is_refused(name, tmp_path, monkeypatch):
    SAVERS[name](pd.DataFrame([{"question": f"{n}" + "long " * 2000, "answer": 1} for n in range(20)]), tmp_path / name)
    monkeypatch.setattr(table, "MAX_BYTES", 50_000)
    assert (tmp_path / name).stat().st_size < 50_000
    with pytest.raises(UsageError, match="Use a sample"):
        read_task(train=str(tmp_path / name))


@settings(max_examples=150)
@given(
    st.lists(st.text("1+x é£½×÷°²“’π√≤∞∑中文问题Сколько😀", min_size=1).map(str.split).filter(bool), min_size=1),  # noqa: RUF001
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
)
@example([["7°2"], ["4°9"]], "utf-8")
@example([["中文问题" * 900]], "utf-16")
@example([["中文问题" * 20]], "utf-16-be")
def test_text_decodes_as_it_was_encoded(tmp_path_factory, words, encoding):
    questions = [" ".join(each).encode(encoding, "replace").decode(encoding) for each in words]
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    path.write_bytes(("question,answer\n" + "".join(f"{each},1\n" for each in questions)).encode(encoding))
    if encoding != "cp1252" or path.read_bytes().decode("utf-8", "ignore").isascii():  # else it could be either
        assert [item.prompt for item in read_task(train=str(path)).splits["train"]] == questions


def test_a_late_byte_decides_the_encoding_of_a_large_file(tmp_path):
    for encoding in "utf-8", "cp1252":
        rows = ["answer,question", *(f"1,{n}{' long' * 2000}" for n in range(40)), "2,caf\u00e9", ""]
        (tmp_path / "a.csv").write_bytes("\r".join(rows).encode(encoding))
        data = read_task(train=str(tmp_path / "a.csv"))
        assert (data.splits["train"][-1].prompt, len(data.warnings)) == ("caf\u00e9", encoding == "cp1252")


@pytest.mark.parametrize(
    "content",
    [b"question,answer\n\x81\x8d?,1\n", "question,answer\n\u00e9,1\n".encode("utf-16")[:-1]],
    ids=["no character of Windows-1252", "cut short"],
)
def test_bytes_that_do_not_decode_are_refused(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(UsageError, match=r"task\.encoding"):
        read_task(train=str(tmp_path / "a.csv"))


def test_unmarked_utf_16_with_hardly_any_ascii_needs_its_encoding_named(tmp_path):
    question = "中文问题" * 900
    (path := tmp_path / "a.csv").write_bytes(f"question,answer\n{question},1\n".encode("utf-16-be"))
    with pytest.raises(UsageError, match=r"task\.encoding"):
        read_task(train=str(path))
    assert read_task(train=str(path), encoding="utf-16-be").splits["train"][0].prompt == question


def test_a_named_encoding_wins_and_a_guessed_one_shows_what_it_made(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("question,answer\nСколько?,1\n".encode("cp1251"))  # noqa: RUF001
    assert read_task(train=str(path), encoding="cp1251").splits["train"][0].prompt == "Сколько?"
    assert "Windows-1252, as in 'Ñêîëüêî?,1'" in read_task(train=str(path)).warnings[0]
    with pytest.raises(UsageError, match="not valid utf-8"):
        read_task(train=str(path), encoding="utf-8")


@pytest.mark.parametrize("labels", [("gsm8k_train", "gsm8k-test"), ("", "test"), ("Sheet1", "held out")])
def test_rows_marked_for_testing_are_held_out_whatever_the_rest_is_called(labels, tmp_path):
    FRAME.assign(split=[labels[n >= 15] for n in range(21)]).to_csv(tmp_path / "a.csv", index=False)
    assert sizes(read_task(train=str(tmp_path / "a.csv"))) == {"train": 15, "held_out": 6}


def test_a_split_that_a_data_set_stores_as_a_number_is_followed(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_pandas(FRAME.assign(split=[0] * 15 + [1] * 6))
    dataset.cast_column("split", datasets.ClassLabel(names=["train", "test"])).save_to_disk(str(tmp_path / "saved"))
    assert sizes(read_task(train=str(tmp_path / "saved"))) == {"train": 15, "held_out": 6}
