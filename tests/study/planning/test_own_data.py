"""Arms that train on data of their own, from planning to resume, extend and reuse."""

import shlex
from functools import partial
from pathlib import Path
from random import Random

import pytest

import ablation
from ablation.cli.arms import read_requests
from ablation.cli.main import dispatch
from ablation.errors import UsageError
from ablation.storage.files import read_json, read_lines
from ablation.study.planning.frozen import check_unchanged
from ablation.study.planning.sweep import draft_sweep
from ablation.study.store import read_study
from ablation.tasks.store import source_path, training_problems
from ablation.tasks.sums import sums

OWN_OPTIONS = str(Path(__file__).parents[1] / "own_options")
TASK = "task=file", "verifier=number", "task.train=task.csv", "task.chat=false", "budget.steps=9", "seed=0,1,2"
POCKET = "model=pocket", "task=sums"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """In the working folder."""
    monkeypatch.chdir(tmp_path)
    for name, start in {"task": 100, "a": 200, "b": 300}.items():
        lines = (f"last digit of {n}0{n % 7},{n % 7},{name}\n" for n in range(start, start + 40))
        (tmp_path / f"{name}.csv").write_text("question,answer,level\n" + "".join(lines))
    return tmp_path


@pytest.fixture
def draft(tiny_model):
    shared = f"model.name={tiny_model}", "runtime.device=cpu", "budget.hours=1"
    return lambda *words, folder=None: draft_sweep(read_requests([*shared, *words], folder), fetch_weights=False)


def finished(rehearse, *overrides):
    play = rehearse(*TASK, *overrides)
    play.pass_checks()
    play.train(lambda job: 0.3 + job.seed / 10)
    return play


def trains_on(study, name):
    problems = training_problems(study.plan.arm(2, name).config.sampling, study.folder / "splits")
    return {problem.difficulty for problem in problems}


def test_a_changed_file_or_frozen_copy_stops_resume_and_a_missing_file_does_not(rehearse, files):
    study = rehearse(*TASK, "sampling.data=task,a.csv").study
    (files / "a.csv").write_text("question,answer\nother,1\n")
    with pytest.raises(UsageError, match=r"a.csv has changed.* Put it back"):
        dispatch(["resume", str(study.folder)])
    (files / "a.csv").unlink()
    assert "a.csv is gone" in check_unchanged(study)[0]
    assert trains_on(study, "sampling.data=a.csv") == {"a"}
    own, other = (arm.config.sampling.frozen_data[0].stored for arm in reversed(study.plan.stage(2)))
    source_path(study.folder / "splits", own).write_bytes(source_path(study.folder / "splits", other).read_bytes())
    for start in partial(dispatch, ["resume", str(study.folder)]), partial(trains_on, study, "sampling.data=a.csv"):
        with pytest.raises(UsageError, match=r"frozen copy of a\.csv, is missing or has changed"):
            start()


def test_a_report_names_files_from_the_working_folder(rehearse, files, blank_figures):
    folder = finished(rehearse, "sampling.data=a.csv,[task,b.csv]").study.folder
    assert dispatch(["report", str(folder)]) == 0
    assert 'sampling.data=["task", "b.csv"]' in (folder / "report.md").read_text(encoding="utf-8").replace("\\", "")
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert ">b.csv<" in page and str(files) not in page


def test_extend_seals_and_freezes_new_data_from_any_folder(rehearse, extend, stored, files, monkeypatch):
    play = finished(rehearse, "sampling.data=a.csv,task")
    (files / "elsewhere").mkdir()
    monkeypatch.chdir(files / "elsewhere")
    monkeypatch.setenv("HOME", str(files))
    (files / "elsewhere" / "a.csv").write_bytes((files / "b.csv").read_bytes())
    (files / "copy.csv").write_bytes((files / "task.csv").read_bytes())
    before = stored(play.study.folder)
    with pytest.raises(UsageError, match=r"copy.csv in sampling.data. The splits overlap"):
        extend(play, "sampling.data=a.csv,../copy.csv", "budget.hours=1")
    with pytest.raises(UsageError, match="already has"):
        extend(play, "sampling.data='~/a.csv'", "budget.hours=1")
    assert stored(play.study.folder) == before

    extend(play, "sampling.data=a.csv", "sampling.group_size=4", "budget.hours=1")
    assert trains_on(play.study, "sampling.data=a.csv,sampling.group_size=4") == {"b"}
    assert {job.arm.added for job in play.train(lambda job: 0.5)} == {1}  # the baseline's runs still serve
    assert check_unchanged(play.study) == []

    for name in "task.csv", "a.csv":  # an arm that keeps the baseline's data needs no file
        (files / name).unlink()
    extend(play, "objective=dr_grpo", "budget.hours=1")
    assert trains_on(play.study, "objective=dr_grpo") == {"a"}
    play.train(lambda job: 0.5)
    with pytest.raises(UsageError, match=r"sealed against .* Cannot read task.csv"):
        extend(play, "sampling.data=../b.csv", "budget.hours=1")


def test_runs_are_reused_by_the_content_of_their_data(rehearse, rehearse_in, draft, files):
    earlier = finished(rehearse, "sampling.data=[],a.csv").study
    (files / "a.csv").rename(files / "renamed.csv")
    (files / "a.csv").write_bytes((files / "b.csv").read_bytes())
    plan = draft(*TASK, "sampling.data=task.csv,renamed.csv,a.csv", f"study.reuse=[{earlier.folder}]")[""].plan
    assert {job.arm.name for job in plan.paid_jobs if job.kind == "run"} == {"sampling.data=a.csv"}
    assert "differs in the training data." in " ".join(plan.reuse_notes)
    assert earlier.plan.hashes == rehearse_in(files / "plain", *TASK).study.plan.hashes


@pytest.mark.parametrize("sweep", ["task.train=task.csv,[a.csv,b.csv]", "task.template='{problem}','Q, {problem}'"])
def test_a_sweep_that_would_compare_nothing_gives_the_command_that_does(sweep, draft):
    with pytest.raises(UsageError, match="would compare nothing") as refusal:
        draft(*TASK, sweep)
    name, flag, *words = shlex.split(str(refusal.value).splitlines()[-1])
    (first, second), data = (found := draft(*words)[""]).plan.stage(2), found.training
    assert (name, flag) == ("ablate", "-m") and data.problems(first.config)[0].prompt == found.splits.train[0].prompt
    assert data.problems(second.config)[0].prompt != found.splits.train[0].prompt
    assert len(draft(*TASK, sweep, "objective=grpo,dr_grpo")) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sampling.levels=[a]"], "leaves no problem of b.csv"),
        (["sampling=scripted", "sampling.mix=[1,2]"], "nothing would hold it to sampling.mix"),
        (["sampling.data=[a.csv,./a.csv]"], "twice"),
        (["model=pocket", "model.name=builtin/pocket", "task.train=sums.csv"], "Change sampling.data"),
    ],
)
def test_what_planning_refuses(words, message, draft, files):
    write_sums(files / "sums.csv", 40)
    with pytest.raises(UsageError, match=message):
        draft(*TASK, "sampling.data=[a.csv,b.csv]", *words, folder=OWN_OPTIONS)


def test_memory_is_estimated_for_an_arms_own_prompts(draft):
    from ablation.study.budget.memory import run_memory

    plan = draft(*TASK, f"sampling.template='{{problem}}','{'long ' * 150}{{problem}}'")[""].plan
    usual, long = (run_memory(arm.config, plan.sizing, "cpu").host for arm in plan.stage(2))
    assert long > usual


def write_sums(path, count, errors=(0,)):
    items, random = sums(terms=[4, 5, 6], sizes={"train": count, "dev": 2, "held_out": 2}).splits["train"], Random(0)
    lines = (f"{item.prompt},{int(item.answer) + random.choice(errors)}\n" for item in items)
    path.write_text("question,answer\n" + "".join(lines))


@pytest.mark.long
def test_right_answers_beat_the_same_problems_with_wrong_ones(files):
    write_sums(files / "right.csv", 1000)
    write_sums(files / "wrong.csv", 1000, errors=(-2, -1, 1, 2))
    words = [*POCKET, "sampling.data=wrong.csv,right.csv", "seed=0,1,2,3,4", "budget.hours=1"]
    tables = ablation.run_study(words, folder=files / "study")
    (comparison,) = read_json(files / "study" / "verdict.json")["comparisons"]
    assert (comparison["arm"], comparison["verdict"]) == ("sampling.data=right.csv", "better")
    assert tables.steps["pass_rate/right.csv"].mean() > tables.steps["pass_rate/wrong.csv"].mean()
    assert "pass_rate/wrong.csv" in (files / "study" / "appendix.md").read_text().replace("\\", "")


@pytest.mark.long
@pytest.mark.parametrize("choice", [["trainer=trl"], ["runtime.devices=2", "sampling=curriculum"]])
def test_a_single_run_logs_each_source_of_a_mix_and_can_be_scored_again(choice, ablate, files):
    write_sums(files / "mine.csv", 50)
    data = "sampling.data=[task,mine.csv]", "sampling.mix=[1,1]", "sampling.template='0+{problem}='"
    ablate.run(*POCKET, *data, *choice, "budget.steps=3", "eval.items=8", "hydra.run.dir=run")
    assert read_study(files / "run").runs[0].result.status == "completed"
    for step in read_lines(files / "run" / "steps.jsonl"):
        rates = step["source_pass_rates"]
        assert (rates["task"] + rates["mine.csv"]) / 2 == pytest.approx(step["pass_rate"])
    assert all(line["prompt"].startswith("0+") for line in read_lines(files / "run" / "samples.jsonl"))
    (files / "seen.csv").write_text("question,answer\n" + "1+1,2\n" + (files / "mine.csv").read_text().split()[1])
    assert "suite overlaps" in ablate.run("eval", "run", "task.suites.seen=seen.csv", status=2)
