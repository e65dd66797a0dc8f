"""Faults that show only past some size. The small cases pass each, and the case at the run's size rejects it."""

from dataclasses import replace

import pytest
import torch

from ablation.config import Component, UpdateConfig
from ablation.gate.results import describe
from ablation.gate.run import check_option
from ablation.rollout.forked import ForkedRollout
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.training.dense import DenseUpdate
from ablation_kernels import Head


def picked(logits, targets):
    return logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]


def right(hidden, weight, targets, **head):
    return picked(Head(weight, **head).logits(hidden), targets)


def last_chunk_alone_reaches_the_head(rows):
    def kernel(hidden, weight, targets, **head):
        size = rows(weight)
        chunks = list(zip(hidden.split(size), targets.split(size), strict=True))
        heads = [weight.detach()] * (len(chunks) - 1) + [weight]
        return torch.cat([right(part, own, ids, **head) for (part, ids), own in zip(chunks, heads, strict=True)])

    return kernel


def ids_in_int16(hidden, weight, targets, **head):
    return right(hidden, weight, targets.short().long() % len(weight), **head)


def one_block_of_the_vocabulary(hidden, weight, targets, **head):
    logits = Head(weight, **head).logits(hidden)
    return logits.gather(1, targets[:, None])[:, 0] - logits[:, :32768].logsumexp(-1)


def one_block_of_features(hidden, weight, targets, **head):
    return right(hidden[:, :64], weight[:, :64], targets, **head)


def row_index_wraps(hidden, weight, targets, **head):
    return right(hidden[torch.arange(len(hidden)) % 8192], weight, targets, **head)


def whole_loss(positions=None, length=lambda count: count, statistics_of=None):
    def loss(logits, tokens, mask, rewards, ref_logps, group_size, beta):
        logps = picked(logits.float(), tokens)
        groups = rewards.view(-1, group_size)
        groups = groups - groups[:, :1]
        seen = groups[:, :statistics_of]
        advantages = ((groups - seen.mean(1, keepdim=True)) / (seen.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        terms = -(logps - logps.detach()).exp() * advantages
        if ref_logps is not None:
            gap = (ref_logps - logps).where(mask, 0)
            terms = terms + beta * (gap.expm1() - gap)
        return ((terms * mask)[:, :positions].sum(1) / length(mask.sum(1)).clamp(min=1)).mean()

    return loss


def update_that(edit):
    class Edited(DenseUpdate):
        def hidden(self, batch):
            return super().hidden(edit(batch))

    return Edited


def prompts_cut_to(length):
    return update_that(lambda batch: replace(batch, prompts=tuple(prompt[-length:] for prompt in batch.prompts)))


def inputs_in_15_bits(batch):
    return replace(batch, completions=tuple(tuple(token % 2**15 for token in row) for row in batch.completions))


class GradientStopsAfter128Tokens(DenseUpdate):
    def hidden(self, batch):
        hidden, positions = super().hidden(batch)[0], batch.loss.mask.nonzero()[:, 1:]
        return hidden.where(positions < 128, hidden.detach()), None


class AtMostEightMicroBatches(DenseUpdate):
    def micro_batches(self, batch, training):
        return super().micro_batches(batch, training)[: 8 if self.token_budget > 100 else None]


def engine_that(edit):
    class Edited(ForkedRollout):
        def sample(self, prompts, samples, seed):
            return edit(super().sample, list(prompts), samples, seed)

    return Edited


def engine_cuts_prompts_to(length):
    return engine_that(lambda sample, prompts, *rest: sample([prompt[-length:] for prompt in prompts], *rest))


def engine_stops_at_100_tokens(policy, decoding, seed):
    return ForkedRollout(policy, replace(decoding, max_tokens=min(100, decoding.max_tokens)), seed)


def later_prompts_get_the_first_answers(sample, prompts, samples, seed):
    return sample([prompts[index % 32] for index in range(len(prompts))], samples, seed)


def samples_past_16_are_copies(sample, prompts, samples, seed):
    return [(group * samples)[:samples] for group in sample(prompts, min(samples, 16), seed)]


HEAD, ROWS, TOKENS = "whole vocabulary and width", "longest rows", "many tokens"
LONG, PROMPT = "decoding.max_tokens=200", f"task.template='{'long ' * 60}{{problem}} ='"
FAULTS = {
    "head gradient overwritten in chunks of 2,048": (
        "kernel",
        last_chunk_alone_reaches_the_head(lambda _: 2048),
        TOKENS,
    ),
    "ids cast to int16": ("kernel", ids_in_int16, HEAD),
    "a row's first 16 positions": ("kernel", whole_loss(positions=16), ROWS),
    "update keeps a prompt's last 8": ("update", prompts_cut_to(8), HEAD),
    "engine keeps a prompt's last 8": ("rollout", engine_cuts_prompts_to(8), "whole prompts"),
    "one block of the vocabulary": ("kernel", one_block_of_the_vocabulary, HEAD),
    "one block of features": ("kernel", one_block_of_features, HEAD),
    "row index wraps at 8,192": ("kernel", row_index_wraps, TOKENS),
    "chunks of 2^22 logits": (
        "kernel",
        last_chunk_alone_reaches_the_head(lambda weight: 2**22 // len(weight)),
        "whole vocabulary in a micro-batch",
    ),
    "lengths in 8 bits": ("kernel", whole_loss(length=lambda count: count % 256), ROWS),
    "statistics of a group's first 8": ("kernel", whole_loss(statistics_of=8), ROWS, "sampling.group_size=16"),
    "update reads ids in 15 bits": ("update", update_that(inputs_in_15_bits), HEAD),
    "update keeps a prompt's last 256": ("update", prompts_cut_to(256), ROWS, PROMPT),
    "update's gradient stops after 128 tokens": ("update", GradientStopsAfter128Tokens, ROWS, LONG),
    "update drops its ninth micro-batch": ("update", AtMostEightMicroBatches, TOKENS),
    "engine keeps a prompt's last 256": ("rollout", engine_cuts_prompts_to(256), "whole prompts", PROMPT),
    "engine stops at 100 tokens": ("rollout", engine_stops_at_100_tokens, ROWS, LONG),
    "engine mixes up its 33rd prompt": ("rollout", engine_that(later_prompts_get_the_first_answers), TOKENS),
    "engine copies samples past 16": (
        "rollout",
        engine_that(samples_past_16_are_copies),
        TOKENS,
        "sampling.group_size=64",
    ),
}


@pytest.fixture(scope="module")
def wide_model(make_tiny_model, tmp_path_factory):
    from transformers import AutoTokenizer

    folder = make_tiny_model(vocab_size=33_000, hidden_size=72)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<{index}>" for index in range(33_000 - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def judge(tiny_config, wide_model, data, tmp_path, monkeypatch):
    def run(group, option, *overrides, wide=False):
        small = ["gate.precisions=[fp32]", "gate.capture=false", "sampling.prompts_per_step=4"]
        config = tiny_config(*small, *[f"model.name={wide_model}"] * wide, *overrides)
        splits = data
        if PROMPT in overrides:
            write_splits(prepare_splits(config), splits := tmp_path / "data")
        resolve = Component.resolve
        monkeypatch.setattr(Component, "resolve", lambda part: resolve(part) if part.target else option)
        planted = (UpdateConfig if group == "update" else Component)(target="", name="planted")
        return check_option(group, replace(config, **{group: planted}), splits, tmp_path)

    return run


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_past_some_size_is_rejected_there_alone(judge, fault):
    group, option, case, *overrides = FAULTS[fault]
    result = judge(group, option, *overrides, wide=case.startswith("whole vocabulary"))
    failed = {check.case for check in result.checks if not check.passed}
    assert case in failed
    assert failed <= {HEAD, ROWS, TOKENS, "whole vocabulary in a micro-batch", "whole prompts"}


@pytest.mark.parametrize(
    ("group", "option"),
    [("kernel", right), ("kernel", whole_loss()), ("update", DenseUpdate), ("rollout", ForkedRollout)],
)
def test_a_right_option_passes_and_states_the_sizes_reached(judge, group, option):
    result = judge(
        group,
        option,
        "decoding.max_tokens=70",
        "sampling.prompts_per_step=1",
        "update.token_budget=64",
        PROMPT,
        wide=True,
    )
    assert [check for check in result.checks if not check.passed] == []
    sizes = result.sizes
    assert (sizes["vocabulary"], sizes["width"]) == (33_000, 72)
    assert sizes["completion_tokens"] >= 70 and sizes["batch_tokens"] > 8192
    assert group == "kernel" or sizes["prompt_tokens"] > 300
    assert "a vocabulary of 33,000, a width of 72" in describe("it", result)


def test_a_larger_micro_batch_is_outgrown_too(judge):
    result = judge("kernel", right, "decoding.max_tokens=600", "update.token_budget=2000")
    assert result.sizes["batch_tokens"] > 8 * 2000


def test_what_was_not_reached_is_said(judge, data, tiny_config, tmp_path):
    assert "gate.run_sizes=false" in judge("kernel", ids_in_int16, "gate.run_sizes=false").notes[0]
    absent = judge("kernel", ids_in_int16, f"model.name={tmp_path / 'absent'}")
    assert not absent.passed and any("stand-in" in note for note in absent.notes)


def test_an_engine_that_serves_one_model_is_judged_on_that_one(judge, tiny_model):
    def one_model(policy, decoding, seed):
        assert policy.model.name_or_path == str(tiny_model)
        return ForkedRollout(policy, decoding, seed)

    result = judge("rollout", one_model)
    assert result.passed and "were not checked" in result.notes[0]


def test_a_trainer_that_cuts_long_rows_is_rejected(tiny_config, data, tmp_path, monkeypatch):
    from ablation.training.trl_arm.stock import TimedGRPOTrainer

    generate = TimedGRPOTrainer._generate_single_turn

    def cutting(trainer, *arguments):
        rows, *rest = generate(trainer, *arguments)
        return [row[:100] for row in rows], *rest

    monkeypatch.setattr(TimedGRPOTrainer, "_generate_single_turn", cutting)
    result = check_option("trainer", tiny_config("trainer=trl", LONG), data, tmp_path)
    assert {check.case for check in result.checks if not check.passed} == {ROWS}
