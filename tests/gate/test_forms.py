"""The form that takes hidden states, the head and advantages, and functions that fit no form."""

from dataclasses import replace

import pytest
import torch

from ablation.config import Component
from ablation.errors import UsageError
from ablation.gate.run import check_option
from ablation.training.batch import make_batch
from ablation.training.update import build_update


def fused_loss(hidden, weight, tokens, mask, advantages, old_logps, ref_logps, beta, bias=None):
    logits = torch.nn.functional.linear(hidden.float(), weight.float(), None if bias is None else bias.float())
    logps = logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    ratio = (logps - (logps.detach() if old_logps is None else old_logps)).exp()
    terms = -(ratio * advantages[:, None]).minimum(ratio.clamp(0.8, 1.2) * advantages[:, None])
    if ref_logps is not None:
        gap = (ref_logps - logps) * mask
        terms = terms + beta * (gap.expm1() - gap)
    return ((terms * mask).sum(1) / mask.sum(1).clamp(min=1)).mean()


class WithLigersNames(torch.nn.Module):
    def forward(self, _input, lin_weight, selected_token_ids, attention_mask, advantages, old_per_token_logps=None):
        tensors = _input, lin_weight, selected_token_ids, attention_mask, advantages
        return fused_loss(*tensors, old_per_token_logps, None, 0.0), ["a metric"]


def with_short_names(x, w, ids, keep, advantages):
    return fused_loss(x, w, ids, keep, advantages, None, None, 0.0)


def with_its_sign_flipped(x, w, ids, keep, advantages):
    return with_short_names(x, w, ids, keep, -advantages)


@pytest.fixture
def using(monkeypatch):
    def use(config, function):
        resolve = Component.resolve
        monkeypatch.setattr(Component, "resolve", lambda part: resolve(part) if part.target else function)
        return replace(config, kernel=Component(target="", name="mine"))

    return use


@pytest.mark.parametrize("function", [fused_loss, WithLigersNames, with_short_names, with_its_sign_flipped])
def test_the_gate_judges_it(function, using, tiny_config, data, tmp_path):
    result = check_option("kernel", using(tiny_config("decoding.temperature=0.7"), function), data, tmp_path)
    assert "call" not in {check.tensor for check in result.checks}
    assert result.passed == (function is not with_its_sign_flipped), [str(c) for c in result.checks if not c.passed]


def test_it_trains_as_the_fused_kernel_does(using, load_tiny, make_groups):
    config, policy = load_tiny("decoding.temperature=0.7", "update.token_budget=30")
    gradients = []
    for each in config, using(config, WithLigersNames):
        update = build_update(each, policy)
        policy.model.zero_grad()
        update.backward(make_batch(make_groups([(1, 0, 0), (0, 0, 0), (0, 1, 1)]), update.objective, 7, policy.device))
        gradients.append(torch.cat([weight.grad.to_dense().flatten() for weight in policy.trainable().values()]))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_it_is_refused_for_an_objective_that_it_does_not_compute(using, load_tiny, make_groups):
    config, policy = load_tiny("objective=dr_grpo")
    update = build_update(using(config, fused_loss), policy)
    with pytest.raises(UsageError, match="does not compute objective=dr_grpo"):
        update.backward(make_batch(make_groups([(1, 0, 0)]), update.objective, 7, policy.device))


@pytest.mark.parametrize(
    "function",
    [
        lambda logps, mask: logps,
        lambda hidden, weight, targets, **head: hidden.sum(),
        lambda logits, tokens: logits,
        lambda advantages, logps: logps,
        lambda advantages: advantages,
    ],
)
def test_a_function_of_no_form_is_bad_input(function, using, tiny_config, data, tmp_path):
    with pytest.raises(UsageError, match="A kernel takes"):
        check_option("kernel", using(tiny_config("gate.capture=false"), function), data, tmp_path)
