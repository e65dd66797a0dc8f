import pytest

from ablation import machine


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
