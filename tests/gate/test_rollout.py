from dataclasses import replace

import pytest
import torch

from ablation.config import Component, DecodingConfig
from ablation.gate.rollout import RolloutGate
from ablation.gate.run import check_option
from ablation.gate.samples import against_distribution, against_independence
from ablation.model.policy import load_policy
from ablation.rollout.forked import ForkedRollout

PROMPTS = [(0, 5, 6, 7, 8), (0, 9, 4)]


@pytest.fixture(scope="module")
def config(tiny_config):
    return tiny_config()


@pytest.fixture
def judge(config, monkeypatch):
    def run(engine, sharpness=1.0, seed=0, precision="fp32", **decoding):
        policy = load_policy(config.model, replace(config.runtime, precision=precision))
        policy.model.model.norm.weight.data *= sharpness
        before = [value.clone() for value in policy.trainable().values()]
        monkeypatch.setattr(Component, "resolve", lambda _: engine)
        gate = RolloutGate(policy, DecodingConfig(max_tokens=4, **decoding), config.gate, seed)
        gate.check(Component(target=""), PROMPTS)
        assert all(map(torch.equal, before, policy.trainable().values()))
        return {(check.case, check.tensor) for check in gate.checks if not check.passed}

    return run


@pytest.mark.parametrize(
    "overrides",
    [
        "rollout=transformers decoding.top_p=0.8",
        "rollout=transformers runtime.precision=bf16 decoding.top_k=5",
        "rollout=forked model.lora.rank=2",
    ],
)
def test_shipped_engines_pass(overrides, tiny_config, data, tmp_path):
    config = tiny_config(*overrides.split())
    result = check_option("rollout", config, data, tmp_path)
    assert [check for check in result.checks if not check.passed] == []
    assert {check.case for check in result.checks} == {
        "sampling",
        "after the weights change",
        "whole prompts",
        "longest rows",
        "many tokens",
    }


@pytest.mark.parametrize("sharpness", [1.0, 30.0])
@pytest.mark.parametrize("decoding", [{}, {"top_k": 1}, {"top_k": 3, "top_p": 0.7, "temperature": 0.6}])
def test_a_right_engine_passes_however_confident_the_model(judge, sharpness, decoding):
    assert judge(ForkedRollout, sharpness, **decoding) == set()


def secretly(**changes):
    return lambda policy, decoding, seed: ForkedRollout(policy, replace(decoding, **changes), seed)


def edited(edit):
    class Edited(ForkedRollout):
        def sample(self, prompts, samples, seed):
            return [edit(group) for group in super().sample(prompts, samples, seed)]

    return Edited


class IgnoresSeed(ForkedRollout):
    def sample(self, prompts, samples, seed):
        return super().sample(prompts, samples, 0)


def never_synced(policy, decoding, seed):
    return ForkedRollout(policy.frozen_copy(), decoding, seed)


SURPRISAL, INDEPENDENCE = ("sampling", "surprisal against entropy"), ("sampling", "independence within a group")
STOPS = "sampling", "stop reasons"
PLANTED = {
    "secretly greedy": (secretly(top_k=1), SURPRISAL),
    "a hidden top-k": (secretly(top_k=20), SURPRISAL),
    "a hidden top-p": (secretly(top_p=0.7), SURPRISAL),
    "another temperature": (secretly(temperature=0.9), ("sampling", "log-probs")),
    "stop tokens ignored": (secretly(stop=()), STOPS),
    "one token short": (secretly(max_tokens=3), STOPS),
    "never truncated": (edited(lambda group: [replace(row, truncated=False) for row in group]), STOPS),
    "one sample copied": (edited(lambda group: [group[0]] * len(group)), INDEPENDENCE),
    "samples in pairs": (edited(lambda group: group[::2] * 2), INDEPENDENCE),
    "seed ignored": (IgnoresSeed, INDEPENDENCE),
    "a sample missing": (edited(lambda group: group[1:]), ("sampling", "call")),
    "weights never synced": (never_synced, ("after the weights change", "log-probs")),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_rejected(judge, fault):
    engine, check = PLANTED[fault]
    assert check in judge(engine)


def test_faults_show_in_bf16_and_on_a_confident_model(judge):
    assert judge(never_synced, precision="bf16") == {("after the weights change", "log-probs")}
    assert SURPRISAL in judge(secretly(top_k=1), sharpness=5.0)
    assert ("sampling", "tokens outside top-k or top-p") in judge(secretly(top_p=1.0), top_p=0.5)


@pytest.mark.parametrize("sharpness", [0.5, 6.0])
def test_false_alarms_are_no_commoner_than_declared(sharpness):
    generator, trials, alpha = torch.Generator().manual_seed(0), 200, torch.tensor(0.05)
    logprobs = (sharpness * torch.randn(4, 60, generator=generator)).log_softmax(-1)
    rows = torch.arange(4).repeat(8)
    found = []
    for _ in range(trials):
        tokens = torch.multinomial(logprobs[rows].exp(), 1, generator=generator)[:, 0]
        copying = against_independence(rows.tolist(), tokens.tolist(), logprobs[rows, tokens].tolist())
        found.append((against_distribution(logprobs, rows, tokens), copying))
    assert ((torch.tensor(found) > -alpha.log()).float().mean(0) <= alpha).all()
