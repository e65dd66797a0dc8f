from itertools import islice

import pytest

from ablation.bench import gpu_check
from ablation.gate.kernel_cases import built_in_cases, entropy_cases

pytestmark = pytest.mark.system


@pytest.mark.parametrize(("part", "passes"), [("kernels", 3), ("updates", 2), ("rollouts", 1), ("steps", 1)])
def test_its_small_form_passes(tmp_path, capsys, monkeypatch, part, passes):
    # All the cases, for three kernels in three precisions, would take minutes here.
    monkeypatch.setattr("ablation.gate.kernel.built_in_cases", lambda steps: islice(built_in_cases(steps), 2))
    monkeypatch.setattr("ablation.gate.kernel.entropy_cases", lambda: islice(entropy_cases(), 1))
    status = gpu_check.main(["--small", "--only", part, "--output", str(tmp_path)])
    printed = capsys.readouterr()
    assert status == 0 and printed.out.count("PASS") == passes, printed.out + printed.err


def test_it_fails_if_the_step_is_not_captured(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ablation.rollout.fixed_step.nearly_equal", lambda *_: False)
    monkeypatch.setattr(gpu_check, "decoding_speed", lambda *_: ())
    assert gpu_check.main(["--small", "--only", "rollouts", "--output", str(tmp_path)]) == 1
    assert "capture, fallbacks" in capsys.readouterr().out
