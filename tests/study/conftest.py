import signal
import time
from dataclasses import replace
from functools import cached_property, partial

import psutil
import pytest

from ablation.analysis.decisions import due_addition
from ablation.bench.timing import ArmTiming
from ablation.cli.arms import read_request
from ablation.cli.main import dispatch
from ablation.gate.results import Check, GateResult
from ablation.host import machine
from ablation.records import Evaluation, ItemOutcome
from ablation.storage.files import write_json
from ablation.storage.schema import to_plain
from ablation.study.launch.schedule import advance, reserve_jobs
from ablation.study.planning.sweep import create_sweep
from ablation.study.record.identity import code_of
from ablation.study.record.ledger import Charge, Ending
from ablation.study.record.plan import append, with_additions
from ablation.study.record.processes import STOP_SIGNALS, Process
from ablation.study.record.results import BaseResult, RunResult, TimingResult
from ablation.study.record.reuse import Reuse
from ablation.study.record.scoring_rule import scoring_rule

HARDWARE = machine.hardware() | {"device": machine.hardware()["cpu"], "device_type": "cpu"}
FEW_PROBLEMS = "task.sizes={train:64,dev:64,held_out:128}"  # making thousands would be a third of planning
VERSIONS = machine.library_versions()


class Rehearsal:
    """A real plan and ledger, whose jobs are played by the test: it says what each cost and found."""

    EVALUATION = Evaluation(tuple(ItemOutcome(f"item-{n}", "", (n < 2,) * 100, False) for n in range(4)), {}, (), 5.0)

    def __init__(self, study):
        self._study = study

    @property
    def study(self):
        return self._study.reread()

    def with_items(self, count):
        """Four items that never vary bear no verdict out."""
        items = tuple(replace(self.EVALUATION.items[n % 4], id=f"item-{n}") for n in range(count))
        self.EVALUATION = replace(self.EVALUATION, items=items)
        return self

    def due(self):
        if addition := due_addition(study := advance(self.study)[0]):
            append(study.plan, study.folder, addition)
        return [job.name for job in advance(self.study)[1]]

    def launch(self, *names):
        study = advance(self.study)[0]
        return reserve_jobs(study, [study.plan.jobs[name] for name in names])

    def end(self, attempt, seconds, status="completed", **ending):
        attempt.charge(Charge(at=time.time(), device_seconds=seconds, process=Process.current()))
        attempt.end(Ending(status=status, **ending))

    def pass_checks(self, failing=(), step_seconds=None, heads=None):
        """Each check costs 10 s."""
        while due := [name for name in self.due() if not name.startswith(("stage", "tune"))]:
            for attempt in self.launch(*due):
                job = self.study.plan.jobs[attempt.reservation.job]
                path = self._study.job_folder(job) / "result.json"
                if job.kind != "base":
                    checked = Reuse.of(self.study).checked(job)
                    write_json(path.with_name("checked.json"), checked)
                if job.kind == "base":
                    base = BaseResult(
                        evaluation=self.EVALUATION, startup_seconds=4.0, hardware=HARDWARE, scoring_rule=self._rule
                    )
                    write_json(self._study.folder / "base.json", base)
                elif job.kind == "gate":
                    check = Check("case", "loss", "fp32", 0.0, 1.0, passed=job.option not in failing)
                    write_json(path, GateResult(*job.option.split("=", 1), (check,), "triton" in job.option))
                else:
                    times = step_seconds or {arm.name: (1.0, 1.1) for arm in self.study.contenders}
                    arms = {name: ArmTiming(seconds, (0.0,) * len(seconds)) for name, seconds in times.items()}
                    write_json(path, TimingResult(arms=arms, heads=heads or {}, hardware={}))
                self.end(attempt, 10.0)

    def complete(self, attempt, evaluation=None, **changes):
        study, terms = self._latest_plan(), attempt.reservation
        job = study.plan.jobs[terms.job]
        config = study.config_of(job)
        steps = config.budget.steps if job.is_short and config.budget.steps else 9
        result = RunResult(stage=job.arm.stage, arm=job.arm.name, seed=job.seed, status="completed", steps=steps)
        result = replace(result, allowance=terms.allowance, allowance_used=terms.allowance, evaluation_seconds=5.0)
        described = {"hashes": study.plan.hashes_of(job.arm), "config": to_plain(config)}
        described |= {"scoring_rule": self._rule, "code": code_of(config), "library_versions": VERSIONS}
        described["hardware"] = HARDWARE | {"threads": config.runtime.threads}
        success = {"split": "dev"} if job.is_tuning else {"held_out_success": 0.5}
        result = replace(result, **described | success | changes)
        if not job.is_tuning:
            write_json(study.job_folder(job) / "held_out.json", evaluation or self.EVALUATION)
        write_json(study.job_folder(job) / "result.json", result)
        self.end(attempt, result.allowance_used - terms.kept + 5.0 + (4.0 if terms.kept else 0.0))

    def train(self, success, runs=None, **changes):
        """Plays the runs that are due, wave after wave, or only so many. `success` maps a job to its result."""
        played = []
        while (due := self.due()) and len(played) != runs:
            for attempt in self.launch(*due[: None if runs is None else runs - len(played)]):
                job = self._latest_plan().plan.jobs[attempt.reservation.job]
                share = success(job)
                right = tuple(sample < round(100 * share) for sample in range(100))
                items = tuple(replace(item, sampled=right) for item in self.EVALUATION.items)
                found = {"dev_success" if job.is_tuning else "held_out_success": share}
                self.complete(attempt, replace(self.EVALUATION, items=items), **found | changes)
                played.append(job)
        return played

    @cached_property
    def _rule(self):
        return scoring_rule(self._study.folder, self._study.plan.config.verifier)

    def _latest_plan(self):
        self._study = replace(self._study, plan=with_additions(self._study.plan, self._study.folder))
        return self._study


@pytest.fixture(scope="session")
def rehearse_in(tiny_model):
    def plan(folder, *overrides, config_dir=None):
        shared = [f"model.name={tiny_model}", "runtime.device=cpu", "budget.hours=1"]
        shared += [] if any(each.lstrip("+").startswith(("task", "study=")) for each in overrides) else [FEW_PROBLEMS]
        return Rehearsal(create_sweep({"": read_request([*shared, *overrides], config_dir)}, folder).first)

    return plan


@pytest.fixture
def rehearse(rehearse_in, tmp_path):
    return partial(rehearse_in, tmp_path / "study")


@pytest.fixture
def as_a_supervisor(monkeypatch):
    """Lets this process supervise a job, and keep its own signal handlers and its other children."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    spared, kill = set(psutil.Process().children(recursive=True)), psutil.Process.kill
    monkeypatch.setattr(psutil.Process, "kill", lambda process: process in spared or kill(process))
    monkeypatch.setattr("ablation.study.launch.supervisor.own_age", lambda: 0.0)
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def play():
    """Rehearses a study that is already planned."""
    return Rehearsal


@pytest.fixture
def extend(monkeypatch):
    """The real command, up to where it would launch jobs: a rehearsal plays those."""
    monkeypatch.setattr("ablation.cli.extend.finish", lambda sweep, display, wait: 0)
    return lambda play, *words: dispatch(["extend", str(play.study.folder), *words])


@pytest.fixture
def stored():
    """Every file of a folder, with its bytes."""
    return lambda folder: {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
