"""Templates that name columns, arguments of the chat template, and turns that the model continues."""

import shutil

import pytest
from transformers import AutoTokenizer

from ablation.errors import UsageError
from ablation.records import Message
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.tasks.prompts import PromptRuler, encode_prompt, rendered
from ablation.tasks.store import read_train

ROWS = [{"Set Up": f"take {n}", "question": "and now", "nums": [n, 2], "answer": 100 + n} for n in range(12)]
PLAIN = [{"question": f"say {n}", "answer": n} for n in range(12)]
CHATS = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in PLAIN]
REASONING = (
    "<s>{{ strftime_now('%d %m %Y') }}\n{% for m in messages %}{{ m.role }} {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant {% if enable_thinking is false %}(no thought){% endif %}{% endif %}"
)


def first_row(splits):
    return next(each for each in (*splits.train, *splits.dev, *splits.held_out) if each.source.endswith("row 1"))


@pytest.fixture
def of_rows(prepare, write_rows):
    return lambda rows, *more: prepare("task=file", f"task.train={write_rows('a.jsonl', rows)}", *more)


@pytest.fixture(scope="module")
def reasoning_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("reasoning") / "model")
    (folder / "chat_template.jinja").write_text(REASONING)
    return folder


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{set_up}: {problem}", "take 0: and now"),
        ("{Set Up} of {nums}", "take 0 of [0, 2]"),
        (r"{nums} \boxed{question} \frac{nums}{nums} x^{nums} {} {{nums}}", None),
        ("{set up} {problem} #### {answer}", "take 0 and now #### {answer}"),
        (r"{nums}_{nums}\n{set up}", r"[0, 2]_[0, 2]\ntake 0"),
        ("{set up} gives {row.answer}", "take 0 gives 100"),
    ],
)
def test_a_template_names_columns_and_never_gives_the_answer_away_by_chance(template, prompt, of_rows):
    keys = "task.chat=false", "task.ignore_columns=true", f"task.allow_cheats={'row.answer' in template}"
    splits = of_rows(ROWS, f"task.template='{template}'", *keys)
    assert first_row(splits).prompt == (prompt or r"[0, 2] \boxed{question} \frac{nums}{nums} x^{nums} {} {[0, 2]}")
    assert len(splits.train) + len(splits.dev) + len(splits.held_out) == 12  # they differ in the named columns alone
    assert any("answer" in warning for warning in splits.warnings) == ("answer" in template)


def test_a_cell_is_never_filled_in_again_and_shots_have_their_columns(of_rows):
    rows = [{"a": f"{{b}} {n}", "b": "{problem}", "answer": n} for n in range(12)]
    splits = of_rows(rows, "task.template='{a} {b} ='", "task.chat=false", "task.shots=1")
    shot, asked = splits.train[0].prompt.splitlines()
    assert asked == f"{{b}} {splits.train[0].answer} {{problem}} ="
    assert shot == "{{b}} {0} {{problem}} = {0}".format(shot.split()[-1])


def test_a_misspelt_column_is_reported(of_rows, prepare):
    assert any("Did you mean 'nums'" in each for each in of_rows(ROWS, "task.template='{set up} {numms}'").warnings)
    with pytest.raises(UsageError, match=r"must hold \{problem\}, or the name of a column"):
        of_rows(ROWS, "task.template='{numms}'")
    with pytest.raises(UsageError, match="has no columns"):
        prepare("task.template='{nums}'")


def test_arguments_a_fixed_date_and_a_prefill_reach_planning_and_jobs_alike(
    reasoning_model, tiny_config, write_rows, tmp_path
):
    tokenizer = AutoTokenizer.from_pretrained(reasoning_model)

    def seen(*more):
        data = f"task.train={write_rows('a.jsonl', PLAIN[:1])}", f"task.held_out={write_rows('b.jsonl', PLAIN[1:])}"
        config = tiny_config(f"model.name={reasoning_model}", "task=file", *data, *more)
        splits = prepare_splits(config)
        hashes = write_splits(splits, tmp_path)
        text = tokenizer.decode(encode_prompt(tokenizer, read_train(tmp_path)[0]))
        assert text == PromptRuler(config.model, config.decoding).text(splits.train[0])
        assert splits.warnings == []
        return text, hashes["train"]

    usual, usual_hash = seen()
    assert usual == "<s>01 01 2026\nuser say 0\nassistant "
    changed, changed_hash = seen("task.chat_template_kwargs.enable_thinking=false", "task.chat_date=2024-07-26")
    assert changed == "<s>26 07 2024\nuser say 0\nassistant (no thought)" and changed_hash != usual_hash
    assert seen("task.prefill='so, '")[0] == usual + "so, "


def test_a_think_tag_that_the_template_opens_is_not_opened_twice(of_rows):
    problem = first_row(of_rows(PLAIN, "task.prefill='<think>Well'"))
    assert rendered(problem, lambda *_, **__: "user, assistant<think>\n") == "user, assistant<think>Well"


def test_a_prefill_follows_raw_text_and_messages(of_rows):
    assert first_row(of_rows(PLAIN, "task.prefill=so", "task.chat=false")).prompt == "say 0 so"
    assert first_row(of_rows(CHATS, "task.prefill=so")).prompt[-1] == Message("assistant", "so")


@pytest.mark.parametrize(
    ("rows", "key", "more"),
    [
        (CHATS, "task.template='Q: {problem}'", ()),
        (CHATS, "task.system=Hi", ()),
        (CHATS, "task.shots=2", ()),
        (CHATS, "task.examples=[{problem:a,completion:b}]", ()),
        (CHATS, "task.chat=false", ()),
        (CHATS, "task.continue_last_turn=true", ()),
        (PLAIN, "task.chat_template_kwargs.enable_thinking=false", ()),
        (PLAIN, "task.chat_date=2024-07-26", ()),
        (PLAIN, "task.chat_template_kwargs={a:1}", ("task.chat=false",)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_without_effect_gets_a_warning(rows, key, more, of_rows):
    (warning,) = of_rows(rows, key, *more).warnings
    assert warning.startswith(key.partition("=")[0]) and "no effect" in warning


@pytest.mark.parametrize("key", ["task.split_column=part", "task.choice_answers=from_0"])
def test_a_key_for_files_gets_a_warning_on_a_task_from_code(key, tiny_config):
    before = prepare_splits(tiny_config()).warnings
    (warning,) = set(prepare_splits(tiny_config(key)).warnings) - set(before)
    assert warning.startswith(key.partition("=")[0]) and "not read from a file" in warning


@pytest.mark.parametrize("key", ["task.chat_template_kwargs.tokenize=true", "task.chat_date=yesterday"])
def test_unusable_chat_keys_are_refused(key, tiny_config):
    with pytest.raises(UsageError, match=r"task\.chat_"):
        tiny_config(key)


@pytest.mark.parametrize("name", ["answer", "final_answer", "label"])
def test_no_column_that_holds_the_answer_is_filled_in_beside_the_problem(name, of_rows):
    rows = [row | {"final_answer": row["answer"], "label": row["answer"]} for row in PLAIN]
    splits = of_rows(
        rows, f"task.template='{{problem}} #### {{{name}}}'", "task.answer_column=label", "task.chat=false"
    )
    assert first_row(splits).prompt == f"say 0 #### {{{name}}}"
