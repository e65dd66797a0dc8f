"""The example study: its published report follows from its records, and so do the figures that the docs quote."""

import json
import tarfile
from pathlib import Path

import pytest

from ablation.cli.main import dispatch
from ablation.study.planning.extension import require_finished
from ablation.study.planning.frozen import check_unchanged
from ablation.study.record.reuse import _is_whole
from ablation.study.store import read_study

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "multirun" / "example"


def verdicts(folder):
    return json.loads((folder / "verdict.json").read_bytes())


@pytest.fixture
def unpacked(tmp_path):
    with tarfile.open(EXAMPLE / "records.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_its_records_give_the_verdicts_that_were_published(unpacked):
    assert dispatch(["report", str(unpacked)]) == 0
    new, kept = verdicts(unpacked), verdicts(EXAMPLE)
    assert (new["finished"], new["winner"]) == (True, kept["winner"])
    assert len(new["comparisons"]) == 7
    for found, published in zip(new["comparisons"], kept["comparisons"], strict=True):
        assert (found["arm"], found["verdict"]) == (published["arm"], published["verdict"])
        assert found["difference"] == pytest.approx(published["difference"])
    assert len((unpacked / "report.md").read_text(encoding="utf-8").splitlines()) < 300


def test_its_records_are_whole_enough_to_extend_and_to_reuse(unpacked, monkeypatch):
    monkeypatch.setattr("ablation.study.planning.frozen._check_model", lambda plan: None)  # it would fetch the weights
    study = read_study(unpacked)
    require_finished(study, None)
    check_unchanged(study)
    assert len(study.runs) == 140
    assert all(run.result.code and run.matched and _is_whole(run, study.config_of(run.job)) for run in study.runs)


def test_its_page_and_the_readme_quote_every_interval_as_published():
    page, readme = (
        (ROOT / name).read_text(encoding="utf-8").replace("\N{MINUS SIGN}", "-")
        for name in ("docs/example.md", "README.md")
    )
    for comparison in verdicts(EXAMPLE)["comparisons"]:
        [row] = [line for line in page.splitlines() if line.startswith(f"| `{comparison['arm']}` |")]
        interval = "{mean:+.3f} ({low:+.3f} to {high:+.3f})".format(**comparison["difference"])
        assert interval in row and (interval in readme or comparison["stage"] == 2)


def test_it_stays_small():
    assert sum(path.stat().st_size for path in EXAMPLE.rglob("*") if path.is_file()) < 2_500_000
