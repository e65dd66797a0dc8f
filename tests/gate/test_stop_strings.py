"""The gates on stops of several tokens."""

from dataclasses import replace

import pytest

from ablation.config import Component, DecodingConfig
from ablation.gate.rollout import STRING_STOPS, RolloutGate
from ablation.gate.run import check_option
from ablation.gate.sizes import Reach
from ablation.gate.trainer import check_trainer
from ablation.records import Completion
from ablation.rollout.engine import Rollout
from ablation.rollout.forked import ForkedRollout
from ablation.training.trl_arm.stock import TimedGRPOTrainer

PROMPTS = [(0, 14, 15, 4), (0, 9, 4)]


def engine(end):
    """It stops on `stop_tokens`, and wherever `end(engine, prompt, tokens)` holds."""

    class Own(Rollout):
        def sample(self, prompts, samples, seed):
            groups = ForkedRollout(self.policy, replace(self.decoding, stop=()), seed).sample(prompts, samples, seed)
            return [[self.ended(prompt, row) for row in group] for prompt, group in zip(prompts, groups, strict=True)]

        def ended(self, prompt, row):
            lengths = range(1, len(row.tokens) + 1)
            found = [n for n in lengths if row.tokens[n - 1] in self.stop_tokens or end(self, prompt, row.tokens[:n])]
            return Completion(row.tokens[: found[0]], False, row.logprobs[: found[0]]) if found else row

    return Own


def holds_a_stop(own, tokens):
    return any(stop in own.policy.tokenizer.decode(list(tokens)) for stop in own.decoding.stop)


def ends_on_an_encoding(own, _, tokens):
    encodings = (own.policy.tokenizer.encode(stop, add_special_tokens=False) for stop in own.decoding.stop)
    return any(list(tokens[-len(encoding) :]) == encoding for encoding in encodings)


def with_the_prompts_end(own, prompt, tokens):
    before, text = (own.policy.tokenizer.decode(list(part)) for part in (prompt, tokens))
    return any(stop in before[len(before) + 1 - len(stop) :] + text for stop in own.decoding.stop)


def on_strings(edit):
    class Edited(ForkedRollout):
        def sample(self, prompts, samples, seed):
            return [
                [row if row.truncated or row.tokens[-1] in self.stop_tokens else edit(row) for row in group]
                for group in super().sample(prompts, samples, seed)
            ]

    return Edited


RELEASED = engine(lambda *_: False)
PLANTED = {
    "ignored": RELEASED,
    "a token late": engine(lambda own, _, tokens: holds_a_stop(own, tokens[:-1])),
    "the last token dropped": on_strings(lambda row: Completion(row.tokens[:-1], False, row.logprobs[:-1])),
    "marked truncated": on_strings(lambda row: replace(row, truncated=True)),
    "one tokenisation": engine(ends_on_an_encoding),
    "two tokens at most": engine(lambda own, _, tokens: holds_a_stop(own, tokens[-2:])),
    "the prompt's end counts": engine(with_the_prompts_end),
}


@pytest.fixture
def judge(load_tiny, make_tagged_model, monkeypatch):
    def run(engine, stop="</answer>", special=False, seed=0, **decoding):
        config, policy = load_tiny(f"model.name={make_tagged_model(special)}")
        gate = RolloutGate(
            policy, DecodingConfig(max_tokens=4, stop=(stop,), **decoding), config.gate, seed, reach := Reach()
        )
        with monkeypatch.context() as patch:
            patch.setattr(Component, "resolve", lambda _: engine)
            gate.check(Component(target=""), PROMPTS)
        return [check for check in gate.checks if not check.passed], gate.checks, reach.notes

    return run


@pytest.mark.parametrize("decoding", [{}, {"top_k": 1}])
@pytest.mark.parametrize("right", [ForkedRollout, engine(lambda own, _, tokens: holds_a_stop(own, tokens))])
def test_a_right_engine_passes_and_the_stops_fire(judge, right, decoding):
    failed, checks, notes = judge(right, **decoding)
    (strings,) = (check for check in checks if check.case == STRING_STOPS)
    assert failed == notes == [] and int(strings.detail.split()[0]) >= 16


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_rejected(judge, fault):
    failed = judge(PLANTED[fault])[0]
    assert {check.tensor for check in failed} == {"stop reasons"}
    assert fault != "ignored" or "stop_rule" in failed[0].detail


@pytest.mark.parametrize(("stop", "special"), [("\n", False), ("</answer>", True)])
def test_an_engine_that_knows_only_stop_tokens_passes_while_one_token_holds_each_stop(judge, stop, special):
    failed, _, notes = judge(RELEASED, stop, special)
    assert failed == [] and ["runs past" in note for note in notes] == [True] * special


@pytest.mark.parametrize("option", ["rollout=transformers", "+rollout.fixed_step=true"])
def test_shipped_engines_pass_at_the_runs_sizes(tiny_config, data, tmp_path, option):
    result = check_option("rollout", tiny_config(option, "decoding.stop=[answer]"), data, tmp_path)
    assert result.passed and not result.notes and STRING_STOPS in {check.case for check in result.checks}


def test_the_trainer_gate_fails_a_trainer_that_masks_a_row_which_ended_on_a_string(load_tiny, make_groups, monkeypatch):
    config, policy = load_tiny("trainer=trl", "objective=dapo", "objective.mask_truncated=true", "decoding.stop=[end]")
    groups = make_groups([(1.0, 0.0, 0.5, 0.0), (0.0, 1.0, 1.0, 0.0)], max_tokens=6)
    assert all(check.passed for check in check_trainer(config, policy, groups))
    monkeypatch.setattr(
        TimedGRPOTrainer, "mask_truncated_completions", property(lambda _: True, lambda *_: None), False
    )
    assert not any(check.passed for check in check_trainer(config, policy, groups))
