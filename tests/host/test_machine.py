import pytest

from ablation.host import machine


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        (None, {"0": "A", "1": "B"}),
        ("", {}),
        ("-1", {}),
        ("1, 0", {"1": "B", "0": "A"}),
        ("0,7,1", {"0": "A"}),
        ("GPU-b", {"GPU-b": "B"}),
    ],
)
def test_visible_gpus_follow_cudas_rules(monkeypatch, chosen, expected):
    monkeypatch.setattr(machine, "_installed_gpus", lambda: [("0", "GPU-aa", "A"), ("1", "GPU-bb", "B")])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if chosen is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert machine.visible_gpus() == expected


@pytest.mark.parametrize(
    ("chosen", "expected"), [("0,1", 40960 * 2**20), ("0", 81559 * 2**20), ("2", None), ("MIG-a", None)]
)
def test_a_gpus_memory_is_that_of_the_smallest_one_visible(monkeypatch, chosen, expected):
    rows = [("0", "GPU-aa", "81559 MiB"), ("1", "GPU-bb", "40960 MiB"), ("2", "GPU-cc", "[N/A]")]
    monkeypatch.setattr(machine, "_installed_gpus", lambda: rows)
    monkeypatch.setattr(machine, "_ask_about_gpus", lambda _: rows)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert machine.gpu_memory_bytes() == expected
