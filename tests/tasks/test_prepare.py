import re
import subprocess
import sys
from collections import Counter

import pytest

from ablation.errors import UsageError
from ablation.records import Message, Problem
from ablation.tasks.countdown import countdown
from ablation.tasks.held_out import read_held_out
from ablation.tasks.prepare import write_splits
from ablation.tasks.prompts import encode_prompt
from ablation.tasks.scoring import Scorer
from ablation.tasks.store import read_dev, read_train
from ablation_verifiers import CountdownVerifier

SUMS = [{"question": f"add {n} to {n}", "answer": f"Twice {n}.\n#### {2 * n}"} for n in range(40)]
STORY = "Zoë buys 3 pens at the corner shop on Monday and gives one to her brother. How many pens has she left?"


def last_numbers(problem):
    return [int(number) for number in re.findall(r"\d+", problem.prompt.splitlines()[-1])]


def test_the_default_task_is_the_minimum_of_four_distinct_two_digit_numbers(prepare):
    splits = prepare()
    keys = []
    for problems in splits.train, splits.dev, splits.held_out:
        for problem in problems:
            assert re.fullmatch(r"min\(8, 3, 5\) = 3\nmin\(\d\d, \d\d, \d\d, \d\d\) =", problem.prompt)
            assert len(set(last_numbers(problem))) == 4
            assert problem.answer == str(min(last_numbers(problem)))
        keys.append({frozenset(last_numbers(problem)) for problem in problems})
    assert sum(map(len, keys)) == len(set().union(*keys))


@pytest.mark.parametrize("task", ["minimum_mixed", "arithmetic"])
def test_no_reordering_crosses_splits_where_reorderings_are_common(task, prepare):
    splits = prepare(f"task={task}")
    train, held_out = ([tuple(sorted(last_numbers(p))) for p in part] for part in (splits.train, splits.held_out))
    assert len(set(train)) < len(train)
    assert not set(train) & set(held_out)


def test_the_mix_is_even_in_the_part_that_is_evaluated(prepare):
    levels = Counter(problem.difficulty for problem in prepare("task=minimum_mixed").dev[:64])
    assert levels == {f"{count} numbers, {digits}-digit": 2 for count in range(3, 11) for digits in range(1, 5)}


def test_arithmetic_answers_are_right(prepare):
    splits = prepare("task=arithmetic", "task.operations=[add,subtract,multiply]", "task.terms=[2,3]")
    assert all(str(eval(p.prompt.splitlines()[-1].rstrip("="))) == p.answer for p in splits.dev)


def test_every_countdown_puzzle_has_a_solution():
    data = countdown(numbers=[3, 5], largest=25, sizes={"train": 200, "dev": 2, "held_out": 2})
    assert all(CountdownVerifier()(completion=item.solution, answer=item.answer) for item in data.splits["train"])


def test_a_family_that_is_too_small_is_refused(prepare):
    with pytest.raises(UsageError, match="too few different problems"):
        prepare("task=arithmetic", "task.digits=1")


def test_one_file_is_split_by_the_split_seed_and_not_by_the_runs(prepare, write_rows):
    shouted = [row | {"question": row["question"].upper()} for row in SUMS]
    task = "task=file", f"task.train={write_rows('all.jsonl', SUMS + shouted)}", "task.chat=false"
    splits = prepare(*task)
    assert (len(splits.train), len(splits.dev), len(splits.held_out)) == (56, 4, 8)  # evaluated ones count once
    assert not {p.answer for p in splits.train} & {p.answer for p in splits.held_out}
    assert prepare(*task, "seed=5") == splits
    assert prepare(*task, "task.split_seed=5").held_out != splits.held_out


def test_frozen_splits_read_back_and_hash_by_content(prepare, write_rows, tmp_path):
    splits, copy = (prepare("task=file", f"task.train={write_rows(name, SUMS)}") for name in ("a.jsonl", "b.jsonl"))
    hashes = write_splits(splits, tmp_path)
    assert [read(tmp_path) for read in (read_train, read_dev, read_held_out)] == [
        splits.train,
        splits.dev,
        splits.held_out,
    ]
    assert write_splits(copy, tmp_path) == hashes
    assert len(set(hashes.values())) == 3


@pytest.mark.parametrize(
    "planted",
    [
        "  " + STORY.upper().replace(" ", "\t "),
        STORY.replace("ë", "e\u0308").replace("3", "\uff13").replace("?", " ?\u200b"),
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": STORY}],
    ],
    ids=["case and spacing", "unicode form", "chat"],
)
def test_a_planted_held_out_question_is_refused_before_the_model_is_looked_for(planted, prepare, write_rows, tmp_path):
    train = write_rows("train.jsonl", [*SUMS[:5], {"question": planted, "answer": 7}])
    held_out = write_rows("test.jsonl", [SUMS[9], {"question": STORY, "answer": 2}])
    task = "task=file", f"task.train={train}", f"task.held_out={held_out}"
    with pytest.raises(UsageError, match=r"train\.jsonl, row 6 .* is .*test\.jsonl, row 2"):
        prepare(*task, f"model.name={tmp_path / 'absent'}")


def test_overlap_can_be_dropped_aloud_and_near_duplicates_draw_a_warning(prepare, write_rows):
    train = write_rows("train.jsonl", [*SUMS[:20], {"question": STORY.replace("3", "5"), "answer": 4}])
    held_out = write_rows("test.jsonl", [*SUMS[19:], {"question": STORY, "answer": 2}])
    splits = prepare("task=file", f"task.train={train}", f"task.held_out={held_out}", "task.drop_overlap=true")
    dropped, near = splits.warnings
    assert len(splits.train) + len(splits.dev) == 20
    assert re.match(r"Left out 1 .*\n.*train\.jsonl, row 20", dropped)
    assert re.match(r"1 held-out.*\n.*test\.jsonl, row 22 is close to .*train\.jsonl, row 21", near)


def test_a_held_out_problem_cannot_be_a_worked_example(prepare):
    asked = prepare().held_out[0].prompt.splitlines()[-1].removesuffix(" =")
    with pytest.raises(UsageError, match=r"Example 1 .*held_out"):
        prepare(f"task.examples=[{{problem:'{asked}',completion:'1'}}]")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "blank", "answer": " "}, "the answer is blank"),
        ({"question": "unmarked", "answer": "Add them all up to get 7"}, "the answer .* is prose"),
        ({"question": "broken", "answer": "3 + * 4"}, "the answer .* cannot be read"),
        ({"question": "long " * 300, "answer": 1}, "the prompt has 1,5.. tokens"),
    ],
)
def test_an_unusable_row_is_refused_or_skipped_by_name(row, cause, prepare, write_rows):
    task = "task=file", f"task.train={write_rows('all.jsonl', [*SUMS, row])}"
    with pytest.raises(UsageError, match=f"all.jsonl, row 41: {cause}"):
        prepare(*task)
    splits = prepare(*task, "task.skip_invalid=true")
    assert len(splits.train) + len(splits.dev) + len(splits.held_out) == 40
    assert "row 41" in splits.warnings[0]


@pytest.mark.parametrize("chat", ["true", "false"])
def test_planning_counts_the_tokens_that_training_sees(chat, prepare, write_rows, tiny_model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    task = "task=file", f"task.train={write_rows('all.jsonl', SUMS)}", f"task.chat={chat}"
    prompts = [encode_prompt(tokenizer, problem) for problem in prepare(*task).train]
    assert all(prompt[0] == 0 and prompt.count(0) == 1 for prompt in prompts)
    longest = max(map(len, prompts))
    prepare(*task, f"decoding.max_prompt_tokens={longest}")
    with pytest.raises(UsageError, match=f"has {longest} tokens"):
        prepare(*task, f"decoding.max_prompt_tokens={longest - 1}")
    with pytest.raises(UsageError, match="context of 2,048"):
        prepare(*task, f"decoding.max_tokens={2048 - longest + 1}")


def test_braces_stay_text_and_shots_leave_the_training_split(prepare, write_rows):
    rows = [{"question": f"{{problem}} {{{n}}} ${{seed}}", "answer": f"So.\n#### {n}"} for n in range(20)]
    task = "task=gsm8k", f"task.train={write_rows('all.jsonl', rows)}", "task.system=Hi", "task.shots=1"
    splits = prepare(*task)
    system, asked, shown, last = splits.train[0].prompt
    assert system == Message("system", "Hi")
    assert last.content.startswith(f"{{problem}} {{{splits.train[0].answer}}} ${{seed}}\n")
    assert last.content.endswith(r"\boxed{}.")
    assert (shown.role, shown.content[:9]) == ("assistant", "So.\n#### ")
    assert asked not in [problem.prompt[-1] for problem in splits.train + splits.dev + splits.held_out]
    assert (
        prepare(*task, "task.chat=false").train[0].prompt == f"Hi\n\n{asked.content} {shown.content}\n\n{last.content}"
    )


def test_a_task_brings_its_own_verifier_and_decoding_and_the_command_line_wins(tiny_config):
    def chosen(*overrides):
        config = tiny_config(*overrides)
        return config.verifier.name, config.decoding.max_tokens, config.decoding.stop

    assert chosen() == ("number", 6, ("\n",))
    assert chosen("task=file") == ("math", 256, ())
    assert chosen("task=countdown", "verifier=exact", "decoding.max_tokens=9") == ("exact", 9, ())


def test_a_users_task_and_verifier_are_a_function_and_a_file_each(tmp_path, tiny_model, prepare):
    from ablation.cli.compose import compose_config

    (tmp_path / "own_words.py").write_text(
        "def problems(count):\n"
        "    return [{'prompt': f'say {n}', 'answer': n, 'key': n // 2} for n in range(count)]\n"
        "def contains(completion, answer, prompt, after):\n"
        "    return answer + after in completion and answer in prompt\n"
    )
    for group, text in ("task", "problems\ncount: 40\nchat: false"), ("verifier", "contains\nafter: x"):
        (tmp_path / group).mkdir()
        (tmp_path / group / "own.yaml").write_text(f"_target_: own_words.{text}\n")
    splits = prepare("task=own", "verifier=own", config_dir=str(tmp_path))
    assert not {int(p.answer) // 2 for p in splits.train} & {int(p.answer) // 2 for p in splits.held_out}
    scorer = Scorer(compose_config(["verifier=own"], str(tmp_path)).verifier, 0, training=True)
    assert scorer.score(Problem("a", "say 7", "7"), ["7x", "7", "8x"])[0] == (1, 0, 0)


def test_planning_does_not_import_torch(tiny_model, write_rows):
    overrides = [f"model.name={tiny_model}", "task=file", f"task.train={write_rows('all.jsonl', SUMS)}"]
    code = (
        "import sys; from ablation.cli.compose import compose_config; from ablation.tasks.prepare import *;"
        "prepare_splits(compose_config(sys.argv[1:]));"
        "assert 'tokenizers' in sys.modules and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *overrides, "decoding.max_prompt_tokens=31"], check=True)
