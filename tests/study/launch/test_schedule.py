import json
import random
import time
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from ablation.bench.timing import HeadTiming
from ablation.storage.migrations import FORMAT_VERSION
from ablation.study.launch.control import cancel, reopen
from ablation.study.record.ledger import Charge
from ablation.study.record.processes import Process

TWO_ARMS = ("objective=grpo,dr_grpo", "seed=0,1")


def checkpoint(study, name, device_seconds):
    folder = study.job_folder(study.plan.jobs[name])
    folder.mkdir(parents=True, exist_ok=True)
    header = {"format_version": FORMAT_VERSION, "device_seconds": device_seconds}
    state = np.frombuffer(json.dumps(header).encode(), np.uint8)
    save_file({"weights/a": np.zeros(3), "state": state}, folder / "checkpoint.safetensors")


def test_checks_come_first_then_the_timing_then_runs_seed_by_seed(rehearse):
    play = rehearse("kernel=reference,fused,triton", *TWO_ARMS)
    gates = ["kernel-reference", "update-packed", "rollout-forked", "kernel-fused", "kernel-triton"]
    assert play.due() == ["base", *(f"gate-{option}" for option in gates)]
    play.pass_checks()
    assert play.study.attempts[-1].reservation.job == "timing"
    assert play.due() == [
        *(f"stage1-kernel-{kernel}-seed{seed}" for seed in (0, 1) for kernel in ("reference", "fused")),
        *(f"stage2-objective-dr_grpo-seed{seed}" for seed in (0, 1)),
    ]
    assert {run.result.status for run in play.study.runs if "triton" in run.result.arm} == {"skipped"}
    # 7 checks of 10 s, 5% of contingency, and 6 runs that each reserve 1.1 x 5 + 0.5 s for their evaluation
    assert play.study.settlement.allowance == pytest.approx((3600 - 70 - 180) / 6 - 6)


@pytest.mark.parametrize(
    ("fused", "failing", "winner"),
    [
        ((0.5, 0.52, 0.49), (), "fused"),
        ((0.5, 1.3, 0.6), (), "reference"),  # faster on average, but its interval holds "no change"
        ((0.5, 0.52, 0.49), ("kernel=fused",), "reference"),
        ((2.0, 2.1, 1.9), ("kernel=reference",), "fused"),
    ],
)
def test_the_winner_passed_the_gate_and_is_clearly_cheaper(rehearse, fused, failing, winner):
    play = rehearse("kernel=reference,fused", *TWO_ARMS)
    play.pass_checks(failing, {"kernel=reference": (1.0, 1.01, 0.99), "kernel=fused": fused})
    study = play.study
    assert study.winner == f"kernel={winner}"
    config = study.config_of(study.plan.jobs["stage2-objective-dr_grpo-seed1"])
    assert (config.kernel.name, config.objective.name, config.seed) == (winner, "dr_grpo", 1)
    assert {run.result.arm for run in study.runs if run.result.status == "skipped"} == set(failing)


@pytest.mark.parametrize(("head", "winner"), [((0.09, 0.1, 0.11), "fused"), ((0.1, 0.2, 0.3), "reference")])
def test_where_whole_steps_cannot_tell_kernels_apart_their_heads_do(rehearse, head, winner):
    play = rehearse("kernel=reference,fused", *TWO_ARMS)
    steps = {"kernel=reference": (1.0, 1.01, 0.99), "kernel=fused": (0.7, 1.2, 0.8)}
    play.pass_checks(
        step_seconds=steps, heads={"kernel=fused": HeadTiming("kernel=reference", head, (0.2,) * 3, (0, 1, 2))}
    )
    assert play.study.winner == f"kernel={winner}"


@pytest.mark.parametrize(("varied", "winner"), [("objective=grpo,dapo", "trl"), ("sampling=uniform,refill", "native")])
def test_trl_wins_only_where_it_can_run_stage_2(rehearse, varied, winner):
    play = rehearse("trainer=native,trl", varied)
    assert play.study.plan.arm(1, "trainer=trl").gates == ("trainer=trl",)
    play.pass_checks(step_seconds={"trainer=native": (1.0, 1.01, 0.99), "trainer=trl": (0.1, 0.1, 0.1)})
    assert play.study.winner == f"trainer={winner}"


def test_nothing_trains_if_no_arm_passes(rehearse):
    play = rehearse("kernel=reference,fused", *TWO_ARMS)
    play.pass_checks(failing=["update=packed"])
    assert play.due() == [] and "update=packed failed the gate" in play.study.refusal
    assert {run.result.status for run in play.study.runs} == {"skipped"}


def test_checks_that_ate_the_budget_stop_the_study_and_name_one_that_would_do(rehearse):
    play = rehearse("budget.hours=0.012")
    play.pass_checks()
    assert play.due() == [] and "The smallest that would do is budget.hours=0.015" in play.study.refusal


def test_an_interrupted_run_keeps_its_allowance_and_the_contingency_pays(rehearse):
    play = rehearse(*TWO_ARMS)
    play.pass_checks()
    name, allowance = play.due()[0], play.study.settlement.allowance
    (first,) = play.launch(name)
    checkpoint(play.study, name, 40.0)
    play.end(first, 55.0, "interrupted")
    (second,) = play.launch(name)
    assert (second.reservation.allowance, second.reservation.kept) == (allowance, 40.0)
    play.complete(second)
    assert play.study.runs[0].matched and name not in play.due()
    assert play.study.spending == pytest.approx(
        {"base": 10, "gate": 30, "timing": 0, "training": allowance, "evaluation": 5, "restarts": 19, "failures": 0}
    )


def test_past_the_contingency_waiting_runs_give_up_equal_shares_and_are_not_matched(rehearse):
    play = rehearse(*TWO_ARMS)
    play.pass_checks()
    play.complete(*play.launch(play.due()[0]))
    play.end(*play.launch(play.due()[0]), 800.0, "interrupted")
    while due := play.due():
        play.complete(*play.launch(due[0]))
    first, *others = play.study.runs
    assert first.matched and not any(run.matched for run in others)
    assert [run.share for run in others] == pytest.approx([others[0].share] * 3, rel=0.01)
    assert 0.99 < play.study.spent_hours <= 1


@pytest.mark.parametrize("seed", range(5))
def test_no_run_of_bad_luck_overspends(rehearse, seed):
    play, rng = rehearse(*TWO_ARMS, "budget.restarts=99"), random.Random(seed)
    play.pass_checks()
    while due := play.due():
        for attempt in play.launch(*due[: rng.randint(1, 4)]):
            assert play.study.uncommitted >= -0.01 * 3600
            if rng.random() < 0.3:
                play.complete(attempt)
            else:
                play.end(attempt, rng.random() * attempt.reservation.reserved, "interrupted")
    assert play.study.spent_hours <= 1.01


def test_a_run_on_other_hardware_is_not_matched(rehearse):
    play = rehearse(*TWO_ARMS)
    play.pass_checks()
    for index, attempt in enumerate(play.launch(*play.due())):
        play.complete(attempt, hardware={"device": "A" if index else "B"})
    assert [run.mismatch for run in play.study.runs] == ["It ran on B, and most runs on A.", None, None, None]


def test_failures_wait_to_be_asked_for_and_interruptions_stop_at_the_limit(rehearse):
    play = rehearse("seed=0,1", "budget.restarts=1")
    play.pass_checks()
    failing, unlucky = play.due()
    play.end(*play.launch(failing), 1.0, "failed", cause="boom", traceback="Traceback")
    for _ in range(2):
        assert play.due() == [unlucky]
        play.end(*play.launch(unlucky), 1.0, "interrupted")
    assert play.due() == []
    reopen(play.study, retry_failed=False)
    assert play.due() == [unlucky]
    reopen(play.study, retry_failed=True)
    play.complete(*play.launch(failing))
    assert [attempt.ending.cause for attempt in play.study.runs[0].attempts] == ["boom", None]
    cancel(play.study)
    assert play.due() == []


@pytest.mark.parametrize(
    ("change", "silence", "alive"),
    [
        ({}, 999, True),
        ({"born": 0.0, "since_boot": None}, 0, False),
        ({"host": "other"}, 10, True),
        ({"host": "other"}, 999, False),
    ],
)
def test_a_live_attempt_is_adopted_and_a_dead_one_is_charged_to_its_last_sign_of_life(rehearse, change, silence, alive):
    play = rehearse()
    (attempt,) = play.launch("base")
    attempt.charge(Charge(at=time.time() - silence, device_seconds=7.0, process=replace(Process.current(), **change)))
    assert ("base" not in play.due()) == alive == bool(play.study.open_attempts)
    assert play.study.spent_hours * 3600 == pytest.approx(7)


@pytest.mark.parametrize(("cause", "passed"), [("Out of memory; try less.", None), ("Its process crashed.", False)])
def test_running_out_of_memory_is_not_failing_the_gate(rehearse, cause, passed):
    play = rehearse("kernel=reference,fused")
    play.end(*play.launch("gate-kernel-fused"), 10.0, "failed", cause=cause)
    arm = play.study.plan.stage(1)[1]
    assert play.study.passed(arm) is passed and cause in play.study.exclusion(arm)
