import json
import shutil
from collections import Counter
from itertools import chain

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ablation.config import DecodingConfig
from ablation.errors import Diverged, UsageError
from ablation.rollout.draw import draw
from ablation.rollout.engine import build_rollout
from ablation.rollout.fixed_step import FixedStep

ENGINES = {
    "branching": ["rollout=forked"],
    "fixed": ["rollout=forked", "+rollout.fixed_step=true"],
    "transformers": ["rollout=transformers"],
}
PROMPTS = [(0, 5, 6, 7, 8, 9, 10, 11), (0, 5, 6, 20), (0, 5, 6, 20), (0, 5), (21,)]


@pytest.fixture(autouse=True)
def shared_prompts(monkeypatch):
    """Prompts as short as these would otherwise be held in each slot, as they are in the other files' tests."""
    monkeypatch.setattr("ablation.rollout.branches._WORTH_SHARING", 0)


@torch.no_grad()
def stock_logprobs(policy, prompt, tokens, temperature):
    logits = policy.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt_neox", "gpt2", "gemma2"])
@pytest.mark.parametrize("engine", ENGINES)
def test_logprobs_and_stops_are_the_stock_models(load_tiny, make_tiny_model, architecture, engine):
    config, policy = load_tiny(
        f"model.name={make_tiny_model(architecture)}",
        *ENGINES[engine],
        "rollout.max_rows=13",
        "decoding.max_tokens=9",
        "decoding.temperature=0.7",
        "decoding.stop=[a,b,c]",
    )
    rollout = build_rollout(config, policy)
    groups = rollout.sample_with_greedy(PROMPTS, 5, seed=0)
    assert {completion.truncated for group in groups for completion in group} == {True, False}
    for prompt, group in zip(PROMPTS, groups, strict=True):
        assert len(group) == 6
        for completion in group:
            tokens = completion.tokens
            assert not rollout.stop_tokens.intersection(tokens[:-1])
            assert completion.truncated == (tokens[-1] not in rollout.stop_tokens)
            assert len(tokens) == 9 or not completion.truncated
            expected = stock_logprobs(policy, prompt, tokens, 0.7)
            assert completion.logprobs == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=1e-4)
        assert tuple(expected.argmax(-1).tolist()) == group[-1].tokens


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "decoding", [("temperature=1.0",), ("temperature=0.6",), ("top_k=5",), ("top_p=0.8", "top_k=12", "temperature=1.5")]
)
def test_pairs_of_tokens_follow_the_exact_distribution(load_tiny, engine, decoding):
    overrides = [f"decoding.{setting}" for setting in ("max_tokens=2", *decoding)]
    config, policy = load_tiny(*ENGINES[engine], "rollout.max_rows=4000", *overrides)
    rollout, prompt, settings = build_rollout(config, policy), PROMPTS[1], config.decoding

    def distribution(tokens):
        scores = stock_logprobs(policy, prompt, (*tokens, 0), settings.temperature)[-1:]
        scores = TopKLogitsWarper(settings.top_k or 10**6)(None, scores)
        scores = TopPLogitsWarper(settings.top_p)(None, scores)
        return {token: p for token, p in enumerate(scores.double().softmax(-1)[0].tolist()) if p}

    exact = {}
    for first, p in distribution(()).items():
        stops = first in rollout.stop_tokens
        exact |= {(first,): p} if stops else {(first, second): p * q for second, q in distribution((first,)).items()}
    seen = Counter(completion.tokens for group in rollout.sample([prompt] * 250, 16, seed=1) for completion in group)
    assert set(seen) <= set(exact)
    common = [tokens for tokens, p in exact.items() if p * 4000 >= 10][:-1]
    observed, expected = [seen[tokens] for tokens in common], [exact[tokens] * 4000 for tokens in common]
    assert chisquare([*observed, 4000 - sum(observed)], [*expected, 4000 - sum(expected)]).pvalue > 1e-3


@pytest.mark.parametrize("engine", ENGINES)
def test_seeds_repeat_and_samples_are_independent(load_tiny, engine):
    rollout = build_rollout(*load_tiny(*ENGINES[engine], "decoding.max_tokens=1", "decoding.top_k=3"))
    first, again, other = (rollout.sample([PROMPTS[0]] * 400, 2, seed) for seed in (1, 1, 2))
    assert first == again != other
    pairs = Counter((left.tokens, right.tokens) for left, right in first)
    tokens = sorted({left for left, _ in pairs})
    assert chi2_contingency([[pairs[left, right] for right in tokens] for left in tokens]).pvalue > 1e-3


@pytest.mark.parametrize("engine", ENGINES)
def test_the_checkpoints_generation_config_does_not_count(load_tiny, tiny_model, tmp_path, engine):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    theirs = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "min_p": 0.5, "suppress_tokens": [5, 6, 7]}
    (folder / "generation_config.json").write_text(json.dumps(theirs))
    plain = build_rollout(*load_tiny(*ENGINES[engine]))
    opinionated = build_rollout(*load_tiny(*ENGINES[engine], f"model.name={folder}"))
    assert opinionated.sample(PROMPTS, 8, seed=0) == plain.sample(PROMPTS, 8, seed=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_broken_weights_are_a_divergence(load_tiny, engine):
    config, policy = load_tiny(*ENGINES[engine])
    rollout = build_rollout(config, policy)
    policy.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(Diverged):
        rollout.sample(PROMPTS, 2, seed=0)


def test_forked_draws_do_not_depend_on_scheduling(load_tiny):
    def tokens(*overrides):
        groups = build_rollout(*load_tiny("decoding.max_tokens=20", *overrides)).sample(PROMPTS * 3, 4, seed=3)
        return [[completion.tokens for completion in group] for group in groups]

    assert tokens() == tokens("rollout.max_rows=9") == tokens("rollout.cache_gb=1e-9")


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_both_caches_draw_the_same(load_tiny, make_tiny_model, monkeypatch, architecture):
    settings = f"model.name={make_tiny_model(architecture)}", "decoding.max_tokens=20", "rollout.max_rows=13"
    rollout = build_rollout(*load_tiny(*settings, "decoding.top_k=4"))
    shared = [*chain(*rollout.sample(PROMPTS, 4, seed=3))]
    monkeypatch.setattr("ablation.rollout.branches._WORTH_SHARING", float("inf"))
    for ours, theirs in zip(chain(*rollout.sample(PROMPTS, 4, seed=3)), shared, strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_the_fixed_step_draws_what_branching_draws_through_every_window(load_tiny, monkeypatch):
    monkeypatch.setattr("ablation.rollout.fixed_loop._SMALLEST_WINDOW", 32)
    windows, step = set(), FixedStep.__call__
    monkeypatch.setattr(FixedStep, "__call__", lambda self, window: windows.add(window) or step(self, window))
    settings = "decoding.max_tokens=70", "decoding.top_p=0.95", "rollout.max_rows=18"
    branching, fixed = (
        [*chain(*build_rollout(*load_tiny(*ENGINES[name], *settings)).sample_with_greedy(PROMPTS * 2, 3, seed=3))]
        for name in ("branching", "fixed")
    )
    assert [row.tokens for row in fixed] == [row.tokens for row in branching]
    for ours, theirs in zip(fixed, branching, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
    assert len({window.rows for window in windows}) > 2 and len({window.length for window in windows}) > 2


def test_the_fixed_step_never_passes_the_models_last_position(load_tiny, make_tiny_model):
    model = make_tiny_model("gpt2", max_position_embeddings=16, eos_token_id=None)
    config, policy = load_tiny(f"model.name={model}", *ENGINES["fixed"], "decoding.max_tokens=9", "rollout.max_rows=6")
    longest = build_rollout(config, policy).sample(PROMPTS, 2, seed=0)[0]
    assert max(len(PROMPTS[0] + completion.tokens[:-1]) for completion in longest) == 16


@pytest.mark.parametrize("setting", ["+rollout.fixed_step=graph", "+rollout.capture=null"])
def test_a_switch_that_is_not_one_is_refused(load_tiny, setting):
    with pytest.raises(UsageError, match=setting.removeprefix("+").partition("=")[0]):
        build_rollout(*load_tiny(setting))


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("intel", [False, True])
def test_forked_samples_the_weights_as_they_are_now(load_tiny, make_tiny_model, monkeypatch, lora, intel):
    monkeypatch.setattr("ablation.model.layers.MKL_IS_AT_HOME", intel)
    monkeypatch.setattr("ablation.model.layers._SMALL_WEIGHT", 0)
    config, policy = load_tiny(f"model.name={make_tiny_model('qwen2')}", f"model.lora.rank={lora}")
    rollout = build_rollout(config, policy)
    for samples in (1, 8):
        for weight in policy.trainable().values():
            weight.data += 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(samples))
        for completion in rollout.sample(PROMPTS[:1], samples, seed=0)[0]:
            expected = stock_logprobs(policy, PROMPTS[0], completion.tokens, 1.0)
            chosen = expected[range(len(expected)), completion.tokens].tolist()
            assert completion.logprobs == pytest.approx(chosen, abs=1e-4)


@pytest.mark.parametrize("lora", [0, 2])
def test_forked_in_bf16_stays_near_the_model(load_tiny, lora):
    config, policy = load_tiny("runtime.precision=bf16", f"model.lora.rank={lora}")
    for completion in build_rollout(config, policy).sample(PROMPTS[:1], 8, seed=0)[0]:
        expected = stock_logprobs(policy, PROMPTS[0], completion.tokens, 1.0)
        assert completion.logprobs == pytest.approx(expected[range(len(expected)), completion.tokens].tolist(), abs=0.2)


@pytest.mark.parametrize("vocabulary", [200, 700])
def test_draw_gives_each_token_its_share_in_one_span_and_across_spans(vocabulary):
    logits = torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(0)) * 2
    logits[0, :3] = logits[0, 250:520] = logits[0, -3:] = -torch.inf
    uniforms = torch.linspace(0, 1, 20_001, dtype=torch.float64)[None]
    tokens, logprobs, entropies = draw(logits, uniforms, DecodingConfig())
    torch.testing.assert_close(entropies[0], torch.distributions.Categorical(logits=logits).entropy())
    assert logprobs.isfinite().all()
    torch.testing.assert_close(
        tokens[0].bincount(minlength=vocabulary) / 20_001, logits[0].softmax(0), atol=1e-4, rtol=0
    )


def test_an_engine_that_inherits_the_forked_option_gets_only_its_first_keys(tiny_config):
    assert set(tiny_config("rollout=forked").rollout.options) == {"max_rows", "cache_gb"}


@pytest.mark.parametrize("engine", ENGINES)
def test_each_token_comes_with_the_entropy_of_the_whole_tempered_distribution(load_tiny, engine):
    settings = "decoding.max_tokens=11", "decoding.temperature=0.7", "decoding.top_k=9", "decoding.stop=[a,b,c,de]"
    config, policy = load_tiny(*ENGINES[engine], "rollout.max_rows=13", *settings)
    for prompt, group in zip(PROMPTS, build_rollout(config, policy).sample(PROMPTS, 5, seed=0), strict=True):
        for completion in group:
            expected = torch.special.entr(stock_logprobs(policy, prompt, completion.tokens, 0.7).exp()).sum(-1)
            assert completion.entropies == pytest.approx(expected.tolist(), abs=1e-4)
