"""The cases are model-written and model-labelled."""

import pytest

from ablation_verifiers import MathVerifier, NumberVerifier

patient = MathVerifier(seconds=10)

CONFLICTS = [
    ("5 minutes", "5 hours"),
    ("5 min", "5 (hours)"),
    ("5 (days)", "5 weeks"),
    ("36 km", "36 m"),
    (r"36\,\text{km}", r"36 \text{ metres}"),
    ("1,250 g", "1250 kg"),
    ("14 cm", "14 cm^2"),
    ("14 cubic feet", "14 square feet"),
    ("60 km", "60 km/h"),
    ("60 mph", "60 kilometres per hour"),
    ("9.8 m/s", "9.8 m/s^2"),
    ("5 cents", "$5"),
    (r"\$5", "5 euros"),
    ("-€5", "-5 dollars"),
    ("$5 per day", "5 dollars per hour"),
    ("20°F", "20 degrees Celsius"),
    (r"2^\circ", "2 radians"),
    (r"25\%", "25 dollars"),
    ("5 more minutes", "5 hours"),
    ("2 million miles", "2000000 km"),
    ("1/2 hour", "0.5 days"),
]
AGREEMENTS = [
    ("5", "5 hours"),
    ("5 minutes", "5"),
    ("5 hrs", "5 hours"),
    ("1 Hour", "1 (h)"),
    ("36 km", "36 kilometres"),
    ("36 kilometers", r"36\text{ km}"),
    ("14 cm²", "14 square centimetres"),
    (r"14\text{ ft}^2", "14 sq. ft"),
    ("60 mph", "60 miles an hour"),
    ("60 km/h", "60 kilometres per hour"),
    ("3 m/s", "3 m s^{-1}"),
    ("$5", "5 dollars"),
    ("5 dollars an hour", r"\$5"),
    ("$5$", "5 euros"),
    ("5 euros", "$5$"),
    ("£5", "5 pounds"),
    ("5 lbs", "5 pounds"),
    ("20°C", "20 degrees"),
    ("20°C", "20 degrees Celsius"),
    ("25 percent", "25%"),
    ("17 red marbles", "17 marbles"),
    ("17 balls", "17 (marbles)"),
    ("5 in total", "5 hours"),
    ("5 hours a day", "5 hours"),
]
MARKED = [r"\boxed{%s}", "Answer: %s", "<answer>It comes to %s.</answer>", "#### %s (see step 2)"]


@pytest.mark.parametrize(("given", "answer"), CONFLICTS)
def test_a_unit_that_conflicts_is_wrong(given, answer):
    for verifier in (patient, NumberVerifier()):
        reference = verifier.read_reference(answer)
        verifier.check_reference(reference)
        assert [verifier(completion=form % given, answer=reference).outcome for form in MARKED] == ["wrong"] * 4
    assert patient(completion=f"So it is {given}.", answer=answer).outcome == "wrong"


@pytest.mark.parametrize(("given", "answer"), AGREEMENTS)
def test_spellings_nouns_and_a_unit_on_one_side_are_no_conflict(given, answer):
    for verifier in (patient, NumberVerifier()):
        assert [verifier(completion=form % given, answer=answer).outcome for form in MARKED] == ["right"] * 4
    assert patient(completion=f"So it is {given}.", answer=answer).correct


@pytest.mark.parametrize(
    ("completion", "answer", "other"),
    [
        (r"It takes $\boxed{5}$ hours.", "5 hours", "5 minutes"),
        ("At 5 km per hour it takes 5 hours.", "5 hours", "5 km/h"),
        ("Answer: 5 hours for the 5 km", "5 hours", "5 km"),
        ("Answer: 5 hours, not 5 minutes", "5 hours", "5 minutes"),
        ("Answer: It takes **5 hours** to fill 2 tanks", "5 hours", "5 days"),
        (r"The area is $9 \text{ cm}^2$.", "9 cm^2", "9 cm"),
        ("The area is $9$ cm$^2$.", "9 cm^2", "9 m^2"),
        (r"\boxed{t = 5\,\mathrm{s}}", "5 seconds", r"t = 5 \text{ ms}"),
        (r"\boxed{3\sqrt{2}\text{ cm}}", r"\sqrt{18} \text{ cm}", r"\sqrt{18} \text{ km}"),
        (r"\boxed{3g + 2m}", "2m + 3g", "2m + 3"),
        (r"It takes $\boxed{\frac{h^2}{m}}$ hours.", r"\frac{h^2}{m}", r"\frac{h}{m}"),
    ],
)
def test_the_unit_is_that_of_the_final_answer(completion, answer, other):
    assert patient(completion=completion, answer=answer).correct
    assert not patient(completion=completion, answer=other).correct


@pytest.mark.parametrize("completion", ["Answer: 5 minutes or 5 hours", "It is 5 minutes or 5 hours."])
def test_a_hedge_between_units_earns_nothing(completion):
    assert not patient(completion=completion, answer=["5 minutes", "5 hours"]).correct


@pytest.mark.parametrize("solution", ["<answer>The trip takes 5 hours.</answer>", "Add.\nAnswer: It takes 5 hours."])
def test_a_reference_in_a_sentence_keeps_its_unit(solution):
    assert patient.read_reference(solution) == "5 hours"
