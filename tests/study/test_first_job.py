import pytest

from ablation.errors import UsageError
from ablation.study.jobs.checks import build_components


@pytest.mark.parametrize("verifier", ["math", "number", "exact"])
def test_the_format_term_needs_no_pattern_with_a_shipped_verifier(rehearse, load_tiny, verifier):
    assert build_components(rehearse("reward=format", f"verifier={verifier}").study, load_tiny()[1]) is None


def test_a_format_term_that_would_pay_every_completion_is_refused(rehearse_in, load_tiny, tmp_path):
    (tmp_path / "verifier").mkdir()
    (tmp_path / "verifier" / "plain.yaml").write_text("_target_: plain_verifier.equal\n")
    (tmp_path / "plain_verifier.py").write_text("def equal(completion, answer):\n    return completion == answer\n")

    def build(name, *keys):
        play = rehearse_in(tmp_path / name, "reward=correct,format", "verifier=plain", *keys, config_dir=str(tmp_path))
        build_components(play.study, load_tiny()[1])

    build("with a pattern", "reward.format_pattern=x")
    with pytest.raises(UsageError, match="would pay every completion"):
        build("without")
