import json
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from ablation.cli.compose import compose_config
from ablation.errors import UsageError
from ablation.model.policy import load_policy
from ablation.records import Completion, Message, Problem
from ablation.rewards.grader import Grader
from ablation.sampling.curriculum import PassRates
from ablation.study.evaluate import evaluate
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.tasks.store import read_train

PROBLEM = Problem("train-0", "min(7, 9) =", "7", source="sums.csv, row 2", columns={"hint": "h", "tests": [1]})
TEXTS = ("7\n", "9\n", "no\n", "777777")  # right, wrong, without an answer, cut off
OWN = """
import math

def everything(prompt, completion, length, truncated, outcome, answer, hint, scale=1):
    return scale * (length + 10 * truncated + 100 * (outcome == "right") + 1000 * (hint + answer == "h7"))

def plain_text(prompts, completions, tests, log_metric, trainer_state, **kwargs):
    log_metric("step", trainer_state.global_step)
    return [len(text.strip()) + test.pop() for text, test in zip(completions, tests)]

def contains(completions, answer, **kwargs):
    return [float(right in text) for text, right in zip(completions, answer)]

def length(completions, **kwargs):
    return [len(text) for text in completions]

def equals(completions, **kwargs):
    return [float(text != "no\\n") for text in completions]

def sevens(completions, **kwargs):
    return [text.count("7") for text in completions]

def forgiving(completions, **kwargs):
    return [len(turns[-1]["content"]) if len(turns) == 1 else 0 for turns in completions]

def only_later(completions, trainer_state, **kwargs):
    return [len(turns[0]["content"]) if turns and trainer_state.global_step else None for turns in completions]

def counts_turns(prompts, completions, **kwargs):
    return [len(prompt[0]["role"]) + len(turns) for prompt, turns in zip(prompts, completions)]

async def waits(completions, **kwargs):
    return [None, 1, 3, None][: len(completions)]

class Counted:
    def __init__(self, letter):
        self.letter = letter

    def __call__(self, completion):
        return completion.count(self.letter)

def too_few(completions, **kwargs):
    return [1.0]

def not_a_list(completions, **kwargs):
    return 1.0

def nan(completions, **kwargs):
    return [math.nan] * len(completions)

def text(completion):
    return "1"

def wants(completions, missing):
    return []

def nan_later(completion):
    return math.nan if completion.startswith("no") else 0

def passes(completion, tests, strip=True):
    return (completion.strip() if strip else completion) in tests
"""


@pytest.fixture
def compose(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "own_rewards.py").write_text(OWN)
    for group, option in {
        "reward": "own_rewards.Counted\nletter: '7'\nweight: 0.5",
        "verifier": "own_rewards.passes",
    }.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "own.yaml").write_text(f"_target_: {option}\n")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "own_rewards", raising=False)
    return lambda *overrides: compose_config([f"model.name={tiny_model}", "eval.items=8", *overrides], str(tmp_path))


@pytest.fixture
def grade(compose):
    def run(*overrides, problem=PROBLEM, texts=TEXTS, step=0):
        config = compose(*overrides)
        policy = load_policy(config.model, config.runtime)
        encoded = [tuple(policy.tokenizer.encode(text, add_special_tokens=False)) for text in texts]
        rows = [Completion(tokens, not text.endswith("\n")) for tokens, text in zip(encoded, texts, strict=True)]
        with closing(Grader(config, policy, [problem])) as grader:
            return grader.grade([problem], [(0,)], [rows], step)[0]

    return run


@pytest.mark.parametrize(
    ("overrides", "rewards"),
    [
        ("reward=correct", (1, 0, 0, 0)),
        ("reward=format", (1.1, 0.1, 0, 0)),
        ("reward=format reward.format_pattern=o reward.correct=2", (2, 0, 0.1, 0)),
        ("reward=overlong reward.overlong_share=0.7", (1, 0, -0.25, -1)),
        ("reward=own", (1.5, 0, 0, 3)),
        ("reward.functions=[{_target_:own_rewards.everything,scale:2}] reward.weights=[0.5]", (1103, 1002, 1003, 1016)),
        ("reward=trl reward.functions=[own_rewards.waits]", (2, 1, 3, 2)),
    ],
)
def test_terms_are_weighted_and_leave_the_outcomes_alone(grade, overrides, rewards):
    group = grade(*overrides.split())
    assert group.rewards == pytest.approx(rewards)
    assert group.outcomes == ("right", "wrong", "no_answer", "truncated") and group.passes == 1


@pytest.mark.parametrize("prompt", [PROBLEM.prompt, (Message("user", PROBLEM.prompt),)])
def test_functions_for_trl_run_unchanged_on_text_and_on_messages(grade, prompt):
    overlong = "{_target_:trl.rewards.get_soft_overlong_punishment,max_completion_len:6,soft_punish_cache:4}"
    functions = f"reward.functions=[trl.rewards.think_format_reward,{overlong},own_rewards.plain_text]"
    group = grade("reward=trl", functions, "objective.minibatches=2", problem=replace(PROBLEM, prompt=prompt), step=3)
    assert group.terms == {
        "think_format_reward": (0, 0, 0, 0),
        "get_soft_overlong_punishment": (0, 0, -0.25, -1),
        "plain_text": (2, 2, 3, 7),
    }
    assert group.logged == {"step": 6} and PROBLEM.columns["tests"] == [1]


@pytest.mark.parametrize(
    ("function", "form", "rewards"),
    [
        ("contains", "null", (1, 0, 0, 1)),
        ("length", "null", (2, 2, 3, 6)),
        ("equals", "null", (1, 1, 0, 1)),
        ("sevens", "null", (1, 0, 0, 6)),
        ("forgiving", "null", (2, 2, 3, 6)),
        ("only_later", "null", (2, 2, 3, 6)),
        ("counts_turns", "null", (5, 5, 5, 5)),
        ("length", "true", (1, 1, 1, 1)),
    ],
)
def test_a_function_that_would_misread_messages_without_an_error_gets_text(grade, function, form, rewards):
    chat = replace(PROBLEM, prompt=(Message("user", PROBLEM.prompt),))
    overrides = "reward=trl", f"reward.functions=[own_rewards.{function}]", f"reward.as_messages={form}"
    assert grade(*overrides, problem=chat, step=1).rewards == rewards


def test_the_random_control_ignores_the_completion_and_repeats(grade):
    first, again, later = (grade("reward=random", texts=TEXTS * 200, step=step).rewards for step in (0, 0, 1))
    assert first == again != later
    assert [sum(first[kind::4]) / 200 for kind in range(4)] == pytest.approx([0.5] * 4, abs=0.12)


def test_the_curriculum_follows_the_verifier_whatever_the_reward(grade):
    def belief(group):
        rates = PassRates([PROBLEM], half_life=20)
        rates.observe([group])
        return rates.state()

    assert belief(grade()) == belief(grade("reward.format=1")) != belief(grade(texts=["7\n"] * 4))


def test_success_is_the_same_under_every_reward(compose, tmp_path):
    easy = "verifier=exact", "decoding.max_tokens=2", "decoding.stop=[a,b,c,d,e,f,g,h,i,j,k,l,m]", "eval.samples=32"
    write_splits(prepare_splits(config := compose(*easy)), tmp_path)
    policy = load_policy(config.model, config.runtime)
    rewards = ["correct", "format", "overlong", "random", "own"]
    found = [evaluate(compose(*easy, f"reward={name}"), policy, tmp_path, "held_out") for name in rewards]
    assert all((each.items, each.outcomes) == (found[0].items, found[0].outcomes) for each in found)
    assert found[0].outcomes["wrong"]  # which a reward for the format would have paid


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("own_rewards.too_few", "returned 1 value.s. for 4 completions"),
        ("own_rewards.not_a_list", "returned a float for 4 completions"),
        ("own_rewards.nan", r"returned nan for the completion '7\\n' of sums.csv, row 2"),
        ("own_rewards.text", "Make it return a finite number"),
        ("own_rewards.wants", "'missing'.*It is offered answer, completion_ids, completions, hint"),
        ("own_rewards.nan_later", "returned nan for the completion 'no"),
        ("trl.rewards.get_soft_overlong_punishment", "write its entry as {_target_:"),
        ("own_rewards.absent", "Cannot import"),
    ],
)
def test_a_faulty_function_gets_one_clear_message(grade, function, message):
    with pytest.raises(UsageError, match=message):
        grade(f"reward.functions=[{function}]")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("reward.functions=[a.b] reward.weights=[1,2]", "Give one for each"),
        ("reward.functions=[bare]", "written module.name"),
        ("reward.correct=0", "nothing could be learned"),
        ("reward.format=nan", "must be finite"),
        ("reward.format_pattern='('", "not a regular expression"),
        ("+reward.formt=1", "no key 'reward.formt'"),
    ],
)
def test_bad_settings_are_refused(compose, overrides, message):
    with pytest.raises(UsageError, match=message):
        compose(*overrides.split())


def test_a_data_set_with_tests_and_no_answer_works_with_an_own_verifier(compose, grade, tmp_path):
    rows = [{"prompt": f"task {n}", "tests": ["9"], "Level": n % 2} for n in range(30)]
    rows[0] |= {"strip": True}
    (tmp_path / "code.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = "task=file", f"task.train={tmp_path / 'code.jsonl'}"
    write_splits(prepare_splits(compose(*task, "verifier=own")), tmp_path)
    problem = next(each for each in read_train(tmp_path) if each.source[-2:] != " 1")
    assert problem.columns.keys() == {"tests", "Level", "strip"} and problem.columns["strip"] is None
    assert grade("verifier=own", problem=problem).outcomes == ("wrong", "right", "wrong", "truncated")
    with pytest.raises(UsageError, match="has no answer column"):
        prepare_splits(compose(*task))
    with pytest.raises(UsageError, match="takes `tests`, and the train split has no such column"):
        prepare_splits(compose("verifier=own"))
