from dataclasses import replace

import pytest

from ablation.cli.arms import read_request
from ablation.errors import UsageError
from ablation.study.launch.slurm_cluster import Node
from ablation.study.launch.slurm_options import job_options, offers_gpus


def launcher(*keys):
    overrides = ["hydra/launcher=submitit_slurm", *(f"hydra.launcher.{key}" for key in ("timeout_min=60", *keys))]
    return read_request(overrides, None).slurm


def test_each_job_asks_for_its_own_number_of_gpus_in_the_users_form(rehearse, monkeypatch):
    monkeypatch.setattr("ablation.study.launch.slurm_cluster.largest_node", lambda _: Node())
    plan, stock = rehearse().study.plan, launcher()
    for keys, expected in [
        ({}, "--gres=gpu:{}"),
        ({"gres": "gpu:4"}, "--gres=gpu:{}"),
        ({"gres": "gpu:a100:4,nvme:9"}, "--gres=gpu:a100:{},nvme:9"),
        ({"gres": "gpu:3090:4"}, "--gres=gpu:3090:{}"),
        ({"gres": "nvme:9"}, "--gres=nvme:9,gpu:{}"),
        ({"gpus_per_node": 4}, "--gpus-per-node={}"),
    ]:
        for devices in (1, 4):
            options = job_options(replace(plan, device="cuda", slurm=stock | keys), devices, 10)
            assert [option for option in options if "gpu" in option] == [expected.format(devices)]
            assert "--time=60" in options


def test_gpus_that_a_run_would_hold_and_not_be_charged_for_are_refused():
    assert offers_gpus(launcher("gres=gpu:a100:2"), devices=2)
    with pytest.raises(UsageError, match=r"runtime\.devices=1"):
        offers_gpus(launcher("gres=gpu:a100:2"), devices=1)
