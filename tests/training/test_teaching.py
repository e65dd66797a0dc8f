import json
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import pytest

from ablation.cli.compose import compose_config
from ablation.config import ModelConfig, pocket
from ablation.errors import UsageError
from ablation.model.policy import load_policy
from ablation.storage.schema import digest
from ablation.study.planning.model_files import find_model, fingerprint
from ablation.tasks.sums import lessons, sums
from ablation.training.teaching import teach

POCKET = "model=pocket", "task=sums"
MODEL, BRIEF = ModelConfig(name=pocket.NAME), replace(pocket.RECIPE, steps=2, batch=4)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder():
    return pocket.described_folder(MODEL)


def terms(prompt):
    return tuple(sorted(prompt.removesuffix("=").split("+")))


def test_no_lesson_is_a_dev_or_held_out_problem_in_any_order():
    recipe = pocket.RECIPE
    taught = {terms(prompt) for prompt, _ in islice(lessons(recipe), recipe.steps * recipe.batch)}
    splits = sums(terms=[4, 5, 6], sizes={"train": 256, "dev": 256, "held_out": 512}).splits
    seen = {split: taught & {terms(item.prompt) for item in items} for split, items in splits.items()}
    assert seen["train"] and not seen["dev"] and not seen["held_out"]


def test_other_lessons_are_another_edition():
    """A cache that holds the old model must not pass for the new one."""
    assert (pocket.RECIPE.edition, digest([*islice(lessons(pocket.RECIPE), 200)])[:12]) == (1, "e8c9ab1e99c5")


def test_another_recipe_has_another_folder_and_refuses_the_old_plans(folder, monkeypatch):
    pinned = find_model(MODEL, fetch_weights=False).config
    monkeypatch.setattr(pocket, "RECIPE", BRIEF)
    assert pocket.described_folder(MODEL) != folder
    with pytest.raises(UsageError, match="release that planned it"):
        find_model(pinned, fetch_weights=False)


def test_teaching_again_gives_the_same_model_and_other_weights_show(folder):
    def taught(recipe):
        (folder / pocket.WEIGHTS).unlink(missing_ok=True)
        teach(folder, recipe)
        return fingerprint(find_model(MODEL, fetch_weights=True))

    assert taught(BRIEF) == taught(BRIEF) != taught(replace(BRIEF, seed=1))


def test_the_first_to_finish_teaching_is_kept(folder):
    teach(folder, BRIEF)
    first = (folder / pocket.WEIGHTS).read_bytes()
    teach(folder, replace(BRIEF, seed=1))
    assert (folder / pocket.WEIGHTS).read_bytes() == first


def test_teaching_that_ends_while_it_writes_leaves_no_weights_and_a_job_does_not_teach(folder, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        teach(folder, BRIEF)
    with pytest.raises(UsageError, match="`ablate resume` teaches it again"):
        load_policy(find_model(MODEL, fetch_weights=False).config, compose_config(POCKET).runtime)


def test_a_cache_that_cannot_be_written_is_named(cache):
    cache.touch()
    with pytest.raises(UsageError, match="XDG_CACHE_HOME"):
        find_model(MODEL, fetch_weights=False)


def test_the_command_line_wins_over_what_the_model_brings():
    brought, given = compose_config(POCKET), compose_config(["optimizer.lr=0.1", "budget.steps=null", *POCKET])
    assert (brought.optimizer.lr, brought.budget.steps) == (3e-4, 30)
    assert (given.optimizer.lr, given.budget.steps) == (0.1, None)


def test_planning_neither_teaches_nor_imports_torch(cache):
    program = f"import sys, ablation.cli.main as m; m.dispatch({['plan', *POCKET]}); assert 'torch' not in sys.modules"
    planned = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert planned.returncode == 0 and "206,208 parameters" in planned.stdout, planned.stderr
    assert not list(cache.rglob(pocket.WEIGHTS))


@pytest.mark.system
def test_the_model_is_taught_on_first_use_and_then_learns(ablate, tmp_path):
    assert "Teaching the pocket model" in ablate.run(*POCKET, "hydra.run.dir=run")
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert 0.15 < result["base_held_out_success"] < 0.35
    assert result["held_out_success"] > result["base_held_out_success"] + 0.1
