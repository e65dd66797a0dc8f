"""The cases are model-written and model-labelled."""

import pytest

from ablation_verifiers import ChoiceVerifier, MathVerifier

VERIFIERS = [MathVerifier(seconds=10), ChoiceVerifier()]
CHOOSES_C = [
    "C",
    " C.\n",
    "(C)",
    "C) 18",
    "C. Paris",
    "**C**",
    "Option C",
    "C\n\nOption A is too small.",
    "A is too small, and B is odd.\nC",
    r"\boxed{C}",
    r"\boxed{\text{(C)}}",
    r"\boxed{\textbf{(C)}\ 18}",
    r"\boxed{\text{C. Paris}}",
    r"\boxed{\text{Option C}}",
    "<think>B?</think><answer>c</answer>",
    "<answer>The correct answer is C.</answer>",
    "<answer>I choose C</answer>",
    "<answer>C</answer> A was close.",
    "Answer: $C$",
    "Answer: [C]",
    "Answer: C: 18",
    "Answer: C - Paris",
    "Answer: C (18 apples)",
    "**Answer:** **C) 18**",
    "Answer:\n\nC) 18\n\nA) is wrong, as it is odd.",
    "Answer: C. A prime has two divisors.",
    "Answer: C) A prime",
    "Answer: C) Both A and B",
    "Answer: C) A and B",
    "Answer: C) I and II only",
    "Answer: C) John F. Kennedy",
    "Answer: C, not A",
    "Answer: C, because A or B would be too small.",
    "Answer: C. Options (A) and (B) are wrong.",
    "Answer: A careful count shows that option C is correct.",
    "Answer: I think it is C.",
    "The correct answer is C.",
    "The answer is option (C), 18.",
    "The answer is A. Wait, that is odd. The answer is C.",
    "A) 3 is odd.\nB) 5 is odd.\nC) 8 is even.\nSo the answer is C",
    "The correct option is **C**.",
    "The best choice is:\n\nC) 18",
    "Therefore, option C is correct.",
    "C is the correct answer.",
    "We get 18, which is option C.",
    "#### C",
    "c) 18",
    "Answer: (c) The cart is heavier.",
    "(a) The cart weighs 6 kg.\n(b) It moves at 2 m/s.\nSo the answer is C.",
    "Answer: The answer is (C).",
    "Work.\n**Final Answer:** So the correct answer is C",
    "#### The answer is C.",
    "The answer is (C) *(my value was rounded)*",
    "Answer: C _(after rounding)_",
    "Answer: C, it can't be A or D",
    "Answer: C, it cannot be A or B.",
    "Answer: C, ruling out A or B",
    "Answer: C (A and B are ruled out)",
    "Answer: C, A and B are wrong",
    "答案\uff1aC",
    "A 太小。答案是\uff08C\uff09\uff0c因为 B 是奇数。",
    "故选C。",
    "Answer: Answer: C",
    "Answer: C. It isn't A or B.",
    "Answer: (C). (A) is too small and (B) too big.",
]
CHOOSES_NONE = [
    "",
    "A prime has two divisors.",
    "I cannot tell.",
    "Option A is too small.",
    "A) 3\nB) 5\nC) 8",
    "<think>Answer: C</think>",
    "Answer: A prime",
    "Answer: I do not know",
    "Answer: A or C",
    "Answer: A, C",
    "Answer: A and C",
    "Answer: A/C",
    "Answer: AC",
    "Answer: A C",
    "Answer: a or c",
    "Answer: (A) or (C)",
    "Answer: (A)(C)",
    "Answer: A) 3 or C) 8",
    "Answer: A) 3 B) 5 C) 8",
    "Answer: A. 3, C. 8",
    "Answer: either A or C",
    "Answer: C (or maybe A)",
    "Answer: C, but it could be A",
    "Answer: C. Or A.",
    "Answer: A\nor C",
    "Answer:\nA) 3\nC) 8",
    "Answer: not C",
    "Answer: C + 1",
    "<answer>A</answer> or <answer>C</answer>",
    "<answer>\nA\nC\n</answer>",
    r"\boxed{A} or \boxed{C}",
    r"\boxed{A} or C",
    r"\boxed{A, C}",
    "The answer is not C.",
    "Option A or option C is correct.",
    "I don't think it is C.",
    "If C is correct, the sum is odd.",
    "(a) The cart weighs 6 kg. (b) So it moves at 2 m/s.",
    "(A) The cart weighs 6 kg. (B) So it moves.",
    "a) Start with the perimeter, which is 18.",
    "Take the parts in turn.\n(c) The sum is 18.",
    "Answer: (a) 6 kg (b) 2 m/s",
    "Answer: The answer is A or C.",
    "Answer: (C). (A) is also correct.",
    "Answer: C, but I can't rule out A",
    "Answer: C, I can't decide between it and A",
    "Answer: (C) *(or maybe A)*",
    "答案\uff1aA或C",
    "答案\uff1aC\uff0c也可能是A",
]


@pytest.mark.parametrize("completion", CHOOSES_C)
def test_a_choice_is_read_however_it_is_written(completion):
    for verifier in VERIFIERS:
        outcomes = [verifier(completion=completion, answer=answer).outcome for answer in ("C", r"\text{(C)}", *"ABI")]
        assert outcomes == ["right", "right", "wrong", "wrong", "wrong"]


@pytest.mark.parametrize("completion", CHOOSES_NONE)
def test_hedges_articles_and_pronouns_are_no_choice(completion):
    assert ChoiceVerifier()(completion=completion, answer=list("ABCI")).outcome == "no_answer"
    assert not VERIFIERS[0](completion=completion, answer=list("ABCI")).correct


@pytest.mark.parametrize("letter", "AIJ")
@pytest.mark.parametrize("form", ["%s", "Answer: %s", "The answer is %s because it is even.", "%s) 18", "Answer: %s."])
def test_letters_that_are_also_words_can_be_chosen(form, letter):
    assert all(verifier(completion=form % letter, answer=letter).correct for verifier in VERIFIERS)


def test_a_variable_is_still_maths():
    assert VERIFIERS[0](completion=r"\boxed{y = x}", answer="x").correct
    assert VERIFIERS[0](completion=r"\boxed{x_1 = R}", answer="R").correct
    assert not VERIFIERS[0](completion="Answer: x + 1", answer="x").correct


@pytest.mark.parametrize("answer", ["2", "c", "AB", "Paris", ""])
def test_choice_refuses_other_references(answer):
    with pytest.raises(ValueError, match=r"capital letter|blank"):
        ChoiceVerifier().read_reference(answer)
    assert ChoiceVerifier()(completion="C", answer=answer).outcome == "error"
