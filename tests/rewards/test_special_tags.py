"""What verifiers and rewards read of special tokens."""

from contextlib import closing

import pytest

from ablation.records import Completion, Problem
from ablation.rewards.grader import Grader

TAGS = ["<think>", "</think>", "<answer>", "</answer>", "<calc>", "</calc>", "<|begin_of_thought|>"]
MARKERS = ["<|im_start|>", "<|turn|>", "<pad>", "<|done|>"]
CHAT = "{% for m in messages %}<|turn|>{{ m.content }}<calc></calc>{% endfor %}<think>"
OWN = """
seen = []

def verifier(completion, answer):
    seen.append(completion)
    return True

def for_trl(completions, **kwargs):
    seen.extend(completions)
    return [0.0] * len(completions)
"""


@pytest.fixture
def policy(load_tiny):
    policy = load_tiny()[1]
    policy.tokenizer.add_tokens([*TAGS, *MARKERS], special_tokens=True)
    policy.tokenizer.chat_template = CHAT
    policy.causal_lm.generation_config.eos_token_id = policy.tokenizer.convert_tokens_to_ids(["<|done|>", "</answer>"])
    return policy


def written(policy, text):
    return tuple(policy.tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize(
    ("text", "read"),
    [
        *((f"5{tag}6", f"5{tag}6") for tag in TAGS),
        *((f"{marker}56{marker}", "56") for marker in [*MARKERS, "<s>", "</s>", "<unk>"]),
        ("56</think><answer>56</answer></s>", "56</think><answer>56</answer>"),
        ("56<pad>\n", "56\n"),
        ("a<s><pad>b", "a b"),
        ("12<|im_start|>345", "12; 345"),
        ("12,<s>345", "12,; 345"),
    ],
)
def test_tags_stay_and_markers_go(policy, text, read):
    assert policy.decode(written(policy, text)) == read


def graded(config, policy, answer, texts):
    completions = [Completion(written(policy, text), False) for text in texts]
    with closing(Grader(config, policy, [])) as grader:
        return grader.grade([Problem("", "", answer)], [(0,)], [completions])[0]


def test_two_numbers_are_never_read_as_one(tiny_config, policy):
    texts = "12345</s>", "12345\n", "12<pad>345", "12 <s>345", "12</think>345"
    assert graded(tiny_config("verifier=number"), policy, "12345", texts).scores == (1, 1, 0, 0, 0)


def test_a_verifier_a_function_for_trl_and_the_stored_text_have_the_tags(tiny_config, policy, tmp_path, monkeypatch):
    (tmp_path / "reads_tags.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    own = "verifier._target_=reads_tags.verifier", "reward=trl", "reward.functions=[reads_tags.for_trl]"
    text = "56</think><answer>56</answer>"
    group = graded(tiny_config("verifier=number", *own), policy, "56", [text])
    assert [*group.texts, *__import__("reads_tags").seen] == [text] * 3
