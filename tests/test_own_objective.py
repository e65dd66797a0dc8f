from dataclasses import replace

import pytest
import torch

from ablation.config import ObjectiveConfig
from ablation.errors import UsageError
from ablation.objective import Objective
from ablation.own_objective import build_objective


@pytest.fixture
def build(monkeypatch):
    def run(loss, **members):
        own = type(
            "Own", (Objective,), {"token_loss": lambda _, logps, advantages, *rest: loss(logps, advantages), **members}
        )
        monkeypatch.setattr(ObjectiveConfig, "resolve", lambda _: own)
        return build_objective(replace(Objective.named("grpo").config, name="own"), torch.device("cpu"))

    return run


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logps, advantages: -logps.mean(-1, keepdim=True) * advantages, "depends on the other tokens"),
        (lambda logps, advantages: -logps * (advantages - advantages.mean()), "depends on the other tokens"),
        (lambda logps, advantages: -(logps - logps.detach()).mean().exp() * advantages, "depends on the other tokens"),
        (lambda logps, advantages: -logps.cumsum(0) * advantages, "depends on the other tokens"),
        (lambda logps, advantages: -(logps * advantages).mean(-1), "one loss for each token"),
        (lambda logps, advantages: -logps.detach() * advantages, "no gradient"),
    ],
)
def test_a_loss_that_breaks_the_rule_is_refused(build, loss, message):
    with pytest.raises(UsageError, match=message):
        build(loss)


def test_a_false_promise_about_zero_advantages_is_refused(build):
    with pytest.raises(UsageError, match="ignores_zero_advantage"):
        build(lambda logps, advantages: -logps * (advantages + 0.1), ignores_zero_advantage=True)


@pytest.mark.parametrize("scale", [torch.ones_like, torch.rand_like])
def test_a_loss_of_each_token_alone_is_built_without_drawing_from_the_runs_stream(build, scale):
    before = torch.get_rng_state()
    assert isinstance(build(lambda logps, advantages: -logps * advantages * scale(advantages)), Objective)
    assert torch.equal(before, torch.get_rng_state())
