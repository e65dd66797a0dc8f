import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from ablation.cli.arms import read_request
from ablation.study.doctor import examine
from ablation.study.doctor.probes import PLANNED, probes_of
from ablation.study.doctor.probing import held_out_over_dev
from ablation.study.planning.draft import unpriced_draft
from ablation.study.planning.sweep import store_draft
from ablation.study.record.doctor import read_examination

STALE_ENGINE = """
from ablation.rollout.forked import ForkedRollout

class Stale(ForkedRollout):
    gap_bound = float("inf")

    def __init__(self, policy, decoding, seed):
        super().__init__(policy.frozen_copy(), decoding, seed)
"""


@pytest.fixture
def planned(tiny_model, tmp_path):
    def plan(*overrides):
        request = read_request([f"model.name={tiny_model}", "runtime.device=cpu", *overrides], None)
        return store_draft(unpriced_draft(request), tmp_path / PLANNED).plan

    return plan


def test_each_implementation_is_tried_with_the_largest_settings_of_any_arm(planned):
    probes = probes_of(planned("kernel=reference,fused,triton", "sampling.group_size=4,32", "budget.hours=1e-6"))
    assert [(probe.kind, probe.config.kernel.name, probe.config.sampling.group_size) for probe in probes[1:]] == [
        ("task", "reference", 4),
        ("resume", "reference", 4),
        ("longest", "reference", 32),
        ("task", "fused", 4),
        ("longest", "fused", 32),
    ]


def test_an_evaluation_is_scaled_by_items_on_a_cpu_and_by_batches_on_a_gpu(planned):
    plan = planned("eval.items=128", "eval.samples=3")
    assert [held_out_over_dev(replace(plan, device=device), 8) for device in ("cpu", "cuda")] == [16, 2]


@pytest.mark.parametrize(
    ("program", "cause", "fix"),
    [
        ("import time; time.sleep(60)", "did not finish in 1 s", "budget.watchdog_seconds"),
        ("import os; os.kill(os.getpid(), 9)", "killed", "ran out of memory"),
        ("raise SystemExit('NCCL error: unhandled system error')", "status 1. NCCL", "NCCL_SOCKET_IFNAME"),
    ],
)
def test_a_probe_that_dies_is_explained_and_ends_the_examination(planned, tmp_path, monkeypatch, program, cause, fix):
    planned(f"budget.watchdog_seconds={1 if 'sleep' in program else 60}")
    command = examine.python_command("")[:1]
    monkeypatch.setattr(examine, "python_command", lambda *_: [*command, "-c", program])
    (finding,) = examine.examine(tmp_path)
    assert cause in finding.detail and fix in finding.fix and finding.fix.endswith("0.log")
    assert read_examination(tmp_path).findings == (finding,) and not finding.passed


@pytest.mark.system
def test_it_finds_an_engine_that_keeps_old_weights_and_prices_the_rest(ablate, tmp_path):
    own = shutil.copytree(ablate.tiny[-1], tmp_path / "own")
    (own / "rollout").mkdir()
    (own / "rollout" / "stale.yaml").write_text("_target_: stale_engine.Stale\n")
    (own / "stale_engine.py").write_text(STALE_ENGINE)
    study = ("rollout=forked,stale", "decoding.max_tokens=9", *ablate.tiny[:-1], own)
    output = ablate.run("doctor", "hydra.run.dir=doctor", *study, status=1)
    assert (
        output.count("FAIL") == 1 and "FAIL weight sync of rollout=stale" in output and "Fix: The engine kept" in output
    )
    assert "64 rows of 9 new tokens" in output and "came back the same" in output and "against an estimate" in output
    assert ablate.run("doctor", "doctor", status=1) in output

    found = read_examination(tmp_path / "doctor")
    (measured,) = found.implementations.values()
    assert measured.name == "rollout=forked" and measured.peak_memory_mb > 100 and measured.startup_seconds > 0
    assert found.evaluation_seconds > 0 and found.checkpoint_seconds > 0
    assert not list((tmp_path / "doctor").rglob("*.safetensors"))
    assert "no step of rollout=stale" in ablate.run("plan", "study.measured=doctor", *study)
    assert "holds an earlier result" in ablate.run("doctor", "hydra.run.dir=doctor", *study, status=2)


@pytest.mark.system
def test_a_terminated_doctor_leaves_no_probe_behind(ablate, tmp_path):
    doctor = ablate.start("doctor", "hydra.run.dir=doctor", *ablate.tiny)
    children = Path(f"/proc/{doctor.pid}/task/{doctor.pid}/children")
    while not (any(tmp_path.glob("doctor/probes/*.log")) and (probes := children.read_text().split())):
        assert doctor.poll() is None, doctor.output()
        time.sleep(0.1)
    time.sleep(0.2)  # until the command waits for it
    doctor.terminate()
    assert doctor.wait(60) != 0
    assert not any(Path(f"/proc/{pid}").exists() for pid in probes)
