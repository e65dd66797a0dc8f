import pytest

from ablation.errors import UsageError
from ablation.storage.files import append_line, read_json, read_lines, replacing, write_json


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "a.json"
    write_json(path, {"value": 1})
    with pytest.raises(OSError), replacing(path) as scratch:
        scratch.write_text("{")
        raise OSError("disk full")
    assert read_json(path) == {"value": 1}
    assert list(tmp_path.iterdir()) == [path]


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "a.json").write_text('{"format_version": 99}')
    with pytest.raises(UsageError, match="format 99"):
        read_json(tmp_path / "a.json")


def test_a_torn_line_costs_only_itself(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"n": 1}\n{"n": ')
    append_line(path, {"n": 3})
    assert read_lines(path) == [{"n": 1}, {"n": 3}]
