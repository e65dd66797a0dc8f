import os
import signal
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablation_verifiers import MathVerifier, latex, verify

# Generous, so that a busy machine cannot turn a right answer into a time-out.
patient = MathVerifier(seconds=10)

RIGHT_PLAIN = [
    (r"\boxed{1,234,567}", "1234567"),
    (r"\boxed{9{,}001}", "9,001"),
    (r"\boxed{10,\!080}", "10080"),
    ("In all 31\N{THIN SPACE}200 seats", "31200"),
    ("#### 31 200", "31200"),
    (r"\boxed{-\$4.50}", "-4.5"),
    ("It loses -$4.50.", "-4.5"),
    ("He pays €90.", "90"),
    ("#### **81**.", "81"),
    ("####\n81", "81"),
    ("<answer>#### 81</answer>", "81"),
    ("#### 81 (9 rows of 9)", "81"),
    (r"\boxed{12 \text{ N}}", "12"),
    ("It falls to \N{MINUS SIGN}3", "-3"),
    ("So 20-12", "12"),
    (r"\boxed{\frac{5}{-8}}", "-0.625"),
    (r"\boxed{\tfrac34}", "3/4"),
    ("That leaves 3/4 of it", "0.75"),
    (r"It is $\frac{3}{4}$.", "0.75"),
    (r"It is \(x = \frac{3}{4}\).", "0.75"),
    (r"It is \frac{3}{4}.", "0.75"),
    ("About .5", "1/2"),
    ("It is 1/2, or 0.5", "0.5"),
    (r"\boxed{-2\frac{1}{2}}", "-2.5"),
    ("We need 2 1/2 cups", "2.5"),
    ("We need 2½ cups", "2.5"),
    ("#### 007", "7.0"),
    ("#### 1.5E-2", "0.015"),
    ("It is 6 \N{MULTIPLICATION SIGN} 10⁴", "60000"),
    ("#### 1.2 million", "1200000"),
    (r"\boxed{14\,\text{cm}^2}", "14"),
    ("The area is 14 cm².", "14"),
    (r"\boxed{\textbf{14} \text{ miles per hour}}", "14"),
    (r"\boxed{45^\circ}", "45"),
    (r"\boxed{25\%}", "25"),
    (r"\boxed{25\%}", "0.25"),
    (r"\boxed{x = 9}", "9"),
    (r"\boxed 9", "9"),
    (r"\boxed{\boxed{9}}", "9"),
    (r"\boxed{3}, but that double-counts, so \boxed{2}. Checked 5 times. #### 6", "2"),
    ("#### 1\n#### 2\nThat took 3 steps.", "2"),
    ("#### The answer is 18.", "18"),
    ("#### Step 3: add\nThe sum is 18.", "18"),
    ("In 2020, 15 people came.", "15"),
    ("It costs $5 and then $6", "6"),
    (r"\boxed{18}", "Nine pairs: 9 * 2 = 18\n#### 18"),
    (r"\boxed{18}", r"Nine pairs are $\boxed{18}$."),
    (r"\boxed{\text{Even}}", "even"),
    (r"\boxed{C}", r"\text{(C)}"),
    (r"\boxed{4:30 \text{ p.m.}}", "4:30 pm"),
]
RIGHT_LATEX = [
    (r"\boxed{\frac{\sqrt{8}}{4}}", r"\frac{1}{\sqrt2}"),
    (r"\boxed{2^{10}}", "1,024"),
    (r"\boxed{5!}", "120"),
    (r"\boxed{(x+1)^2}", "x^2+2x+1"),
    (r"\boxed{0.1\pi + 0.2\pi}", r"\frac{3\pi}{10}"),
    ("#### 2√3", r"\sqrt{12}"),
    (r"\boxed{3\sqrt{2}\text{ cm}}", r"\sqrt{18}"),
    (r"So the side is $2 \sqrt{3}$.", r"\sqrt{12}"),
    (r"\boxed{3, 2}", "2, 3"),
    (r"\boxed{2} and \boxed{3}", "3, 2"),
    (r"\boxed{\left(1, \frac12\right)}", "(1, 0.5)"),
    (r"\boxed{[0, \infty)}", r"\left[0,\infty\right)"),
    (r"\boxed{5}", "x = 5"),
    (r"\boxed{\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}}", r"\begin{pmatrix}1\\\frac12\end{pmatrix}"),
]
WRONG = [
    ("#### 2,480", "480"),
    ("It falls to \N{MINUS SIGN}3", "3"),
    (r"\boxed{0.333333333333333333}", "1/3"),
    (r"\boxed{1.4142135623730951}", r"\sqrt{2}"),
    (r"\boxed{100000000000000000001}", "100000000000000000000"),
    (r"\boxed{10^{-80}}", "10^{-90}"),
    (r"\boxed{0.0000001\pi}", r"0.0000002\pi"),
    ("We need 2 1/2 cups", "2"),
    (r"It is $\frac{3}{4}$.", "4"),
    ("It is 2^3", "3"),
    ("It is 2³", "23"),
    ("It is 7e2", "2"),
    ("#### 5 million", "5"),
    (r"\boxed{2x}", "2"),
    (r"\boxed{2\pi}", "2"),
    (r"\boxed{3\mathrm{i}}", "3"),
    (r"\boxed{2^2}", "2"),
    (r"\boxed{5!}", "5"),
    (r"\boxed{\frac{1}{0}}", "0"),
    (r"\boxed{(2, 1)}", "(1, 2)"),
    (r"\boxed{2}", "2, 3"),
    (r"\boxed{listen}", "silent"),
    ("#### Step 3: add\nThe sum is 18.", "3"),
]
NO_ANSWER = [
    "I cannot say.",
    r"6 it is: \boxed{ }",
    r"6 it is: \boxed{\text{}}",
    r"\boxed{6} but really \boxed{6",
    "6\n####",
    r"\boxed{5, 6}",
    r"\boxed{2 \quad 4}",  # which the LaTeX parser would add up
    r"\boxed{6 \text{ or } 7}",
    r"\boxed{6 \text{ or 7}}",
    r"\boxed{6 \text{ or more}}",
    r"\boxed{\pm 6}",
    r"\boxed{\{5, 6\}}",
    r"$\boxed{5}$ or $\boxed{6}$",
    r"\boxed{5}, \boxed{6}",
    "#### 6 or 7",
    "#### 6 (or maybe 7)",
    "#### either 5 or 6",
    "It is 5 or 6.",
    "It is 5 apples, or maybe 6 apples.",
    "It is between 5 and 6.",
    "It could be 4, 5, 6",
    r"\boxed{" + "6" * 5000 + "}",
    "1" + "0" * 5000 + "6",
]


@pytest.mark.parametrize(("completion", "answer"), RIGHT_PLAIN)
def test_plain_answers_are_right_without_the_latex_process(completion, answer, monkeypatch):
    monkeypatch.setattr("ablation_verifiers.maths.compare_latex", None)
    assert verify(completion=completion, answer=answer).outcome == "right"


@pytest.mark.parametrize(("completion", "answer"), RIGHT_LATEX)
def test_equal_expressions_are_right(completion, answer):
    assert patient(completion=completion, answer=answer).outcome == "right"


@pytest.mark.parametrize(("completion", "answer"), WRONG)
def test_other_values_are_wrong(completion, answer):
    assert patient(completion=completion, answer=answer).outcome == "wrong"


@pytest.mark.parametrize("completion", NO_ANSWER, ids=lambda text: text[:40])
def test_hedges_and_broken_boxes_are_no_answer(completion):
    assert patient(completion=completion, answer="6").outcome == "no_answer"


@given(st.integers(-(10**15), 10**15), st.sampled_from(["#### {:,}", r"\boxed{{{}}}", "So it is {:,}.", "${}.00$"]))
def test_an_integer_matches_itself_and_not_its_neighbour(value, form):
    assert verify(completion=form.format(value), answer=value).correct
    assert verify(completion=form.format(value), answer=value + 1).outcome == "wrong"


@given(st.integers(-999, 999), st.integers(1, 999), st.integers(1, 9))
def test_a_fraction_matches_its_lowest_terms(top, bottom, factor):
    completion = rf"\boxed{{\frac{{{top * factor}}}{{{bottom * factor}}}}}"
    assert verify(completion=completion, answer=str(Fraction(top, bottom))).correct


@given(st.lists(st.sampled_from([r"\boxed", "{", "}", "####", "$", "1", ",", " or ", "\\", "^", "½", "\n", "-", "."])))
def test_no_completion_is_the_verifiers_error(pieces):
    assert verify(completion="".join(pieces), answer="2").outcome != "error"


def test_endless_arithmetic_times_out_and_the_next_answer_is_judged():
    assert MathVerifier(seconds=0.1)(completion=r"\boxed{9^{9^{9^{9}}}}", answer="9").outcome == "timeout"
    assert patient(completion=r"\boxed{3^2}", answer="9").correct


def test_threads_get_their_own_verdicts():
    def judge(n):
        return patient(completion=rf"\boxed{{\sqrt{{{n * n}}}}}", answer=str(n - n % 2)).correct

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(judge, range(8))) == [True, False] * 4


def test_a_killed_latex_process_is_replaced():
    assert patient(completion=r"\boxed{3^2}", answer="9").correct
    process = latex._idle[-1]._process
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert patient(completion=r"\boxed{3^2}", answer="9").correct


@pytest.mark.parametrize(
    "form", ["{}", r"\text{{{}}}", r"\begin{{pmatrix}}\text{{{}}}\end{{pmatrix}}", r"x|_{{\text{{{}}}=1}}"]
)
def test_python_in_a_box_is_not_run(form, tmp_path):
    code = f"open(bytes({list(bytes(tmp_path / 'ran'))}), chr(119))"
    assert not patient(completion=rf"\boxed{{{form.format(code)}}}", answer="y").correct
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "answer",
    ["", "#### ", "N/A", "???", r"\frac{1}{", "2024-01-02", "(7)", "7-", "about 7", "Add them all up to get 7"],
)
def test_an_unreadable_reference_is_refused_and_never_a_silent_zero(answer):
    with pytest.raises(ValueError, match=r"\w"):
        patient.read_reference(answer)
    assert patient(completion=r"\boxed{7}", answer=answer).outcome == "error"


def test_latex_that_does_not_parse_is_refused_as_a_reference():
    with pytest.raises(ValueError, match="cannot be read"):
        patient.check_reference("3 + * 4")
    assert patient(completion=r"\boxed{7}", answer="3 + * 4").outcome == "error"
