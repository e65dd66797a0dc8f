"""A stage-2 arm that `ablate extend` adds is gated on whatever it asks of the update for the first time."""

import pytest

from ablation.analysis.comparisons import compare_arms
from ablation.gate.results import GateResult
from ablation.report.build import write_report
from ablation.study.jobs.checks import gate_job


@pytest.fixture
def finished(rehearse):
    play = rehearse("update=dense,packed", "objective=grpo,dr_grpo", "seed=0,1", "budget.run_hours=0.01")
    play.pass_checks(step_seconds={"update=dense": (2.0, 2.01, 2.02), "update=packed": (1.0, 1.01, 1.0)})
    play.train(lambda job: 0.5)
    return play


@pytest.mark.parametrize(
    "key", ["model.lora.rank=2", "objective.entropy_bonus=0.1", "objective=rloo", "sampling.group_size=64"]
)
def test_the_winners_update_is_gated_with_the_new_arm_before_it_trains(finished, extend, monkeypatch, key):
    extend(finished, key)
    (name,), study, checked = finished.due(), finished.study, []
    job = study.plan.jobs[name]
    assert job.option == f"update=packed for {key}"

    def check_option(group, config, data, folder, others):
        checked.append((group, config.update.name, config.stage_settings(2), others))
        return GateResult(group, "", ())

    monkeypatch.setattr("ablation.gate.run.check_option", check_option)
    monkeypatch.setattr("ablation.study.jobs.checks.prepare_process", lambda runtime: None)
    gate_job(study, job, 0.0)
    assert checked == [("update", "packed", job.arm.config.stage_settings(2), [job.arm.config])]


@pytest.mark.usefixtures("blank_figures")
def test_only_an_arm_that_passes_or_needs_no_gate_trains(finished, extend):
    extend(finished, "model.lora.rank=2,4")
    finished.pass_checks(failing=["update=packed for model.lora.rank=2"])
    assert {job.arm.name for job in finished.train(lambda job: 0.5)} == {"model.lora.rank=4"}
    (failed,) = (each for each in compare_arms(finished.study, {}) if each.arm == "model.lora.rank=2")
    causes = {run.result.cause for run in finished.study.runs if run.job.arm.name == failed.arm}
    assert not (failed.seeds or failed.is_open) and causes == {"update=packed for model.lora.rank=2 failed the gate."}
    assert {failed.reason} == causes
    write_report(finished.study.folder)
    extend(finished, "model.lora.rank=8")
    assert all(name.startswith("stage2") for name in finished.due())
