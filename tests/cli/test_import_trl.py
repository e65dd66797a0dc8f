import shlex

import pytest

from ablation.cli.compose import compose_config
from ablation.cli.main import dispatch
from ablation.errors import UsageError

RECIPE = """\
model_name_or_path: some-lab/Model-1.5B
dataset_name: some-lab/sums
system_prompt: 'Say "it''s ${oc.env:HOME}", then \\boxed{}.'
use_peft: true
lora_target_modules: all-linear
learning_rate: 3e-6
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
steps_per_generation: 8
max_steps: 100
warmup_steps: 10
lr_scheduler_type: cosine
reward_funcs: [accuracy_reward, get_soft_overlong_punishment, tag_count]
reward_weights: [2, 0.5, 1]
top_entropy_quantile: 0.2
sync_ref_model: false
lerning_rate: 1
output_dir: out
"""


@pytest.fixture
def imported(tmp_path, capsys):
    def run(text, *flags, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        assert dispatch(["import-trl", str(tmp_path / "recipe.yaml"), *flags]) == 0
        printed = capsys.readouterr()
        return compose_config(shlex.split(printed.out)), printed.err

    return run


def test_trls_own_defaults_are_carried(imported):
    config, _ = imported("seed: 1")
    objective, optimizer = config.objective, config.optimizer
    assert (objective.reduction, objective.ratio_bounds, objective.std_scaling) == ("token", (0.8, 1.2), True)
    assert (optimizer.lr, optimizer.schedule, config.decoding.max_tokens) == (1e-6, "linear", 512)
    assert (config.sampling.prompts_per_step, config.sampling.group_size) == (1, 8)


def test_a_recipe_is_carried_and_what_is_not_is_named(imported):
    config, notes = imported(RECIPE, "--devices", "2")
    assert (config.sampling.prompts_per_step, config.objective.minibatches, config.budget.steps) == (16, 4, 25)
    assert (config.optimizer.lr, config.optimizer.warmup, config.optimizer.schedule) == (3e-6, 0.1, "cosine")
    assert (config.model.lora.rank, config.model.lora.alpha, config.model.lora.targets) == (16, 32, ())
    assert config.task.system == 'Say "it\'s ${oc.env:HOME}", then \\boxed{}.'
    assert [(term.name, weight) for term, weight in config.reward.own_terms] == [
        ("accuracy_reward", 2),
        ("get_soft_overlong_punishment", 0.5),
    ]
    lost = " ".join(line for line in notes.splitlines() if line.startswith("Not carried"))
    assert all(key in lost for key in ("tag_count", "top_entropy_quantile", "lerning_rate", "lora_dropout"))
    assert "sync_ref_model" not in lost and "output_dir" not in lost and "output_dir" in notes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(imported, encoding):
    assert imported(RECIPE.replace("\n", "\r\n"), encoding=encoding) == imported(RECIPE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold GRPOConfig's keys"),
        ("a: [", "is not plain YAML"),
        ("a: !!python/name:os.getcwd", "is not plain YAML"),
        ("a: " + "[" * 5000, "is not plain YAML"),
        ("beta: high", "beta must be a number, not 'high'"),
        ("beta: -1", "objective.beta must be at least 0"),
        ("num_generations: 16", "add --devices N"),
        ("num_generations:", "num_generations is empty"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused(imported, text, message):
    with pytest.raises(UsageError, match=message):
        imported(text)


def test_arguments_of_the_chat_template_are_carried(imported):
    config, _ = imported("chat_template_kwargs: {enable_thinking: false, style: 'a, b'}")
    assert config.task.chat_template_kwargs == {"enable_thinking": False, "style": "a, b"}


@pytest.mark.parametrize(("given", "cap"), [("", 0.2), ("epsilon_high: 4", 4)])
def test_cispos_cap_is_the_one_that_trl_would_use(imported, given, cap):
    assert imported(f"loss_type: cispo\n{given}")[0].objective.ratio_bounds == (0, cap)
