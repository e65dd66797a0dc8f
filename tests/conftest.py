import gc
import logging
import os
import random
import shutil
import string
import tarfile
from functools import cache
from pathlib import Path

# Before torch loads: test processes share cores, and threads that compete for them are many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

from .command import ablate, held, wait_for  # noqa: F401
from .composing import remember_compositions  # noqa: F401

# With torch and transformers loaded, each sweep of the collector is slow, and Hydra provokes many.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**SHAPE, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": {**GROUPED, "tie_word_embeddings": True},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gpt_neox": SHAPE,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "gemma2": {**GROUPED, "sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
}


def tiny_tokenizer():
    """One token a character. The pad token is EOS, and encoding adds a BOS."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    symbols = ["<s>", "</s>", "<unk>", *string.digits, *"\n (),=+-*/", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = Tokenizer(models.WordLevel({symbol: index for index, symbol in enumerate(symbols)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        chat_template="<s>{% for m in messages %}{{ m.role }} {{ m.content }}\n{% endfor %}assistant ",
    )


def pytest_addoption(parser):
    parser.addoption("--fail-skips", action="store_true", help="a test that cannot run here fails")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return failed_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return failed_if_skipped((yield), collector.config)


def failed_if_skipped(report, config):
    if report.skipped and config.getoption("--fail-skips"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[-1]} (--fail-skips)"
    return report


def pytest_collection_modifyitems(items):
    """Slow tests come first, so that workers end together. The pretend GPU changes its process, so it comes last."""
    items.sort(key=lambda item: (item.path.parent.name == "pretend_gpu", not item.get_closest_marker("system")))


def pytest_runtest_setup():
    """TRL's trainer sweeps all objects at each start, which takes 0.3 s unless the libraries' are set aside."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def blank_figures(monkeypatch):
    """Figures are built and not rendered, which is most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def caplog(caplog):
    """Hydra silences the loggers of the process that it runs in, and an earlier test may have run it in this one."""
    for name in logging.root.manager.loggerDict.copy():
        if name.startswith("ablation"):
            logging.getLogger(name).disabled = False
    caplog.set_level(logging.WARNING)
    return caplog


@pytest.fixture(scope="session")
def make_tiny_model(tmp_path_factory):
    """Saves a small random model of an architecture, and returns its folder."""
    folders = {}

    def make(architecture="llama", **changes):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        key = repr((architecture, changes))
        if key not in folders:
            tokenizer = tiny_tokenizer()
            common = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
            common |= {"max_position_embeddings": 2048, "initializer_range": 0.2}
            config = AutoConfig.for_model(architecture, **common | ARCHITECTURES.get(architecture, {}) | changes)
            torch.manual_seed(0)
            folders[key] = tmp_path_factory.mktemp(architecture)
            AutoModelForCausalLM.from_config(config).save_pretrained(folders[key])
            tokenizer.save_pretrained(folders[key])
        return folders[key]

    return make


@pytest.fixture(scope="session")
def first_example(tmp_path_factory):
    """A study of 55 runs, with the tables and verdicts that the first release wrote. Do not write to it."""
    folder = tmp_path_factory.mktemp("first_example")
    with tarfile.open(Path(__file__).parent / "study" / "stored" / "first_example.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def tiny_model(make_tiny_model):
    return make_tiny_model()


@pytest.fixture(scope="session")
def tiny_config(tiny_model):
    """Composes a `RunConfig` for the tiny model from overrides."""
    from ablation.cli.compose import compose_config

    return lambda *overrides: compose_config([f"model.name={tiny_model}", "eval.items=8", *overrides])


@pytest.fixture(scope="session")
def make_groups():
    """Groups of random tokens for the tiny models. Prompts share a template, and completions often share a start."""
    from ablation.records import Completion, Group, Problem

    def make(rewards, *, seed=0, prompt_tokens=9, max_tokens=7):
        rng = random.Random(seed)
        groups = []
        for index, group_rewards in enumerate(rewards):
            prompt = (0, 5, 6, *rng.choices(range(3, 40), k=rng.randint(1, prompt_tokens)))
            lengths = [1, max_tokens, *(rng.randint(1, max_tokens) for _ in group_rewards[2:])]
            completions = tuple(Completion(tuple(rng.choices((7, 8, 9), k=n)), n == max_tokens) for n in lengths)
            groups.append(Group(Problem(str(index), "", "0"), prompt, completions, tuple(group_rewards)))
        return groups

    return make


@pytest.fixture(scope="session")
def load_tiny(tiny_config):
    """Overrides -> their config, and a fresh policy of it."""
    from ablation.model.policy import load_policy

    def load(*overrides):
        config = tiny_config(*overrides)
        return config, load_policy(config.model, config.runtime, config.seed)

    return load


@pytest.fixture(scope="session")
def make_tagged_model(make_tiny_model, tmp_path_factory):
    """A tiny model that often writes `</answer>`, in many ways. The other tags are special tokens."""

    @cache
    def make(special_stop=False, **changes):
        from tokenizers import Tokenizer, decoders, models
        from transformers import PreTrainedTokenizerFast

        pieces = ["<s>", "</s>", "<unk>", "</", ".</", "answer", "ans", "wer", ">", ">\n", "</answer", "answer>"]
        pieces += ["</ans", "wer>\n", "5", "6"]
        words = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 2))
        words.decoder = decoders.Fuse()
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=words, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
        )
        tokenizer.add_tokens(["</think>", "<answer>", *["</answer>"] * special_stop], special_tokens=True)
        folder = tmp_path_factory.mktemp("tagged")
        model = make_tiny_model(**{"vocab_size": len(tokenizer), "initializer_range": 0.1} | changes)
        shutil.copytree(model, folder, ignore=shutil.ignore_patterns("tokenizer*", "chat*"), dirs_exist_ok=True)
        tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def check_stops():
    """Holds completions of a tagged model to the plain rule, and returns those that ended on several tokens."""

    def check(policy, completions, limit, stop="</answer>"):
        def ends(tokens):
            return tokens[-1] == policy.tokenizer.eos_token_id or stop in policy.tokenizer.decode(list(tokens))

        for completion in completions:
            tokens = completion.tokens
            assert not any(ends(tokens[:length]) for length in range(1, len(tokens))), completion
            assert completion.truncated != ends(tokens), completion
            assert len(tokens) == limit or not completion.truncated, completion
        return [row for row in completions if not row.truncated and not ends(row.tokens[-1:])]

    return check
