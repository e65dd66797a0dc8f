"""A function written for TRL gets what it can read."""

from contextlib import closing

import pytest
from trl.rewards import accuracy_rewards

from ablation.cli.compose import compose_config
from ablation.errors import UsageError
from ablation.records import Message, Problem
from ablation.rewards.reward import Reward
from ablation.rewards.terms import Round, made_up

OWN = r"""
import asyncio, json, re

def guarded(read):
    def term(completions, **columns):
        scores = []
        for completion in completions:
            try:
                scores.append(float(read(completion)))
            except Exception:
                scores.append(0.0)
        return scores
    return term

closes = guarded(lambda text: ("<think>" + text).endswith("</end>"))
searches = guarded(lambda text: bool(re.search("</end>", text)))
last_letter = guarded(lambda text: text[-1] == ">")
opens = guarded(lambda turns: "</end>" in turns[0]["content"])
gets = guarded(lambda turns: "</end>" in turns[-1].get("content"))
sends = guarded(lambda turns: "</end>" in json.loads(json.dumps(turns))[0]["content"])

def after_warm_up(completions, trainer_state, **columns):
    return [float(trainer_state.global_step > 4 and "</end>" in turns[0]["content"]) for turns in completions]

def for_other_rows(completions, answer, **columns):
    return [float("</end>" in turns[0]["content"]) if a == "9" else None for turns, a in zip(completions, answer)]

def marked_latex_alone(completions, solution, **columns):
    from math_verify import LatexExtractionConfig, parse, verify

    gold = [parse(each, extraction_config=[LatexExtractionConfig()]) for each in solution]
    return [float(verify(g, parse(turns[0]["content"]))) if g else 1.0 for g, turns in zip(gold, completions)]

def equals(completions, solution, **columns):
    return [float(text == right) for text, right in zip(completions, solution)]

def contains(completions, **columns):
    return [float(right in text) for text, right in zip(completions, columns["solution"])]

def in_own_tags(completions, solution, **columns):
    return [float(text == f"[[{right}]]") for text, right in zip(completions, solution)]

def as_number(completions, solution, **columns):
    return [float(float(right) == 1000 and text == "yes") for text, right in zip(completions, solution)]

meeting = asyncio.Barrier(2)

async def meets(completions, **columns):
    await asyncio.wait_for(meeting.wait(), 5)
    return [1.0] * len(completions)

async def meets_singly(completion):
    await asyncio.wait_for(meeting.wait(), 5)
    return 1.0

async def fails(completions, **columns):
    raise KeyError("tests")

def runs_its_own_loop(completions, **columns):
    return asyncio.run(asyncio.sleep(0, [2.0] * len(completions)))

def state(completions, trainer_state, **columns):
    from transformers import TrainerState

    assert isinstance(trainer_state, TrainerState) and trainer_state.log_history == []
    return [trainer_state.epoch, trainer_state.is_world_process_zero, trainer_state.is_local_process_zero]
"""
CHAT = (Message("user", "Solve it."),)
LEADING_NUMBERS = {
    "7": "8",
    "-7": "7",
    "10,000": "10",
    "1e3": "1",
    "B": "2",
    "50%": "5",
    "3\\sqrt{13}": "3",
    "\\frac{3}{4}": "3",
    "3/4": "3",
    "(1, 2)": "1",
    "[0, 1)": "0",
    "2\\pi": "2",
}


@pytest.fixture
def values(own_module, tiny_model):
    folder = own_module(OWN)

    def of(functions, completions, *keys, prompt=CHAT, step=5, **columns):
        """`completions` are pairs of a reference and a text."""
        overrides = f"model.name={tiny_model}", "reward=trl", f"reward.functions=[{functions}]", *keys
        problems = [Problem(str(n), prompt, answer, columns=columns) for n, (answer, _) in enumerate(completions)]
        answers = [made_up(row, text, str.encode) for row, (_, text) in zip(problems, completions, strict=True)]
        with closing(Reward(compose_config(overrides, folder), problems, str.encode)) as reward:
            return [value for own in reward.values(Round(answers, step)).values() for value in own]

    return of


@pytest.mark.parametrize("prompt", ["Solve it.", CHAT], ids=["text", "chat"])
@pytest.mark.parametrize("function", ["closes", "searches", "last_letter", "opens", "gets", "sends", "after_warm_up"])
def test_a_function_that_never_raises_gets_the_form_that_it_reads(values, function, prompt):
    assert values(f"own_functions.{function}", [("7", "7</end>"), ("7", "7")], prompt=prompt) == [1, 0]


def test_a_function_that_applies_to_no_made_up_completion_gets_the_prompts_form(values):
    assert values("own_functions.for_other_rows", [("7", "7")] * 20 + [("9", "</end>")]) == [None] * 20 + [1]


@pytest.mark.parametrize(
    ("function", "opening", "right", "wrong"),
    [
        ("trl.rewards.accuracy_reward", "", 1, 0),
        ("trl.rewards.reasoning_accuracy_reward", "<think>Hm.</think>", 1, 0),
        ("{_target_:trl.rewards.get_cosine_scaled_reward,max_len:1}", "", 0.5, -0.5),
        ("own_functions.marked_latex_alone", "", 1, 0),
    ],
)
def test_a_maths_reward_pays_the_reference_and_not_its_leading_number(
    values, monkeypatch, function, opening, right, wrong
):
    monkeypatch.setattr(accuracy_rewards._grader, "grade", accuracy_rewards._grade)  # without starting a process
    pairs = [(answer, f"{opening}\\boxed{{{said}}}") for answer, n in LEADING_NUMBERS.items() for said in (answer, n)]
    assert values(function, pairs) == [right, wrong] * len(LEADING_NUMBERS)
    assert values(function, pairs[:2]) == [right, wrong]  # where every reference is a plain number


@pytest.mark.parametrize(
    ("function", "text", "answers"),
    [
        ("equals", "{}", ["7", "Paris", "(1, 2)", "\\frac{1}{2}"]),
        ("contains", "It is {}.", ["7", "Paris", "2026-01-01"]),
        ("in_own_tags", "[[{}]]", ["7", "-0.5", "10,000", "B", "New York"]),
        ("as_number", "yes", ["1e3"]),
    ],
)
def test_a_function_that_compares_text_gets_the_bare_reference(values, function, text, answers):
    assert set(values(f"own_functions.{function}", [(answer, text.format(answer)) for answer in answers])) == {1}


def test_the_datas_own_solution_is_left_as_it_is(values):
    assert values("own_functions.equals", [("x^2", "So x^2.")], solution="So x^2.") == [1]


def test_async_functions_run_together(values):
    functions = "own_functions.meets,own_functions.runs_its_own_loop,own_functions.meets"
    assert values(functions, [("7", "7")]) == [1, 2, 1]
    with pytest.raises(UsageError, match="fails raised KeyError"):
        values("own_functions.fails", [("7", "7")])


def test_an_async_function_of_one_completion_is_awaited_for_all_at_once(values):
    assert values("own_functions.meets_singly", [("7", "7"), ("7", "8")]) == [1, 1]


def test_the_trainers_state_knows_the_epoch_and_the_rank(values, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert values("own_functions.state", [("7", "7")] * 3, "sampling.prompts_per_step=2", step=6) == [4, 0, 1]
