from dataclasses import replace

import pytest
import torch

from ablation.model.policy import load_policy
from ablation.training.batch import make_batch
from ablation.training.native import NativeTrainer
from ablation.training.update import Update, build_update

pytestmark = pytest.mark.system

REWARDS = [(1, 0, 0, 1), (0, 0, 0, 0), (0.5, 0, 1, 0.5), (1, 1, 0, 1)]
OFF_POLICY = "objective.minibatches=2", "objective.beta=0.1", "objective.importance_cap=2"


def whole_loss(logits, tokens, mask, advantages):
    """A user's kernel that reduces GRPO's loss itself."""
    logprobs = logits.float().log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    losses = -(logprobs - logprobs.detach()).exp() * advantages[:, None] * mask
    return (losses.sum(1) / mask.sum(1)).mean()


@pytest.mark.parametrize(
    "settings",
    [
        *(
            (f"update={update}", f"kernel={kernel}")
            for update in ("packed", "dense")
            for kernel in ("reference", "fused", "triton", "trl")
        ),
        (*OFF_POLICY, "objective=gspo", "objective.entropy_bonus=0.1", "update.checkpointing=true"),
        (*OFF_POLICY, "objective=rloo", "model.lora.rank=2"),
        ("kernel=reference", f"kernel._target_={__name__}.whole_loss"),
    ],
    ids=" ".join,
)
def test_a_micro_batch_waits_at_most_once(gpu, load_tiny, make_groups, monkeypatch, settings):
    """Whole steps, diagnostics and optimizer included, in few and in many micro-batches."""
    micro_batches, head_backward = [], Update.head_backward
    monkeypatch.setattr(Update, "head_backward", lambda *given: micro_batches.append(1) or head_backward(*given))
    config, policy = load_tiny("update.token_budget=48", "verifier=exact", *settings)
    groups = [
        replace(group, completions=tuple(replace(row, logprobs=(-4.0,) * len(row.tokens)) for row in group.completions))
        for group in make_groups(REWARDS * 2)
    ]
    trainer = NativeTrainer(config, policy, [group.problem for group in groups])
    monkeypatch.setattr(trainer._drift, "check", lambda *_: None)  # the engine's log-probs are made up

    def costs(groups):
        gpu.reset()
        micro_batches.clear()
        trainer.learn(groups)
        return len(micro_batches), gpu.waits.total()

    costs(groups[:2])  # what is probed once
    (few, few_waits), (many, waits) = costs(groups[:4]), costs(groups)
    print(f"{few} micro-batches wait {few_waits} times, and {many} wait {waits} times: {dict(gpu.waits)}")
    assert many > few
    assert waits <= 4 * many
    # transformers looks at a padded batch's positions, and a whole loss has its token weights checked.
    each = int("update=dense" in settings or "whole_loss" in settings[-1])
    assert waits - few_waits <= (many - few) * each, gpu.waits


@pytest.mark.parametrize(("update", "kernel"), [("packed", "triton"), ("dense", "fused")])
def test_the_gradient_is_the_cpus(gpu, tiny_config, make_groups, update, kernel):
    def gradient(*settings):
        config = tiny_config("runtime.precision=fp32", "update.token_budget=48", *settings)
        policy = load_policy(config.model, config.runtime)
        update = build_update(config, policy)
        update.backward(make_batch(make_groups(REWARDS), update.objective, 7, policy.device))
        return torch.cat([weight.grad.flatten() for weight in policy.trainable().values()])

    ours = gradient(f"update={update}", f"kernel={kernel}")
    expected = gradient("runtime.device=cpu", "update=dense", "kernel=reference")
    assert ours.is_cuda and (ours.cpu() - expected).norm() < 2e-5 * expected.norm()
    assert kernel != "triton" or gpu.triton_programs
