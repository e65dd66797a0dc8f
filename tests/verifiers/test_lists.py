"""Answers of several parts. The cases are model-written and model-labelled."""

import pytest

from ablation_verifiers import ChoiceVerifier, MathVerifier

patient = MathVerifier(seconds=10)
FORMS = [r"\boxed{%s}", "<answer>%s</answer>", "Work on 3 parts.\nAnswer: %s.", "%s", "So the answer is %s (checked)."]

# A reference, what is right for it, and what is not.
LISTS = [
    (
        "[true, true, false]",
        ["[true, true, false]", "True, True, False", r"[\text{True}, \text{True}, \text{False}]", "true true false"],
        ["true", "false", "true, false", "false, true, true", "[eurt, true, false]", "true, true, false, true"],
    ),
    ("[yes, no, yes]", ["Yes, no and yes", "(yes, no, yes)"], ["yes", "yes, yes, no", "yes, on, yes", "yes or no"]),
    ("yes, yes, no", ["[yes, yes, no]"], ["no, yes, yes", "yes, no"]),
    ("[red, blue]", ["red, blue", '["Red", "Blue"]'], ["blue, red", "der, lube", "red", "red, blue or blue, red"]),
    ('["New York City", "Rome"]', ["New York City, Rome"], ["Rome, New York City", "New York, Rome"]),
    ("[on, off, 2]", ["on, off, 2.0"], ["no, off, 2", "on, off, 3"]),
    ("[true]", ["true", "[True]"], ["true, true", "false"]),
    ("[T, F, T]", ["T, F, T"], ["T, F", "T, T, F"]),
    ("[C, A, B]", ["C, A, B"], ["A, B, C"]),
    (r"\{red, blue\}", ["blue, red"], ["der, blue"]),
    ("[1, 1, 2]", ["1, 1, 2", "1 1 2", "[1, 1, 2^1]"], ["1, 2", "1, 2, 1", "4"]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), LISTS, ids=[case[0] for case in LISTS])
def test_a_list_is_one_answer_in_its_order(answer, right, wrong):
    assert patient.read_reference(answer) == answer
    patient.check_reference(answer)
    completions = [form % given for given in right + wrong for form in FORMS]
    accepted = [completion for completion in completions if patient(completion=completion, answer=answer)]
    assert accepted == completions[: len(right) * len(FORMS)]


@pytest.mark.parametrize(
    "completion",
    [
        "<answer>\ntrue\ntrue\nfalse\n</answer>",
        "24 is even.\nSo the values are true, true, false.",
        "Result: true, true, false",
        "Checking each gives true, true, false.",
        "```\n[true, true, false]\n```",
    ],
)
def test_a_list_may_fill_lines_or_end_a_sentence(completion):
    assert patient(completion=completion, answer="[true, true, false]").correct
    assert not patient(completion=completion, answer=["[true]", "[false]", "[true, true]", "[true, false]"]).correct


@pytest.mark.parametrize(
    ("given", "answer"), [(r"[\pi, 4]", "[pi, 4]"), ("(x y, y z)", "(xy, yz)"), ("[2, 2+3]", "[2, 5]")]
)
def test_intervals_and_points_are_still_maths(given, answer):
    assert patient(completion=rf"\boxed{{{given}}}", answer=answer).correct


SELECTS = ["A, D", "D, A", "A and D", "(A)(D)", "AD", "[A, D]", r"\text{(A), (D)}", "Options A and D", "A D", "a, d"]
SELECTS_OTHERS = ["A", "A, B, D", "A or D", "ABD", "A/D", "A, D or B", "A, D and maybe B", "not A, D", "A, A, D"]


@pytest.mark.parametrize("verifier", [patient, ChoiceVerifier()], ids=["math", "choice"])
@pytest.mark.parametrize("answer", ["A, D", "[A, D]", "D, A"])
def test_several_letters_mean_all_of_them(verifier, answer):
    reference = verifier.read_reference(answer)
    verifier.check_reference(reference)
    completions = [form % given for given in SELECTS + SELECTS_OTHERS for form in FORMS]
    accepted = [completion for completion in completions if verifier(completion=completion, answer=reference)]
    assert accepted == completions[: len(SELECTS) * len(FORMS)]


@pytest.mark.parametrize(
    ("completion", "is_right"),
    [
        (r"\boxed{A} and \boxed{D}", True),
        ("Answer: A and D, because B is odd.", True),
        ("Answer: (A) 16, (D) 24", True),
        ("<answer>\nA\nD\n</answer>", True),
        ("B is odd.\nThe correct options are A and D.", True),
        ("A and D are correct.", True),
        ("答案\uff1aA\u3001D", True),
        (r"\boxed{A} or \boxed{D}", False),
        ("<answer>A</answer> or <answer>D</answer>", False),
        ("Answer: A, D. Also B.", False),
        ("Answer: A, D (or B)", False),
        ("Answer: A, D, B is correct", False),
        ("Answer: (A) 16 or (D) 24", False),
        ("Answer: (A) 16, (D) 24 and B", False),
        ("<answer>\nA, D\nB\n</answer>", False),
        ("The wrong options are A and D.", False),
        ("A and D are wrong.", False),
        ("(A) 16 (D) 24", False),
    ],
)
def test_a_selection_among_other_words(completion, is_right):
    assert [bool(judge(completion=completion, answer="A, D")) for judge in (patient, ChoiceVerifier())] == [
        is_right
    ] * 2


SEQUENCES = [
    ("2 7 0 4", ["2 7 0 4", "2, 7, 0, 4", r"2\ 7\ 0\ 4", "[2,7,0,4]"], ["4 0 7 2", "13", "0", "4", "2 7 0", "2704"]),
    ("0 1 1 0", ["0 1 1 0"], ["0 1", "1 0 0 1", "2", "0 1 1 0 0", "0 1 1 0 or 1 0 0 1"]),
    ("5 -3", ["5 -3", "5, \N{MINUS SIGN}3"], ["2", "-3 5", "5 3", "-15"]),
    ("-12 7 130 0.5", ["-12 7 130 1/2"], ["7 -12 130 0.5", "125.5"]),
    ("1,000 25", ["1000, 25", "1,000 25"], ["1025", "25 1000"]),
    ("[3 1 2]", ["3 1 2", "[3, 1, 2]"], ["1 2 3", "6"]),
    ("120 450 300", ["120 450 300", "120, 450, 300", "120450300"], ["300 450 120", "870", "120 450"]),
    ("1 250", ["1250", "1 250"], ["251", "1, 250"]),
    ("2 1/2", ["2.5"], ["2, 1/2", "1"]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), SEQUENCES, ids=[case[0] for case in SEQUENCES])
def test_spaced_numbers_are_a_sequence_unless_they_spell_one_number(answer, right, wrong):
    patient.check_reference(patient.read_reference(answer))
    completions = [form % given for given in right + wrong for form in FORMS]
    accepted = [completion for completion in completions if patient(completion=completion, answer=answer)]
    assert accepted == completions[: len(right) * len(FORMS)]


@pytest.mark.parametrize("given", ["6 7", "(6 7)", r"\frac{6 7}{1}", r"6\quad 7", "0 + 6 7"])
def test_spaced_numbers_are_neither_a_sum_nor_a_product(given):
    assert not patient(completion=rf"\boxed{{{given}}}", answer=["13", "42", "x = 13", r"\sqrt{169}"]).correct


@pytest.mark.parametrize(("given", "answer"), [(r"\log_2 8", "3"), (r"\frac 1 2 x", "x/2"), ("2", "5 - 3")])
def test_a_formula_with_spaces_is_no_sequence(given, answer):
    assert patient(completion=rf"\boxed{{{given}}}", answer=answer).correct
