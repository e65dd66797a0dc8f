import re

import pytest

from ablation.cli.contrast import main
from ablation.errors import UsageError


def test_predictions_for_a_pass_rate(capsys):
    assert main(["p=0.05,0.9", "group_size=8,16"]) == 0
    rows = [line.split()[:4] for line in capsys.readouterr().out.splitlines()[1:4]]
    assert rows == [
        ["0.05", "8", "0.6634", "0.6634"],
        ["0.05", "16", "0.4401", "0.4401"],
        ["0.9", "8", "0.0000", "0.4305"],
    ]


@pytest.mark.parametrize(
    "argv",
    [["p=5"], ["p=nan"], ["p="], ["p=0.1", "group_size=1"], ["p=0.1", "task=file"], ["problems=0"], ["grop_size=8"]],
)
def test_bad_arguments_are_refused(argv):
    with pytest.raises(UsageError):
        main(argv)


def test_measured_contrast_and_the_parts_of_a_step(tiny_model, capsys):
    settings = [f"model.name={tiny_model}", "verifier=random", "decoding.stop=[a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p,q,r]"]
    assert main([*settings, "group_size=2,16", "problems=24"]) == 0
    shown = capsys.readouterr().out
    contrast = {int(size): float(rate) for size, rate in re.findall(r"^ *(\d+) +([\d.]+) .* to ", shown, re.MULTILINE)}
    assert 0.2 < contrast[2] < 0.8 < contrast[16]
    shares = dict(re.findall(r"(rollout|verify|head|backbone|optimizer) (\d+)%", shown))
    assert sum(map(int, shares.values())) == pytest.approx(100, abs=3)
    assert len(shares) == 5
    assert "Try first: " in shown
