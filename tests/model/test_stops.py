"""The stop rule against decoded text, on each kind of tokenizer."""

from random import Random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ablation.config import DecodingConfig
from ablation.errors import UsageError
from ablation.model.policy import Policy
from ablation.study.budget.estimates import usual_length

STOPS = ["</answer>", "aab", "abab", "\n\n", "\n", " ", " a", "b a", "é", "答案。", "a答", "<tag>b"]
FRAGMENTS = [*STOPS, "</", "answer", "ans", ">", ".", "a", "b", "ab", "答", "案", "筕", "è"]


def byte_level():
    words, random = Tokenizer(models.BPE()), Random(0)
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=words.pre_tokenizer.alphabet(), show_progress=False)
    words.train_from_iterator(["".join(random.choices(FRAGMENTS, k=6)) for _ in range(200)], trainer)
    return words, lambda text: words.pre_tokenizer.pre_tokenize_str(text)[0][0]


def sentencepiece():
    pieces = [*"▁ab<>/.nswer答", "▁a", "▁b", "b▁", "▁</", ".</", "ans", "wer", "answer", "ab", "aab"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    words = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    words.decoder = decoders.Sequence(list(steps))
    return words, lambda text: text.replace(" ", "▁")


def any_tokenisation(name, vocabulary, random):
    tokens = []
    while name:
        fitting = [name[:length] for length in range(1, len(name) + 1) if name[:length] in vocabulary]
        piece = random.choice(fitting or [name[0]])
        tokens += [vocabulary[piece]] if fitting else [vocabulary[f"<0x{byte:02X}>"] for byte in piece.encode()]
        name = name[len(piece) :]
    return tokens


def policy_of(tokenizer):
    architecture = SimpleNamespace(vocab_size=len(tokenizer) + 3)
    model = SimpleNamespace(config=SimpleNamespace(get_text_config=lambda: architecture), generation_config=None)
    return Policy(SimpleNamespace(eval=lambda: model, **vars(model)), tokenizer)


@pytest.mark.parametrize("kind", [byte_level, sentencepiece])
def test_a_completion_ends_at_the_first_token_with_which_its_text_holds_a_stop(kind):
    (words, named), random = kind(), Random(0)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.add_tokens(["<tag>"], special_tokens=True)
    policy, vocabulary, spanning = policy_of(tokenizer), tokenizer.get_vocab(), set()
    for stops in [*((stop,) for stop in STOPS), *(tuple(random.sample(STOPS, 3)) for _ in range(12))]:
        rule = policy.stop_rule(DecodingConfig(stop=stops))
        for _ in range(100):
            text = "".join(random.choices([*FRAGMENTS, *stops], k=5))
            tokens = any_tokenisation(named(text), vocabulary, random)
            if random.random() < 0.3 and kind is byte_level:  # a broken character, or an id that writes nothing
                tokens.insert(random.randrange(len(tokens)), random.choice([random.randrange(256), len(tokenizer)]))
            texts = tokenizer.batch_decode([tokens[: index + 1] for index in range(len(tokens))])
            expected = next((n for n, text in enumerate(texts, 1) if any(stop in text for stop in stops)), None)
            assert rule.length(tokens) == expected, (stops, tokenizer.convert_ids_to_tokens(tokens))
            assert rule.has_stopped(tokens[:expected]) == bool(expected)
            if expected and tokens[expected - 1] not in rule.tokens:
                spanning.add(stops)
    assert spanning >= {(stop,) for stop in STOPS if len(stop.encode()) > 1}


def test_stops_of_one_byte_need_no_table(load_tiny):
    config, policy = load_tiny()
    rule = policy.stop_rule(config.decoding)
    assert rule.transitions is None and rule.tokens == policy.stop_tokens(config.decoding)


@pytest.mark.parametrize("stop", ["?", "ab?"])
def test_a_stop_that_the_model_cannot_write_is_refused(load_tiny, stop):
    with pytest.raises(UsageError, match="cannot write"):
        load_tiny()[1].stop_tokens(DecodingConfig(stop=(stop,)))


def test_only_a_stop_that_comes_soon_shortens_the_estimate():
    lengths = [usual_length(DecodingConfig(stop=stop)) for stop in [("\n",), ("\n\n",), ("</answer>",), ()]]
    assert lengths[0] == lengths[1] < lengths[2] == lengths[3]
