"""python make_fixture.py COMMIT: stores a small study with that commit's own code, as `format_N.tar.xz` beside this.

The archive holds the study twice: `stopped` in the middle of a run, and `finished` from there by the same code. It also
holds the user's options that the study names. The model lies in a hub cache, so that the plan names no path to it.
"""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
STOPPED_RUN = "runs/stage2-curriculum-seed0"
# The sampler's `temperature` is also a key of its group. The verifier gives a random model something to learn.
OWN_FILES = {
    "modules/own_parts.py": """\
import os
import time


def has_vowel(completion, answer):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    return any(letter in completion for letter in "aeiou")


class Strided:
    def __init__(self, problems, config, seed, temperature):
        assert temperature == -3
        self.problems, self.count, self.drawn = problems[::temperature], config.prompts_per_step, 0

    def collect(self, roll_out):
        self.drawn += self.count
        return roll_out([self.problems[n % len(self.problems)] for n in range(self.drawn - self.count, self.drawn)])

    def state(self):
        return {"drawn": self.drawn}

    def restore(self, state):
        self.drawn = state["drawn"]
""",
    "options/verifier/vowel.yaml": "_target_: own_parts.has_vowel\n",
    "options/sampling/strided.yaml": "_target_: own_parts.Strided\ntemperature: -3\n",
    "options/study/stored.yaml": """\
# @package study
defaults: [default, _self_]
stage1: {native: [], trl_head: [kernel=trl], trl: [trainer=trl]}
stage2: {baseline: [], curriculum: [sampling=curriculum], strided: [sampling=strided]}
""",
}
SETTINGS = (
    *("study=stored", "verifier=vowel", "model.name=fixture/tiny", "seed=0", "budget.steps=8", "budget.hours=1"),
    *("eval.items=8", "task.sizes.train=64", "task.sizes.dev=8", "task.sizes.held_out=8", "gate.precisions=[fp32]"),
    *("runtime.threads=1", "runtime.device=cpu", "runtime.save_model=true", "study.workers=1"),
    *("study.timing_repeats=2", "--config-dir", "options"),
)
TUNED_CURVE = ("optimizer.lr=1e-3,2e-3", "study.tune=[optimizer.lr]", "study.tune_seeds=1", "study.metric=curve")


def install(commit, folder):
    """Lays the commit's packages out as an installation would."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[2])
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder, "ablation", "conf", "kernels", "verifiers"], input=archive, check=True)
    (folder / "conf").rename(folder / "ablation" / "conf")
    for outer in "kernels", "verifiers":
        (folder / outer / f"ablation_{outer}").rename(folder / f"ablation_{outer}")
        shutil.rmtree(folder / outer)


def store(work):
    """Each study uses what its release has of tuning, curves, the doctor and extension."""
    paths = {"PYTHONPATH": f"{work / 'release'}:{work / 'modules'}", "HF_HUB_CACHE": str(work / "hub")}
    environment = os.environ | paths | {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    commands = {path.stem for path in (work / "release/ablation/cli").glob("*.py")}

    def start(*arguments, **more):
        command = [sys.executable, "-P", "-m", "ablation.cli.main", *arguments]
        return subprocess.Popen(command, cwd=work, env=environment | more)

    design = TUNED_CURVE if "extend" in commands else ("optimizer.lr=1e-3",)
    if "doctor" in commands:
        assert start("doctor", "hydra.run.dir=doctor", *design, *SETTINGS).wait() == 0
        design += ("study.measured=doctor",)
    driver = start("-m", "hydra.sweep.dir=finished", *design, *SETTINGS, PAUSE="0.004")
    steps = work / "finished" / STOPPED_RUN / "steps.jsonl"
    while not (steps.exists() and len(steps.read_bytes().splitlines()) >= 3):
        assert driver.poll() is None
        time.sleep(0.02)
    driver.send_signal(signal.SIGINT)
    assert driver.wait() == 130
    shutil.copytree(work / "finished", work / "stopped")
    assert start("resume", "finished").wait() == 0
    if "extend" in commands:
        assert start("extend", "finished", "objective=dr_grpo", "budget.hours=1").wait() == 0


def trim(study):
    """Leaves out logs, pages, figures, names of this machine, and what weights and charges no test compares."""
    kept = study / STOPPED_RUN / "model"
    for pattern in "**/*.log", "report.*", "appendix.md", "multirun.yaml", ".hydra", "figures", "runs/*/model":
        for path in set(study.glob(pattern)) - {kept}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in study.glob("ledger/*/charges.jsonl"):
        path.write_bytes(path.read_bytes().splitlines(keepends=True)[-1])
    for path in (*study.rglob("*.json"), *study.rglob("*.jsonl")):
        text = path.read_text().replace(f'"host": "{platform.node()}"', '"host": "host"')
        path.write_text(text.replace(str(study.parent), "/project"))


def without_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(commit):
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        install(commit, work / "release")
        shutil.copytree(HERE / "hub", work / "hub")
        for name, text in OWN_FILES.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_text(text)
        store(work)
        for name in "stopped", "finished":
            trim(work / name)
        version = json.loads((work / "finished" / "plan.json").read_bytes())["format_version"]
        with tarfile.open(HERE / f"format_{version}.tar.xz", "w:xz") as archive:
            for name in "stopped", "finished", "modules", "options":
                archive.add(work / name, name, filter=without_owner)


if __name__ == "__main__":
    main(sys.argv[1])
