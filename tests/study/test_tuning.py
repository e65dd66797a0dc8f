import json

import pytest

import ablation
from ablation.report.build import write_report
from ablation.study.launch.control import reopen

pytestmark = pytest.mark.usefixtures("blank_figures")

TUNED = ("objective=grpo,dr_grpo", "optimizer.lr=1e-6,1e-5,1e-4", "study.tune=[optimizer.lr]", "seed=0,1,2")


def success(job):
    """On dev, `dr_grpo` likes the highest rate, and every other arm the middle one."""
    if not job.is_tuning:
        return 0.5
    return (0.1, 0.2, 0.3)[job.candidate] if job.arm.name == "objective=dr_grpo" else (0.1, 0.3, 0.2)[job.candidate]


def test_every_arm_tries_the_same_candidates_on_dev_and_then_trains_with_its_best(rehearse):
    play = rehearse("kernel=reference,fused", *TUNED)
    play.pass_checks()
    tuning = [play.study.plan.jobs[name] for name in play.due()]
    assert len(tuning) == 2 * 3 * 2 and {job.split for job in tuning} == {"dev"}
    assert len({job.seed for job in tuning} - {0, 1, 2}) == 2
    assert [play.study.config_of(job).optimizer.lr for job in tuning] == [1e-6, 1e-5, 1e-4] * 4
    later = play.train(success)[len(tuning) :]
    study = play.study
    assert {job.arm.name: study.config_of(job).optimizer.lr for job in later} == {
        "kernel=reference": 1e-5,
        "kernel=fused": 1e-5,
        "objective=grpo": 1e-5,
        "objective=dr_grpo": 1e-4,
    }
    assert len({run.result.allowance for run in study.runs}) == 1 and 0.94 < study.spent_hours <= 1

    warned = [line for line in write_report(study.folder).sentences if "at the edge of the range, the highest" in line]
    assert len(warned) == 1 and warned[0].startswith("Stage 2: objective=dr_grpo")
    assert json.loads((study.folder / "verdict.json").read_text())["tuned"] == {
        "objective=grpo": {"optimizer.lr": 1e-5},
        "objective=dr_grpo": {"optimizer.lr": 1e-4},
    }
    tables = ablation.load_study(study.folder)
    assert list(tables.tuning.dev_success) == pytest.approx([0.1, 0.3, 0.2, 0.1, 0.2, 0.3])
    assert set(tables.arms.seeds) == {(0, 1, 2)} and (study.folder / "figures" / "tuning-1.svg").is_file()
    assert tables.runs[tables.runs.purpose == "tuning"].held_out_success.isna().all()


def test_an_added_arm_is_tuned_like_the_others(rehearse, extend):
    play = rehearse(*TUNED)
    play.pass_checks()
    first = play.train(success)[0]
    extend(play, "objective=dapo", "budget.hours=1")
    played = play.train(success)
    assert [job.is_tuning for job in played] == [True] * 6 + [False] * 6 and played[0].seed == first.seed
    last = play.study.config_of(played[-1])
    assert (last.objective.name, last.optimizer.lr) == ("dapo", 1e-5)


def test_a_choice_is_final_and_says_which_runs_it_lacked(rehearse):
    play = rehearse(*TUNED, "study.tune_seeds=1")
    play.pass_checks()
    play.end(*play.launch(play.due()[1]), 1.0, "failed", cause="boom")
    play.train(success)
    reopen(play.study, retry_failed=True)
    assert len(play.train(success)) == 1
    study = play.study
    assert study.plan.tuned_config(study.plan.stage(2)[0]).optimizer.lr == 1e-4
    assert any("1 tuning run had failed" in line for line in write_report(study.folder).sentences)


def test_an_arm_whose_tuning_all_failed_does_not_train_on_a_guess(rehearse):
    play = rehearse(*TUNED)
    play.pass_checks()
    for attempt in play.launch(*(name for name in play.due() if "dr_grpo" in name)):
        play.end(attempt, 1.0, "failed", cause="boom")
    assert {job.arm.name for job in play.train(success)} == {"objective=grpo"}
    reopen(play.study, retry_failed=True)
    assert len(play.train(success)) == 6 + 3


def test_tuned_keys_cross_and_an_arm_that_sets_one_keeps_its_own(rehearse):
    arms = ("+study.stage2.usual=[]", "+study.stage2.still=[optimizer.lr\\=0]")
    plan = rehearse(
        *arms, "optimizer.lr=1,2", "sampling=uniform,refill", "study.tune=[optimizer.lr,sampling]"
    ).study.plan
    usual, still = plan.stage(2)
    assert [(c.optimizer.lr, c.sampling.name) for c in usual.configs] == [
        (1, "uniform"),
        (1, "refill"),
        (2, "uniform"),
        (2, "refill"),
    ]
    assert (still.candidates, still.config.optimizer.lr) == ((), 0) and "not tuned" in plan.warnings[0]
