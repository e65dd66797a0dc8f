"""Every engine ends on `</answer>`, however it was written."""

from dataclasses import replace
from itertools import chain

import pytest

from ablation.rollout.engine import Rollout, build_rollout
from ablation.rollout.evaluating import evaluation_engine
from ablation.rollout.fixed_step import STRETCH, FixedStep
from ablation.rollout.forked import ForkedRollout
from ablation.training.trainer import build_trainer

ENGINES = {
    "branching": ["rollout=forked"],
    "fixed": ["rollout=forked", "+rollout.fixed_step=true"],
    "transformers": ["rollout=transformers"],
}
PROMPTS = [(0, 14, 15), (0, 10), (0, 3, 5), (0, 14, 3, 5, 8)]  # they end on `6`, `</answer` twice, and `</answer>`


@pytest.fixture
def load(load_tiny, make_tagged_model):
    def loaded(*overrides, special=False):
        return load_tiny(f"model.name={make_tagged_model(special)}", "decoding.stop=['</answer>']", *overrides)

    return loaded


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_follows_the_plain_rule(load, check_stops, engine, special):
    config, policy = load(*ENGINES[engine], "decoding.max_tokens=10", special=special)
    rows = [*chain(*build_rollout(config, policy).sample_with_greedy(PROMPTS, 250, seed=0))]
    spelled = check_stops(policy, rows, 10)
    assert all(len(row.logprobs) == len(row.tokens) for row in rows)
    assert {STRETCH + 1, 10} <= {len(row.tokens) for row in spelled}, "across two stretches, and at the limit"
    assert len({row.tokens[-2:] for row in spelled}) > 4
    assert any(row.tokens[0] == 8 and len(row.tokens) > 1 for row in rows[251:502]), "the prompt's end does not count"


@pytest.mark.parametrize("engine", ENGINES)
def test_a_stop_changes_nothing_before_it(load, engine):
    config, policy = load(*ENGINES[engine], "decoding.max_tokens=20")
    endless = replace(config, decoding=replace(config.decoding, stop=()))
    stopped, whole = ([*chain(*build_rollout(each, policy).sample(PROMPTS, 20, 0))] for each in (config, endless))
    rule = policy.stop_rule(config.decoding)
    assert [row.tokens for row in stopped] == [rule.cut(row).tokens for row in whole] != [row.tokens for row in whole]


def test_rows_keep_their_place_in_a_stop_as_they_move(load, monkeypatch):
    monkeypatch.setattr("ablation.rollout.fixed_loop._SMALLEST_WINDOW", 32)
    moves, move = [], FixedStep.move
    monkeypatch.setattr(FixedStep, "move", lambda *given: moves.append(move(*given)))
    branching, fixed = (
        evaluation_engine(*load("decoding.max_tokens=40", f"eval.fixed_step={fixed}")).sample(PROMPTS * 8, 12, 0)
        for fixed in (False, True)
    )
    assert moves and [row.tokens for row in chain(*fixed)] == [row.tokens for row in chain(*branching)]


@pytest.mark.parametrize("trainer", ["rollout=transformers", "trainer=trl"])
def test_generate_really_stops(load, trainer):
    config, policy = load(trainer, "decoding.max_tokens=200", "decoding.top_k=1")
    passes = []
    policy.model.model.norm.register_forward_hook(lambda *_: passes.append(1))
    (row,) = ForkedRollout(policy, replace(config.decoding, max_tokens=4, stop=()), 0).sample(PROMPTS[:1], 1, 0)[0]
    config = replace(config, decoding=replace(config.decoding, stop=(policy.tokenizer.decode(list(row.tokens)),)))
    built = build_trainer(config, policy, [])
    built.prepare(8)
    passes.clear()
    assert {each.tokens for each in built.sample(PROMPTS[:1], 0)[1][0]} == {row.tokens}
    assert len(passes) == len(row.tokens) == 4
    built.close()


class KnowsOnlyTokens(Rollout):
    def sample(self, prompts, samples, seed):
        return ForkedRollout(self.policy, replace(self.decoding, stop=()), self.seed).sample(prompts, samples, seed)


def test_training_cuts_what_an_engine_writes_past_a_stop_string(load, check_stops):
    config, policy = load("decoding.max_tokens=20")
    trainer = build_trainer(config, policy, [])
    trainer.rollout = KnowsOnlyTokens(policy, config.decoding, 0)
    assert check_stops(policy, [*chain(*trainer.sample(PROMPTS * 4, 0)[1])], 20)
