"""`ablate import-runs`: what it reads, what it asks, and the folder that it leaves."""

import json
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import ablation
from ablation.analysis.forecast import read_prior
from ablation.analysis.imported import judge_import
from ablation.cli.main import dispatch
from ablation.config import StudyConfig
from ablation.errors import UsageError
from ablation.report.tables import to_csv
from ablation.study.importing.gather import gather
from ablation.study.importing.options import ImportOptions

EXAMPLE = Path(__file__).parents[2] / "multirun" / "example"
ENDS = {"grpo": [0.40, 0.42, 0.41], "new": [0.50, 0.53, 0.50]}
RUNS = {(arm, seed): {0: 0.1, 50: end / 2, 100: end} for arm in ENDS for seed, end in enumerate(ENDS[arm])}
COMMAND = ["import-runs", "runs.csv", "--baseline", "grpo", "--out", "out"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def long(runs=RUNS, header="arm,seed,step,success", cell=str, more=""):
    rows = [f"{arm},{seed},{step},{cell(y)}" for (arm, seed), own in runs.items() for step, y in own.items()]
    return [save("runs.csv", "\n".join([header, *rows, more]))]


def wide(metric=" - eval/accuracy", name="{}-seed{}", spread=0.0):
    ends = {"": 0, "__MIN": -spread, "__MAX": spread}
    columns = {
        name.format(*run) + metric + end: pd.Series(own) + shift
        for run, own in RUNS.items()
        for end, shift in ends.items()
    }
    return [save("wandb.csv", pd.DataFrame(columns).to_csv(index_label="Step"))]


def verl(variable="acc"):
    def line(step, y):
        logged = {f"val-core/gsm8k/{variable}/{kind}": y for kind in ("mean@4", "best@4/mean", "maj@4/std")}
        return json.dumps(
            {
                "step": step,
                "data": logged | {"critic/score/mean": 0.9, "training/global_step": step} if step else logged,
            }
        )

    return [
        save(f"logs/{a}_s{s}.jsonl", "\n".join(line(*point) for point in own.items())) for (a, s), own in RUNS.items()
    ]


def trl():
    for (arm, seed), own in RUNS.items():
        history = [{"step": step, key: y} for step, y in own.items() for key in ("reward", "eval_rewards/right/mean")]
        for step, kept in (50, history[:4]), (100, history):
            state = {"global_step": step, "log_history": kept, "stateful_callbacks": {}}
            save(f"{arm}/seed{seed}/checkpoint-{step}/trainer_state.json", json.dumps(state))
    return [f"{arm}/seed{seed}" for arm, seed in RUNS]


def read(files, baseline="grpo", **options):
    return gather(files, ImportOptions(baseline=baseline, **options), "")


def compared(files, **options):
    return judge_import(read(files, **options)).comparisons[0]


@pytest.mark.parametrize(
    ("files", "options"),
    [
        (long, {}),
        (lambda: long(cell=lambda y: 100 * y), {}),
        (lambda: long(cell=lambda y: f'"{100 * y:.2f} %"'.replace(".", ",")), {}),
        (lambda: long(more="grpo,0,100,0.4\nnew,0,75,NaN"), {}),
        (
            lambda: long(header="Method,trial,t,x"),
            {"arm_column": "method", "seed_column": "trial", "step_column": "t", "success_column": ["x"]},
        ),
        (wide, {}),
        (lambda: wide(metric="", name="{}_{}"), {}),
        (lambda: wide(name="20%.{}.{}"), {"names": "*.{arm}.{seed}"}),
        (verl, {}),
        (lambda: [f"{a}-seed{s}={file}" for (a, s), file in zip(RUNS, verl(), strict=True)], {}),
        (trl, {"success_column": ["eval_rewards/right/mean"]}),
    ],
)
def test_every_layout_gives_the_same_runs(files, options):
    runs = {
        (run.arm, run.seed): dict(zip(run.steps, run.success, strict=True)) for run in read(files(), **options).runs
    }
    assert runs == {run: pytest.approx(points) for run, points in RUNS.items()}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (trl, "--success-column from: eval_rewards/right/mean"),
        (lambda: verl("reward"), "--success-column from: val-core/gsm8k/reward"),
        (lambda: wide(" - train/accuracy"), "which a training reward is not"),
        (lambda: wide(spread=0.01), "ungrouped"),
        (lambda: wide(name="{}+{}"), "which arm and seed 'grpo\\+0' is.*--names"),
        (lambda: long(header="arm,trial,step,success"), "which seed.*--seed-column.*trial"),
        (lambda: long(header="a,b,c,d"), "no header row such as `arm,seed"),
        (lambda: long(more="new,3,100,52"), "--scale percent"),
        (lambda: long(cell=lambda y: 4 * y), "--scale percent"),
        (lambda: long(more="new,3,100,-0.5"), "row 20: -0.5 is no success"),
        (lambda: long(more="new,3,100,high"), "row 20: success is 'high'"),
        (lambda: long(more="new,,100,0.5"), "row 20 has a score but no seed"),
        (lambda: long(more="new,0,100,0.7"), "0.5 in runs.csv, row 13, and 0.7.*--duplicates"),
        (lambda: long(header="arm,seed,step,success,split", cell="{},train".format), "--where split="),
        (lambda: long(more="new,3,10,0.2"), r"new \(seed 3\) at 10. Choose:\n  --at 100"),
        (lambda: long(more="third,0,10,0.2"), r"third \(seed 0\) at 10"),
        (lambda: long(more="new,3,120,0.6"), "no score near step 100.*--at end"),
        (lambda: [save("a.csv", "step,grpo,new\n0.5,0.3,0.4\n1,0.4,0.5")], "Cannot tell which arm and seed"),
    ],
)
def test_it_asks_where_it_cannot_tell(files, message):
    with pytest.raises(UsageError, match=message):
        read(files())


def test_the_metrics_are_the_last_score_and_the_mean_after_step_0():
    expected = ablation.verdict(*ENDS.values())
    found = compared(long())
    assert (found.verdict, found.difference.low) == ("better", pytest.approx(expected.low))
    assert compared(long(), metric="curve").difference.mean == pytest.approx(0.075)
    assert compared(long(more="new,0,100,0.8"), duplicates="mean").difference.mean == pytest.approx(0.15)


def test_a_table_without_steps_has_one_score_for_each_run():
    rows = "\n".join(f"{arm},{end}" for arm in ENDS for end in ENDS[arm])
    found = compared([save("runs.csv", f"arm,success\n{rows}")])
    assert (found.paired, found.verdict, found.difference.mean) == (False, "better", pytest.approx(0.1))


def test_unequal_seeds_are_all_used_unless_pairs_are_asked_for():
    files = long(more="grpo,7,100,0.45")
    assert (compared(files).paired, compared(files).difference.mean) == (False, pytest.approx(0.09))
    assert compared(files, pairing="shared").difference.mean == pytest.approx(0.1)


def test_an_arm_that_trained_longer_gains_nothing_by_it():
    longer = {("new", seed): {80: end - 0.04, 120: end + 0.04, 300: 0.9} for seed, end in enumerate(ENDS["new"])}
    assert compared(long(RUNS | longer)).difference.mean == pytest.approx(0.1)
    assert compared(long(RUNS | longer), at="end").difference.mean == pytest.approx(0.49)


def test_a_run_that_stopped_early_is_missing_or_diverged():
    files = long(more="new,3,10,0.2\ngrpo,3,100,0.4")
    missing, diverged = compared(files, at=100.0), compared(files, at=100.0, stopped="diverged")
    assert (missing.verdict, missing.missing_seeds) == (None, (3,))
    assert (diverged.verdict, diverged.arm_collapses) == ("mixed", 1)


def test_a_studys_own_tables_give_its_differences(tmp_path, first_example):
    with tarfile.open(EXAMPLE / "records.tar.xz") as archive:
        archive.extractall(tmp_path / "example", filter="data")
    curves = save("curves.csv", to_csv(ablation.load_study("example").curves))
    for study, table in (EXAMPLE, curves), (first_example, str(first_example / "runs.csv")):
        for expected in json.loads((study / "verdict.json").read_bytes())["comparisons"]:
            where = [f"stage={expected['stage']}"]
            findings = judge_import(read([table], expected["baseline"], where=where))
            [found] = [each for each in findings.comparisons if each.arm == expected["arm"]]
            # The first release left no collapses out.
            over_all = expected["all_runs_difference" if study == EXAMPLE else "difference"]
            assert found.all_runs_difference.mean == pytest.approx(over_all["mean"])
            # Where success is low, only the items tell a collapse from the evaluation's noise.
            if study == EXAMPLE and min(expected["arm_success"], expected["baseline_success"]) > 0.5:
                assert found.difference.mean == pytest.approx(expected["difference"]["mean"])


def test_the_folder_stands_alone_and_keeps_names_as_text(blank_figures):
    name = r"=<b>x_$\input"
    runs = {(arm.replace("new", name), seed + 5 * (arm == "new")): own for (arm, seed), own in RUNS.items()}
    long(runs, header="arm,seed,step,reward", more="grpo,0,120,0.9")
    assert dispatch([*COMMAND, "--success-column", "reward"]) == 0
    Path("runs.csv").unlink()
    written = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    Path("out/report.html").unlink()
    assert dispatch(["report", "out"]) == 0 and {path: path.read_bytes() for path in written} == written

    page, verdicts = Path("out/report.html").read_text(), json.loads(Path("out/verdict.json").read_bytes())
    assert "Nothing was gated, sealed or matched by us" in page and "compared at step 100" in page and "<b>" not in page
    assert f"'{name}" in Path("out/runs.csv").read_text()
    assert r"\input" not in Path("out/tables/scoreboard-stage2.tex").read_text()
    studys, [found] = json.loads((EXAMPLE / "verdict.json").read_bytes()), verdicts["comparisons"]
    assert verdicts.keys() >= studys.keys() and found.keys() >= studys["comparisons"][0].keys()
    assert "6 unpaired runs" in found["sentence"] and "not held-out success" in found["sentence"]
    assert list(ablation.load_study("out").comparisons.arm) == [name]
    assert read_prior(StudyConfig(prior="out")).seed == pytest.approx(0.02)
    for command in "status", "resume", "extend", "cancel":
        with pytest.raises(UsageError, match="trained elsewhere"):
            dispatch([command, "out"])
    long()
    with pytest.raises(UsageError, match="not empty"):
        dispatch(COMMAND)


KILLED_AT_A_WRITE = """
import itertools, os, signal, sys
from ablation.cli.main import dispatch
writes = itertools.count()
os.fsync = lambda _: next(writes) == int(sys.argv[1]) and os.kill(os.getpid(), signal.SIGKILL)
dispatch(sys.argv[2:])
assert "torch" not in sys.modules
"""


@pytest.mark.system
def test_a_killed_import_is_finished_by_the_same_command():
    def run(write):
        return subprocess.run([sys.executable, "-c", KILLED_AT_A_WRITE, str(write), *COMMAND], check=False).returncode

    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.*")}

    long()
    assert run(-1) == 0
    Path("out").rename("whole")
    assert [run(write) for write in (0, 1, 8)] == [-signal.SIGKILL] * 3
    assert run(-1) == 0 and run(0) == 0  # the last has nothing to write
    assert files("out") == files("whole")


@pytest.mark.system
def test_the_logs_of_real_trl_runs_import(tiny_model, blank_figures):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def right(completions, **_):
        return [float(text[:1].isalpha()) for text in completions]

    prompts, logged = Dataset.from_dict({"prompt": ["1+1=", "2+2=", "3+3=", "4+4="]}), {}
    for arm, rate in ("grpo", 1e-3), ("fast", 1e-2):
        settings = GRPOConfig(
            output_dir=f"{arm}-seed0",
            learning_rate=rate,
            max_steps=2,
            eval_strategy="steps",
            eval_steps=1,
            per_device_train_batch_size=4,
            num_generations=2,
            max_completion_length=2,
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(str(tiny_model), right, settings, train_dataset=prompts, eval_dataset=prompts)
        trainer.train()
        logged[arm] = [line["eval_reward"] for line in trainer.state.log_history if "eval_reward" in line]
    command = ["import-runs", "grpo-seed0", "fast-seed0", *COMMAND[2:]]
    with pytest.raises(UsageError, match="--success-column from: eval_reward"):
        dispatch(command)
    assert dispatch([*command, "--success-column", "eval_rewards/right/mean"]) == 0
    curves = ablation.load_study("out").curves
    assert list(curves.step) == [1, 2, 1, 2] and list(curves.success) == logged["grpo"] + logged["fast"]


def test_logs_of_different_test_sets_are_not_compared_unasked():
    files = verl()
    for file in (Path(name) for name in files if "new" in name):
        file.write_text(file.read_text().replace("gsm8k", "math"))
    with pytest.raises(UsageError, match="different test sets"):
        gather(files, ImportOptions(baseline="grpo"), "")
    names = tuple(f"val-core/{source}/acc/mean@4" for source in ("gsm8k", "math"))
    assert len(gather(files, ImportOptions(baseline="grpo", success_column=names), "").runs) == 6


def test_a_row_of_means_is_no_run():
    with pytest.raises(UsageError, match="except for mean"):
        gather(long(more="grpo,mean,100,0.41"), ImportOptions(baseline="grpo"), "")


def test_a_seed_before_a_star_keeps_all_its_digits():
    files = wide(name="{}_run12{}_final")
    runs = gather(files, ImportOptions(baseline="grpo", names="{arm}_run{seed}*"), "").runs
    assert {run.seed for run in runs} == {120, 121, 122}
