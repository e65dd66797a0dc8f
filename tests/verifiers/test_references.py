import pytest

from ablation_verifiers import ChoiceVerifier, CountdownVerifier, ExactVerifier, MathVerifier, NumberVerifier, verify

patient = MathVerifier(seconds=10)


@pytest.mark.parametrize(
    ("verifier", "completion", "answers"),
    [
        (patient, "-4", ["4", "-4"]),
        (NumberVerifier(), "-4", ("4", "-4")),
        (ExactVerifier(), "NYC", ["New York", "NYC"]),
        (ChoiceVerifier(), "B", ["A", "B"]),
        (CountdownVerifier(), "2 * 3", ["5 from 2, 3", "6 from 2, 3"]),
    ],
)
def test_any_accepted_answer_is_right(verifier, completion, answers):
    assert verifier(completion=completion, answer=answers).correct
    assert verifier(completion=completion, answer=answers[:1]).outcome == "wrong"
    assert verifier(completion=completion, answer=[]).outcome == "error"


def test_a_list_is_not_an_interval_and_accepts_no_hedge():
    assert verify(completion="5", answer=[2, 5]).correct
    assert not patient(completion="5", answer="[2, 5]").correct
    assert patient(completion="Answer: [2, 5]", answer="[2, 5]").correct
    assert not patient(completion="Answer: 2 or 5", answer=["2", "5"]).correct


def test_an_unreadable_accepted_answer_is_never_a_silent_zero():
    assert verify(completion="5", answer=["2", "???"]).outcome == "error"


@pytest.mark.parametrize(
    ("solution", "reference"),
    [
        ("Answer: 4 is a first guess.\n#### 18", "18"),
        ("#### 18\nAnswer: 4", "18"),
        ("Answer: 4\nSo $\\boxed{18}$ or 4.", "18"),
        (r"<think>\boxed{4}</think><answer>18</answer>", "18"),
        (r"<think>\boxed{4}</think><answer>It is \boxed{18}.</answer>", "18"),
        ("<think>4</think><answer>She has 18 eggs.</answer>", "18"),
        (r"<think>\boxed{4}</think>The answer is 18.", "18"),
        ("<think>4</think>\n18", "18"),
        (r"<think>\boxed{18}</think>", "18"),
        ("Add 4 to get it.\nAnswer: 18", "18"),
    ],
)
def test_a_worked_solution_is_read_as_its_answer(solution, reference):
    assert patient.read_reference(solution) == reference


@pytest.mark.parametrize(
    "answer",
    ["17", "17 (marbles)", "17 marbles", "1.2 million", "2 xyz", "25%", r"5 \text{ or more}", "C", "even", "4:30 pm"],
)
def test_a_reference_that_works_passes_its_check(answer):
    patient.check_reference(patient.read_reference(answer))


@pytest.mark.parametrize("answer", ["17 {marbles}", "17, marbles", "17 (red) marbles", "17 ea marbles"])
def test_a_reference_that_rejects_its_own_value_is_refused(answer):
    assert not patient(completion=r"\boxed{17}", answer=answer).correct
    with pytest.raises(ValueError, match=r"does not accept its own value '17'.*leave only"):
        patient.check_reference(answer)


def test_the_check_catches_a_verifier_that_stops_reading_units(monkeypatch):
    monkeypatch.setattr("ablation_verifiers.notation.without_bracketed_unit", lambda text: text)
    with pytest.raises(ValueError, match="its own value '19'"):
        patient.check_reference("19 (planted)")


@pytest.mark.parametrize(
    ("verifier", "good", "bad"),
    [
        (NumberVerifier(), "17 (marbles)", "x + 1"),
        (ExactVerifier(), "The answer is blowing in the wind", r"\text{ }"),
        (ChoiceVerifier(), "C", "3"),
        (CountdownVerifier(), "24 from 3, 8", "24 from " + ", ".join(["1000"] * 50)),
    ],
)
def test_every_verifier_checks_its_references(verifier, good, bad):
    verifier.check_reference(verifier.read_reference(good))
    with pytest.raises(ValueError, match=":"):
        verifier.check_reference(bad)
