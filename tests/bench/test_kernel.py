import re

import pytest

from ablation.bench import kernel
from ablation.errors import UsageError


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
