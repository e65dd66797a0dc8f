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


def test_exact_can_mind_case():
    assert not ExactVerifier(ignore_case=False)(completion="co", answer="Co").correct


@pytest.mark.parametrize(
    ("completion", "outcome"),
    [
        ("8 / (3 - 8 / 3)", "right"),  # 23.99999999999999 in floats
        (r"\boxed{\frac{8}{3 - \frac{8}{3}} = 24}", "right"),
        ("Try 8 * 3.\nAnswer: 24 = 8 ÷ (3 - 8 ÷ 3)", "right"),
        ("<answer>8/(3-8/3)</answer> Done.", "right"),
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
