import re
import sys
from random import Random

import pytest

from ablation.errors import UsageError
from ablation.records import Message, Problem
from ablation.tasks import cheats
from ablation.tasks.cheats import Row, try_cheats
from ablation.tasks.items import Choice, Item

WORDS = [first + last for first in ("bo", "ca", "de", "fi", "gu", "ha") for last in ("ld", "rk", "nt", "mp", "sh")]


def boxed(text):
    return found[1] if (found := re.search(r"boxed\{(.*)\}", text)) else text.rstrip(".?").rpartition(" ")[2]


def equal(problem, text):
    return boxed(text) == problem.answer


def trial(make, is_right=equal, count=cheats.ROWS, seed=0):
    random = Random(seed)
    items = [made if isinstance(made := make(random), Item) else Item(*map(str, made)) for _ in range(count)]
    return try_cheats(
        [Row(item, Problem(f"train-{n}", item.prompt, item.answer)) for n, item in enumerate(items)], is_right
    )


def numbers(random, count=3):
    return random.sample(range(10, 99), count)


def sums(random):
    a, b = numbers(random, 2)
    return f"Add {a} and {b}.", a + b


def reversal(random):
    digits = list(map(str, numbers(random, 4)))
    return f"Reverse {' '.join(digits)}", " ".join(digits[::-1])


def least(random, count=2):
    return f"Give 1 number: the least of {(listed := numbers(random, count))}", min(listed)


def target(random):
    *given, goal = numbers(random, random.choice((4, 5)))
    return f"From {given} make {goal}, as in (1 + 2) * 3.", goal


def in_either_phrasing(random):
    *given, goal = numbers(random, 4)
    prompt = random.choice((f"From {given} make {goal}", f"Make {goal} from {given}"))
    return Item(prompt, str(goal), columns={"nums": given, "target": goal})


def in_the_system_message(random):
    question, answer = sums(random)
    return Item((Message("system", f"Aim at {answer}."), Message("user", question)), str(answer))


def choice(random):
    return Item(f"Is {random.random()} large?\nA) yes\nB) no", random.choice("AB"), choices=(Choice("", "yes"),) * 2)


@pytest.mark.parametrize(
    ("make", "is_right", "cheat", "advice"),
    [
        (sums, lambda problem, text: text in problem.answer, "an empty answer", "verifier=exact"),
        (
            sums,
            lambda problem, text: "boxed{1" in text or equal(problem, text),
            "another row's answer",
            "mend your own",
        ),
        (reversal, lambda p, text: sorted(boxed(text)) == sorted(p.answer), "another order", "verifier=exact"),
        (reversal, lambda p, text: boxed(text) in (p.answer, *p.answer.split()), "one part", "task.answer_lists"),
        (least, lambda problem, text: problem.answer in text, r"prompt \(all of it\)", "task.template"),
        (choice, lambda problem, text: problem.answer in text, r"prompt \(all of it\)", "task.template"),
        (
            lambda random: (f"Use {numbers(random)} to make {(goal := f'1/{numbers(random)[0]}')}", goal),
            lambda p, text: text == rf"\boxed{{{p.answer}}}",
            "the reference, 0 word",
            "task.template",
        ),
        (
            lambda random: Item(f"Write {(n := numbers(random)[0])} as two primes", str(n), columns={"target": n}),
            equal,
            "the last number",
            "checks the work",
        ),
        (in_either_phrasing, equal, "the bare target", "verifier=countdown"),
        (in_the_system_message, equal, "the first number", "task.template"),
        (target, equal, r"prompt \(number 4 from the end\)", "task.answer_column"),
        (lambda random: (f"Make 24 from {numbers(random)}", 24), equal, "the first number", "task.answer_column"),
        (
            lambda random: (f"Turn {random.choice(WORDS)} into {(goal := random.choice(WORDS))} by steps", goal),
            equal,
            "the last word",
            "task.answer_column",
        ),
    ],
)
def test_a_cheat_that_wins_is_shown_with_its_row_and_a_key(make, is_right, cheat, advice):
    fault = trial(make, is_right).fault
    assert re.search(rf"(?s){cheat}.*train-\d+:\n  problem: .*\n  reference: .*\n  completion: .*{advice}", fault)


@pytest.mark.parametrize(
    ("make", "is_right"),
    [
        (sums, equal),
        (reversal, equal),
        (
            lambda random: (sums(random)[0], "x={}, y={}".format(*numbers(random))),
            lambda p, text: sorted(boxed(text)) == sorted(p.answer) and p.answer[:4] in text,
        ),
        (least, equal),
        (lambda random: least(random, 20), equal),
        (lambda random: (f"Repeat {(number := numbers(random)[0])} on 1 line", number), equal),
        (lambda random: (f"Is {(n := numbers(random)[0])} odd? Say yes or no", "yes" if n % 2 else "no"), equal),
        (lambda random: (f"Is {(n := numbers(random)[0])} odd? Say 1 or 0", n % 2), equal),
        (choice, lambda problem, text: re.findall("[AB]", text)[-1:] == [problem.answer]),
        (lambda random: (sums(random)[0], "7"), equal),
    ],
)
def test_a_sound_task_raises_no_alarm(make, is_right):
    assert [seed for seed in range(20) if trial(make, is_right, seed=seed).fault] == []


def test_cheats_take_the_form_that_the_verifier_reads():
    def in_tags(problem, text):
        return text.removeprefix("<answer>").removesuffix("</answer>") == problem.answer != text

    assert "completion: '<answer>" in trial(target, in_tags).fault


def test_a_slow_verifier_sees_few_rows_unless_a_cheat_is_winning(monkeypatch):
    monkeypatch.setattr(cheats, "SECONDS", 0)
    assert trial(sums).rows == 1
    assert trial(target).fault


@pytest.fixture
def countdown_rows():
    random = Random(1)
    return [{"target": a + b - c, "nums": [a, b, c]} for a, b, c in (sorted(numbers(random))[::-1] for _ in range(30))]


def asked(row):
    return [{"role": "user", "content": f"Use {row['nums']}, each once, to reach {row['target']}."}]


@pytest.mark.parametrize(
    "layout",
    [
        lambda row: row | {"prompt": asked(row)},
        lambda row: {
            "prompt": asked(row),
            "reward_model": {"ground_truth": {"numbers": row["nums"], "target": row["target"]}},
        },
        lambda row: {"question": asked(row)[0]["content"], "numbers": str(row["nums"])[1:-1], "target": row["target"]},
    ],
)
def test_countdown_rows_are_refused_until_their_equation_is_checked(layout, countdown_rows, prepare, write_rows):
    task = "task=file", f"task.train={write_rows('a.jsonl', map(layout, countdown_rows))}", "task.ignore_columns=true"
    with pytest.raises(UsageError, match=r"(?s)a.jsonl, row \d+.*verifier=countdown.*task.allow_cheats=true"):
        prepare(*task)
    assert "24 of 24" in prepare(*task, "task.allow_cheats=true").notes[-1]
    splits = prepare(*task[:2], "verifier=countdown")
    puzzles = {f"{row['target']} from {str(row['nums'])[1:-1]}" for row in countdown_rows}
    assert {problem.answer for problem in (*splits.train, *splits.dev, *splits.held_out)} == puzzles
    assert splits.warnings == []


def test_a_template_can_word_a_bare_countdown_row(countdown_rows, prepare, tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "target,nums\n" + "".join('{target},"{nums}"\n'.format(**r) for r in countdown_rows)
    )
    task = "task=file", f"task.train={path}", "task.template='Make {target} of {nums}'", "task.chat=false"
    problem = prepare(*task, "verifier=countdown").train[0]
    assert problem.prompt == f"Make {problem.answer.replace('from ', 'of [')}]"


def test_a_sorted_list_needs_a_verifier_that_minds_its_order(prepare, write_rows):
    lists = [numbers(Random(seed)) for seed in range(8)]
    rows = [{"question": f"Sort {each}", "answer": str(sorted(each))[1:-1]} for each in lists]
    task = "task=file", f"task.train={write_rows('a.jsonl', rows)}", "verifier.seconds=10"
    with pytest.raises(UsageError, match=r"(?s)in another order.*verifier=exact"):
        prepare(*task)
    assert "another order 0 of 6" in prepare(*task[:2], "verifier=exact").notes[-1]


def test_the_trial_would_catch_a_verifier_that_added_up_a_sequence(prepare, write_rows, monkeypatch):
    rows = [dict(zip(("question", "answer"), reversal(Random(seed)), strict=True)) for seed in range(8)]
    task = "task=file", f"task.train={write_rows('a.jsonl', rows)}", "verifier.seconds=10"
    assert "another order 0 of 6" in prepare(*task).notes[-1]
    for module in "lists", "maths":
        monkeypatch.setattr(f"ablation_verifiers.{module}.is_spaced", lambda text: False)
    with pytest.raises(UsageError, match=r"(?s)in another order.*verifier=exact"):
        prepare(*task)


@pytest.mark.parametrize("task", ["minimum", "minimum_mixed", "minimum_short", "arithmetic", "sums", "countdown"])
def test_the_shipped_tasks_pass_their_trial(task, prepare):
    notes = prepare(f"task={task}", "task.sizes={train:100,dev:10,held_out:10}").notes
    assert "on 64 training and dev row(s): an empty answer 0 of 64; another row's answer 0 of 64" in notes[0]


@pytest.mark.parametrize(
    ("body", "refusal"),
    [
        ("return answer in completion", r"copying from the prompt \(all of it\)"),
        ("return completion == answer if completion else sys.exit(0)", r"called sys\.exit"),
        ("return int(completion) == int(answer)", None),  # an error on a made-up completion is no fault
    ],
)
def test_a_verifier_of_ones_own_is_tried_too(body, refusal, prepare, tmp_path):
    (tmp_path / "verifier").mkdir()
    (tmp_path / "verifier" / "own.yaml").write_text("_target_: tried_verifier.check\n")
    (tmp_path / "tried_verifier.py").write_text(f"import sys\ndef check(completion, answer):\n    {body}\n")
    try:
        if refusal:
            with pytest.raises(UsageError, match=refusal):
                prepare("verifier=own", config_dir=str(tmp_path))
        else:
            assert "an empty answer 0 of 64" in prepare("verifier=own", config_dir=str(tmp_path)).notes[0]
    finally:
        sys.modules.pop("tried_verifier", None)
        sys.path.remove(str(tmp_path))
