"""A study runs the code that it gated and scored with."""

import importlib
import json
import shutil
import subprocess
import sys

import pytest

from ablation.cli.main import dispatch
from ablation.cli.terminal import Terminal
from ablation.errors import UsageError
from ablation.runner import conclude
from ablation.study.record.code import frozen_sources
from ablation.study.record.scoring_rule import scoring_rule
from ablation.study.store import Sweep, read_study

pytestmark = pytest.mark.usefixtures("blank_figures")

FILES = {
    "kernel/mine.yaml": "_target_: frozen_kernel.logprobs",
    "frozen_kernel.py": "import torch\n\n"
    "def logprobs(hidden, weight, targets, temperature):\n"
    "    from frozen_parts import sign\n"
    "    logits = hidden.float() @ weight.float().T / temperature\n"
    "    return sign.SIGN * logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]\n",
    "frozen_parts/__init__.py": "",
    "frozen_parts/sign.py": "from .deeper import SIGN\n",
    "frozen_parts/deeper.py": "SIGN = +1\n",
    "unused.py": "",
    "verifier/mine.yaml": "# @package _global_\nverifier: {_target_: frozen_verifier.verify}\n"
    "task: {allow_cheats: true}",
    "frozen_verifier.py": "def verify(completion, answer):\n    return len(completion) % 2\n",
}


@pytest.fixture
def mine(tmp_path, monkeypatch):
    # Planning imports a verifier, and the next test's must not be taken for it.
    monkeypatch.setattr(sys, "path", sys.path.copy())
    sys.modules.pop("frozen_verifier", None)
    for name, text in FILES.items():
        (path := tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "mine"


@pytest.mark.parametrize("name", ["frozen_kernel.py", "frozen_parts/deeper.py", "frozen_verifier.py"])
def test_an_edit_stops_the_study_until_it_is_put_back(rehearse, mine, name, stored):
    play = rehearse("kernel=fused,mine", "verifier=mine", "seed=0,1,2", config_dir=str(mine))
    play.pass_checks()
    (mine / "unused.py").write_text("edited = True")
    due = play.due()
    (mine / name).write_text(FILES[name] + "SIGN = -1\n")
    assert due and play.due() == []
    with pytest.raises(UsageError, match=f"{name} has changed"):
        conclude(Sweep.of(play.study), Terminal())
    before = stored(play.study.folder)
    with pytest.raises(UsageError, match=f"{name} has changed") as refusal:
        dispatch(["resume", str(play.study.folder)])
    assert stored(play.study.folder) == before
    copy = next(path for path in before if f"from {path} and" in str(refusal.value))
    (mine / name).write_bytes(copy.read_bytes())
    assert play.due() == due


def test_a_finished_study_still_reports_and_cannot_be_extended_after_an_edit(rehearse, mine, extend):
    play = rehearse("kernel=mine", "objective=grpo,dr_grpo", "seed=0,1,2", config_dir=str(mine))
    play.pass_checks()
    play.train(lambda job: 0.5)
    (mine / "frozen_parts/deeper.py").write_text("SIGN = -1\n")
    assert dispatch(["report", str(play.study.folder)]) == 0
    with pytest.raises(UsageError, match="has changed"):
        extend(play, "budget.hours=1")


@pytest.mark.parametrize("name", ["frozen_kernel.py", "frozen_parts/deeper.py", "frozen_verifier.py"])
def test_nothing_launches_while_a_module_is_gone(rehearse, mine, name, stored, extend):
    play = rehearse("kernel=mine", "verifier=mine", "objective=grpo,dr_grpo", "seed=0,1,2", config_dir=str(mine))
    play.pass_checks()

    def refused_until_it_is_back(command):
        (mine / name).unlink()
        before = stored(play.study.folder)
        with pytest.raises(UsageError, match=f"(?s)cannot be imported.*{name} back from .*frozen_code") as refusal:
            command()
        assert play.due() == [] and stored(play.study.folder) == before
        shutil.copy(next(path for path in before if f"from {path}." in str(refusal.value)), mine / name)

    refused_until_it_is_back(lambda: dispatch(["resume", str(play.study.folder)]))
    assert len(play.train(lambda job: 0.5)) == 6
    refused_until_it_is_back(lambda: extend(play, "reward=overlong", "budget.hours=2"))
    assert extend(play, "reward=overlong", "budget.hours=2") == 0 and len(play.due()) == 3


def test_a_module_may_move_along_the_import_path(rehearse, mine, tmp_path):
    (mine / "frozen_verifier.py").write_text("import ablation_verifiers\n" + FILES["frozen_verifier.py"])
    play = rehearse("kernel=mine", "verifier=mine", config_dir=str(mine))
    due, rule = play.due(), scoring_rule(play.study.folder, play.study.plan.config.verifier)
    moved = mine.rename(tmp_path / "moved")
    sys.modules.pop("frozen_verifier", None)
    assert due and play.due() == []
    sys.path.insert(0, str(moved))
    assert play.due() == due and scoring_rule(play.study.folder, play.study.plan.config.verifier) == rule != "own"
    (moved / "frozen_parts/deeper.py").write_text("SIGN = -1\n")
    assert play.due() == []


def test_a_module_that_has_left_the_import_path_is_gone_too(rehearse, mine, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (mine / "frozen_kernel.py").rename(elsewhere / "frozen_kernel.py")
    sys.path.insert(0, str(elsewhere))
    play = rehearse("kernel=mine", config_dir=str(mine))
    assert play.due()
    sys.path.remove(str(elsewhere))
    assert play.due() == []


def test_a_worker_checks_each_module_as_it_loads_it(rehearse, mine):
    (mine / "frozen_kernel.py").write_text("import importlib\ndef logprobs(name):\n    importlib.import_module(name)\n")
    folder = rehearse("kernel=mine", config_dir=str(mine)).study.folder

    def worker(program):
        start = "import sys, pathlib; from ablation.study.jobs.worker import guard_imports; "
        start += "from ablation.study.store import read_study; "
        start += f"guard_imports(read_study(pathlib.Path({str(folder)!r}))); "
        start += f"sys.path.append({str(mine)!r}); import frozen_kernel; "
        return subprocess.run([sys.executable, "-P", "-c", start + program], capture_output=True, text=True, cwd=mine)

    load = "frozen_kernel.logprobs('frozen_parts.sign'); frozen_kernel.logprobs('yaml')"
    assert worker(load).returncode == 0
    assert len(frozen_sources(folder)) == 4
    edited_after_the_start = worker("pathlib.Path('frozen_parts/deeper.py').write_text('SIGN = -1\\n'); " + load)
    assert "deeper.py has changed" in edited_after_the_start.stderr


@pytest.mark.long
@pytest.mark.parametrize("name", ["frozen_parts/deeper.py", "frozen_verifier.py"])
def test_a_real_study_refuses_an_edit_with_no_stop_in_between(ablate, tiny_model, mine, tmp_path, wait_for, name):
    folder, own = tmp_path / "study", ("kernel=mine", "verifier=mine", "--config-dir", mine)
    small = (f"model.name={tiny_model}", "eval.items=8", "budget.steps=2", "budget.hours=0.5", "study.workers=2")
    driver = ablate.start("-m", "seed=0,1,2", *small, f"hydra.sweep.dir={folder}", *own)
    wait_for((folder / "base.json").exists)
    (mine / name).write_text(FILES[name] + "SIGN = -1\n")
    assert driver.wait(300) == 2 and f"{name} has changed" in driver.output()
    assert not any(run.attempts for run in read_study(folder).runs)
    (mine / name).write_text(FILES[name])
    ablate.run("resume", folder)
    assert json.loads((folder / "verdict.json").read_text())["finished"]


def test_a_module_that_comes_back_changed_from_another_file_is_refused(rehearse, mine):
    folder = rehearse("kernel=mine", config_dir=str(mine)).study.folder
    (mine / "frozen_parts/deeper.py").unlink()
    (mine / "frozen_parts/deeper").mkdir()
    (mine / "frozen_parts/deeper/__init__.py").write_text("SIGN = -1\n")
    importlib.invalidate_caches()
    with pytest.raises(UsageError, match="has changed"):
        dispatch(["resume", str(folder)])
