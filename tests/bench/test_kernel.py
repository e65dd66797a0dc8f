import re

import pytest
import torch

from ablation.bench import kernel
from ablation.bench.measure import interleaved_seconds, peak_bytes
from ablation.errors import UsageError

CPU = torch.device("cpu")


def test_every_kernel_stands_beside_the_bare_products(tiny_config, capsys):
    kernel.run(tiny_config("runtime.device=cpu"), {"tokens": "33"})
    shown = capsys.readouterr().out
    assert "33 tokens x 32 x 49," in shown
    assert re.findall(r"^([a-z ]+?) +\d", shown, re.MULTILINE) == ["bare products", "reference", "fused", "trl"]
    assert len(re.findall(r"\d \[[\d.]+, [\d.]+\]", shown)) == 5
    assert re.search(r"triton: runs in Triton's interpreter|Left out: .*triton", shown)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repeat": "7"}, "Did you mean 'repeats'"),
        ({"repeats": "1"}, "at least 2"),
        ({"shapes": "8x0x8"}, "TOKENSxHIDDENxVOCABULARY"),
        ({"shapes": "900000000x4096x151936"}, "GiB"),
        ({"kernels": "fused,fast"}, "has no 'fast'"),
        ({"precision": "fp8"}, "cannot be 'fp8'"),
    ],
)
def test_bad_settings_are_refused(tiny_config, settings, message):
    with pytest.raises(UsageError, match=message):
        kernel.run(tiny_config("runtime.device=cpu"), settings)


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
