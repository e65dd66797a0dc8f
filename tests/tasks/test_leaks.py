import pytest

from ablation.config import TaskConfig
from ablation.errors import UsageError
from ablation.tasks.items import Item, TaskData
from ablation.tasks.leaks import check_leaks

PROBLEMS = [(f"Find ${n} + {n + 40}$", str(2 * n + 40)) for n in range(12)]
TWELVE_LEAK = r"12 held-out problem\(s\) are also in train or dev under another instruction.*task.drop_overlap=true"
MANY = [
    f"Use the {colour} way, and {manner}." for colour in "abcdefgh" for manner in ("think", "rush", "box it", "check")
]


def checked(held_out, train, carved=(), **keys):
    def items(name, rows):
        return [Item(text, answer, source=f"{name} {n}") for n, (text, answer) in enumerate(rows)]

    data = TaskData({"train": items("train", train), "dev": [], "held_out": items("test", held_out)})
    check_leaks(data, TaskConfig(target="", **keys), carved)
    return data


def under(*forms, problems=PROBLEMS):
    return [(form.replace("{}", text), answer) for form in forms for text, answer in problems]


@pytest.mark.parametrize(
    ("held_out", "train"),
    [
        (["{}"], ["Solve this problem step by step, and round to 2 places.\n\n{}\n\nPut it after Answer:"]),
        (["Solve this problem step by step, and round to 2 places.\n\n{}"], ["{}"]),
        (["Question: {} Answer:"], ["{} Let's think step by step."] * 100),
        ([f"{instruction} {{}}" for instruction in MANY], ["Compute: {}."]),
        (["{}. Be brief."], [f"{{}}\n{instruction}" for instruction in MANY]),
    ],
)
def test_a_problem_under_another_instruction_is_found_however_often_it_is_repeated(held_out, train):
    with pytest.raises(UsageError, match=TWELVE_LEAK):
        checked(under(*held_out), under(*train))


def test_only_the_leaked_rows_are_dropped():
    data = checked(under("Be brief. {}", problems=PROBLEMS[:5]), under("{} Box it.", "Go: {}"), drop_overlap=True)
    assert [item.answer for item in data.splits["train"]] == [answer for _, answer in PROBLEMS[5:]] * 2
    assert "Left out those 10 row(s)" in data.warnings[0]


def test_an_instruction_that_changes_the_answer_or_a_longer_list_makes_another_problem():
    doubled, tripled = ([(f"{verb}: {n}", str(k * n)) for n in range(30)] for verb, k in (("Double", 2), ("Triple", 3)))
    assert checked(doubled, tripled).warnings == []  # although they agree on 0
    shorter, longer = ([(f"Least of {n}, 90{more}", str(n)) for n in range(30)] for more in ("", ", 91"))
    assert not any("another instruction" in warning for warning in checked(shorter, longer).warnings)


def test_a_near_duplicate_is_found_behind_a_long_instruction_and_many_repeats():
    story = "Zoë buys {} pens at the corner shop on Monday and gives one to her brother"
    held_out = under(
        *(f"{' '.join(MANY[:8])} {{}}\n{each}" for each in MANY[8:16]), problems=[*PROBLEMS, (story.format(3), "2")]
    )
    (warning,) = checked(held_out, [(story.format(5), "4")]).warnings
    assert warning.startswith("1 held-out problem(s) have a near-duplicate")


@pytest.mark.parametrize(
    ("held_out", "train"),
    [
        ("What is {n} * 29?", "Compute {n} * 29"),
        ("Solve for x, 3x + {n} = 5", "Find the value of x in 3x + {n} = 5"),
        ("Problem {n}: Ann has {n} pens. How many?", "Solve the following, Ann has {n} pens. How many?"),
    ],
)
def test_an_instruction_need_not_be_a_sentence_of_its_own(held_out, train):
    rows = ([(form.format(n=n), f"{n}{comma}000") for n in range(12)] for form, comma in ((held_out, ","), (train, "")))
    with pytest.raises(UsageError, match=TWELVE_LEAK):
        checked(*rows)


def test_facts_that_several_problems_share_are_no_instruction():
    pairs = [("Ann", "Bob"), ("Cy", "Di"), ("Ed", "Flo"), ("Gus", "Hal")]
    held_out = [
        (f"{a} is taller than {b}. Is {who} the tallest?", answer)
        for a, b in pairs
        for who, answer in ((a, "yes"), (b, "no"))
    ]
    train = [("Ann is taller than Cy. Cy is taller than Di. Is Ann the tallest?", "yes")]
    assert len(checked(held_out, train, drop_overlap=True).splits["train"]) == 1


def stories(name, pronoun="he", numbers=range(12)):
    story = "{0} has {2} apples, and {1} buys 4 more from Zoë. How many apples does {0} have now?"
    return [(story.format(name, pronoun, n), str(n + 4)) for n in numbers]


@pytest.mark.parametrize("form", ["{}", "Solve this problem. {} Box it."])
def test_a_problem_with_another_name_is_an_overlap(form):
    held_out, train = stories("Tom"), under(form, problems=stories("Ann", "she", range(20)))
    with pytest.raises(UsageError, match=TWELVE_LEAK):
        checked(held_out, train)
    for keys in {"drop_overlap": True}, {"carved": ["held_out"]}:
        assert [item.answer for item in checked(held_out, train, **keys).splits["train"]] == list(
            map(str, range(16, 24))
        )


@pytest.mark.parametrize(
    ("held_out", "train"),
    [
        (stories("Tom"), stories("Tom", numbers=range(12, 40))),
        (stories("Tom"), [(text, "99") for text, _ in stories("Ann")]),
        ([("Which continent is Peru in?", "America")], [("Which continent is Chile in?", "America")]),
        (
            [(f"Add the two whole numbers 2 and {n} in your head.", str(2 + n)) for n in range(5)],
            [(f"Multiply the two whole numbers 2 and {n} in your head.", str(2 * n)) for n in range(5)],
        ),
        (
            [(f"Ann has {n} pens. Bob has 50 pens. What is the least?", str(n)) for n in range(12)],
            [(f"Ann has {n} pens. Bob has 50 pens. Cy has 70 pens. What is the least?", str(n)) for n in range(12)],
        ),
        (
            [(f"Ann has {n} pens. A box holds 50. What is the least?", str(n)) for n in range(12)],
            [(f"Ann has {n} pens. A box holds 60. What is the least?", str(n)) for n in range(12)],
        ),
    ],
    ids=["other numbers", "other answers", "the name is the question", "a verb", "a further fact", "another fact"],
)
def test_problems_from_one_template_are_no_overlap(held_out, train):
    assert len(checked(held_out, train).splits["train"]) == len(train)
