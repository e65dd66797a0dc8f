import pytest

from ablation_verifiers import CountdownVerifier, ExactVerifier, NumberVerifier


@pytest.mark.parametrize(
    ("completion", "outcome"),
    [
        (" 43\n", "right"),
        ("43.\n\n", "right"),
        (" 53\n", "wrong"),
        (" -43\n", "wrong"),
        (" 53, 43", "no_answer"),
        (" 53 43", "no_answer"),
        (" 43,\n", "no_answer"),
        (" 43 or", "no_answer"),
        (" 43\n53", "no_answer"),
        ("\n", "no_answer"),
    ],
)
def test_number_wants_one_number_and_nothing_else(completion, outcome):
    assert NumberVerifier()(completion=completion, answer="43").outcome == outcome


@pytest.mark.parametrize(
    ("completion", "outcome"),
    [
        ("  são  paulo.\n", "right"),
        ("Sa\N{COMBINING TILDE}o Paulo", "right"),
        (r"It must be \boxed{\text{São Paulo}}", "right"),
        ("Not Rio.\n#### São Paulo", "right"),
        ("Rio or São Paulo", "wrong"),
        (r"São Paulo \boxed{}", "no_answer"),
    ],
)
def test_exact_ignores_only_case_spacing_and_unicode_form(completion, outcome):
    assert ExactVerifier()(completion=completion, answer="São Paulo").outcome == outcome


@pytest.mark.parametrize("completion", [r"\boxed{\text{Paris}}", r"\text{Paris}", "Paris"])
def test_exact_reads_a_reference_in_a_font(completion):
    verifier = ExactVerifier()
    assert verifier(completion=completion, answer=verifier.read_reference(r"\boxed{\text{Paris}}")).correct


@pytest.mark.parametrize(
    ("completion", "answer", "other"),
    [
        ("So the answer is }.", "}", ")"),
        ("The stack is [ {, so the answer is } ].", "} ]", "]"),
        ("Answer: } } >", "} } >", ">"),
        (r"\textbf{Answer:} Paris", "Paris", "} Paris"),
        ("Answer: The answer is Paris.", "Paris", "Rome"),
        ("不是上海。答案\uff1a北京。", "北京", "上海"),
    ],
)
def test_exact_reads_an_announced_answer_whole(completion, answer, other):
    assert ExactVerifier()(completion=completion, answer=answer).correct
    assert not ExactVerifier()(completion=completion, answer=other).correct


def test_exact_can_mind_case():
    assert not ExactVerifier(ignore_case=False)(completion="co", answer="Co").correct


@pytest.mark.parametrize(
    ("completion", "outcome"),
    [
        ("8 / (3 - 8 / 3)", "right"),  # 23.99999999999999 in floats
        (r"\boxed{\frac{8}{3 - \frac{8}{3}} = 24}", "right"),
        ("Try 8 * 3.\nAnswer: 24 = 8 ÷ (3 - 8 ÷ 3)", "right"),
        ("<answer>8/(3-8/3)</answer> Done.", "right"),
        ("The answer is 24.\n8 / (3 - 8 / 3)", "right"),
        ("#### 8 / (3 - 8 / 3) = 24\nIt is 24.", "right"),
        ("<answer>24</answer>\n8 / (3 - 8 / 3)", "wrong"),
        ("8 * 3", "wrong"),
        ("8 * 3 * 3 / 3 * 8 / 8", "wrong"),
        ("8 + 8 + 3 + 3 = 24", "wrong"),
        ("8 * 8 / (3 - 3)", "wrong"),
        ("8 ** 8 ** 3 ** 3", "no_answer"),
        ("8 * 3 or 8 / (3 - 8 / 3)", "no_answer"),
        ("__import__('os').getpid()", "no_answer"),
        ("(" * 5000, "no_answer"),
        ("", "no_answer"),
    ],
    ids=lambda text: text[:40],
)
def test_countdown_wants_each_number_once_and_the_exact_target(completion, outcome):
    assert CountdownVerifier()(completion=completion, answer="24 from 3, 3, 8, 8").outcome == outcome


@pytest.mark.parametrize(
    ("verifier", "answer", "right", "wrong"),
    [
        (NumberVerifier(), "43", "43", "53"),
        (ExactVerifier(), "St. Louis", "St. Louis", "Paris"),
        (ExactVerifier(), "no answer < 5", "no answer < 5", "Paris"),
        (CountdownVerifier(), "24 from 3, 4, 2", "3 * (4 * 2)", "3 + 4 + 2"),
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        r"<think>\boxed{OTHER}</think> GIVEN",
        r"\boxed{OTHER} <answer> GIVEN </answer> Checked in 2 ways.",
        "GIVEN</answer>",
        "Answer: OTHER\n\\boxed{GIVEN}\nAnswer: OTHER",
        "Try OTHER.\n**Answer:** GIVEN\n\nChecked in 2 ways.",
        "Try OTHER.\nAnswer: GIVEN, which I checked twice.",
        "#### 1. Try one\nOTHER\n#### GIVEN",
    ],
)
def test_every_verifier_follows_the_order_of_marks(verifier, answer, right, wrong, form):
    assert verifier(completion=form.replace("GIVEN", right).replace("OTHER", wrong), answer=answer).correct
    assert not verifier(completion=form.replace("GIVEN", wrong).replace("OTHER", right), answer=answer).correct
    assert not verifier(completion=f"<answer>{wrong}</answer> or <answer>{right}</answer>", answer=answer).correct
    assert verifier(completion=f"<think>{right}</think>", answer=answer).outcome == "no_answer"


def test_number_stays_strict_after_thinking():
    assert NumberVerifier()(completion="<think>Hm.</think> It is 43", answer="43").outcome == "no_answer"


@pytest.mark.parametrize(
    "text", ["The answer is blowing in the wind", "Answer: yes", "<think>", "1. Mix well", "**a**"]
)
@pytest.mark.parametrize("form", ["%s", "So:\n#### %s", r"\boxed{%s}"])
def test_exact_matches_text_that_looks_like_a_mark(text, form):
    verifier = ExactVerifier()
    assert verifier(completion=form % text, answer=verifier.read_reference(text)).correct


def test_exact_needs_no_bracketed_unit_but_any_other_brackets():
    assert ExactVerifier()(completion="17", answer="17 (marbles)").correct
    assert not ExactVerifier()(completion="Mercury", answer="Mercury (planet)").correct
