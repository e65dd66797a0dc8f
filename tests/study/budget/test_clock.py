from types import SimpleNamespace

import pytest

from ablation.study.budget.clock import AllowanceClock


@pytest.fixture
def set_time(monkeypatch):
    return lambda now: monkeypatch.setattr("ablation.study.budget.clock.time", SimpleNamespace(monotonic=lambda: now))


def test_start_up_counts_on_every_device(set_time):
    set_time(110.0)
    clock = AllowanceClock(allowance=60, kept=0, devices=2, launched=100)
    assert (clock.spent(), clock.wall_seconds_left()) == (20, 20)


def test_an_allowance_of_60_interrupted_at_40_resumes_with_20_however_long_the_restart_took(set_time):
    clock = AllowanceClock(allowance=60, kept=40, devices=1, launched=100)
    set_time(130.0)
    assert clock.wall_seconds_left() == 20
    set_time(135.0)
    assert (clock.spent(), clock.wall_seconds_left()) == (45, 15)
