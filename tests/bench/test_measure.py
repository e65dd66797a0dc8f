import io
import os
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing

import pytest
import torch

from ablation.bench.measure import Apart, interleaved_seconds, peak_bytes, take_turns

CPU = torch.device("cpu")


def test_rounds_are_interleaved_and_rotate():
    calls = []
    seconds = interleaved_seconds({name: lambda name=name: calls.append(name) for name in "ab"}, 2, CPU)
    assert "".join(calls) == "baabba"
    assert [len(times) for times in seconds.values()] == [2, 2]


def test_peak_memory_counts_what_is_held_at_once():
    def work():
        held = [torch.empty(1000), torch.empty(2000)]
        held.clear()
        torch.empty(2500)

    assert peak_bytes(work, CPU) == 12_000


def test_a_turn_knows_its_repeat_and_warm_ups_are_not_kept():
    results = take_turns(["a", "b"], lambda name, repeat: f"{name}{repeat}", 2, warmups=2)
    assert results == {"a": ["a0", "a1"], "b": ["b0", "b1"]}
    assert interleaved_seconds({}, 2, CPU) == {}


def test_the_object_keeps_its_state_and_its_errors_come_back():
    with closing(Apart(io.StringIO, "abc")) as text:
        assert [text.read(2), text.read(2)] == ["ab", "c"]
        with pytest.raises(ValueError, match="Negative seek"):
            text.seek(-1)


def test_a_process_that_dies_is_an_error_and_not_a_hang():
    with closing(Apart(os._exit, 1)) as dead, pytest.raises(BrokenProcessPool):
        dead.read()
