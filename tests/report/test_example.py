"""The example study: its published report follows from its records, and so do the figures that the docs quote."""

import json
import tarfile
from pathlib import Path

import pytest

from ablation.cli.main import dispatch

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "multirun" / "example"


def verdicts(folder):
    return json.loads((folder / "verdict.json").read_bytes())


def test_its_records_give_the_verdicts_that_were_published(tmp_path):
    with tarfile.open(EXAMPLE / "records.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert dispatch(["report", str(tmp_path)]) == 0
    new, kept = verdicts(tmp_path), verdicts(EXAMPLE)
    assert (new["finished"], new["winner"], new["tuned"]) == (True, kept["winner"], kept["tuned"])
    assert len(new["comparisons"]) == 6
    for found, published in zip(new["comparisons"], kept["comparisons"], strict=True):
        assert (found["arm"], found["verdict"]) == (published["arm"], published["verdict"])
        assert found["difference"] == pytest.approx(published["difference"])
    assert len((tmp_path / "report.md").read_text(encoding="utf-8").splitlines()) < 300


def test_its_page_quotes_every_interval_as_published():
    page = (ROOT / "docs" / "example.md").read_text(encoding="utf-8").replace("\N{MINUS SIGN}", "-")
    for comparison in verdicts(EXAMPLE)["comparisons"]:
        [row] = [line for line in page.splitlines() if line.startswith(f"| `{comparison['arm']}` |")]
        assert "{mean:+.3f} ({low:+.3f} to {high:+.3f})".format(**comparison["difference"]) in row


def test_it_stays_small():
    assert sum(path.stat().st_size for path in EXAMPLE.rglob("*") if path.is_file()) < 2_000_000
