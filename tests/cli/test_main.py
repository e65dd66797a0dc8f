import subprocess
import sys

import pytest

from ablation.cli.main import COMMANDS, main


@pytest.fixture
def ablate(monkeypatch, tmp_path, capsys, tiny_model):
    """Runs the command in this process, and returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    monkeypatch.setenv("COMP_LINE", "ablate plan kernel=f")
    monkeypatch.setattr("hydra._internal.hydra.configure_log", lambda *_: None)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["ablate", *line.replace("TINY", f"model.name={tiny_model}").split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("kernal=fused", "There is no key 'kernal'. Did you mean 'kernel'?"),
        ("lr=1", "Did you mean 'optimizer.lr'?"),
        ("-m objective=grpo,dr_gpro", "Did you mean 'dr_grpo'?"),
        ("-m sampling.group_size=8,1", "group_size must be at least 2"),
        ("-m TINY study=quick budget.hours=0.001", "The smallest that would do is budget.hours="),
        ("budget.hours=nan", "budget.hours must be above 0"),
        ("-m model.name=./no/such/folder", "Cannot find the model"),
        ("-m model.name=.", "has no config.json"),
        ("-m budget.hours=4,8", "hydra/sweeper=basic"),
        ("TINY objective.minibatches=3", "does not divide the 8 groups"),
        ("reward=trl", "add reward.functions="),
        ("eval", "Name the model first"),
        ("-m +study.stage2.long=[decoding.max_tokens\\=9] +study.stage2.short=[]", "changes decoding"),
        ("-m TINY kernel._target_=no_such.Kernel", "Cannot import _target_"),
        ("-m seed=1,1", "repeated"),
        ("-m optimizer.lr=interval(0,1)", "lists no values"),
        ("-m seed=range(1000000000)", "at most 10000"),
        ("-m TINY kernel=triton runtime.device=cpu", "interpreter"),
        ("-m TINY trainer=trl sampling=uniform,refill", "trainer=trl cannot run this"),
        ("hydra/launcher=submitit_slurm", "Add -m"),
        ("hydra.launcher.partition=a", "hydra/launcher=submitit_slurm"),
        ("study=quick", "Use -m"),
        ("seed=0,1", "Add -m"),
        ("seed=" + "[" * 500, "nests deeper"),
        ("optimizer.lr=${nothing}", "Cannot resolve optimizer.lr"),
        ("--config-dir nowhere", "needs a folder"),
        ("--fast", "no flag --fast"),
        ("-m TINY seed=0,1,2 budget.run_hours=0.1", "it buys no whole look"),
        ("-m TINY budget.run_hours=0.0001", "would do is budget.run_hours="),
        ("-m study.looks=0", "study.looks must be from 1"),
        ("-m study.tune=[optimizer.lr]", "which is not swept. Add its candidates"),
        ("-m study.tune=[optimizer.lrr] optimizer.lr=1,2", "Did you mean 'optimizer.lr'?"),
        ("-m study.tune=[kernel] kernel=fused,reference", "It takes keys of objective"),
        ("-m study.tune=[optimizer.lr] optimizer.lr=1e-5,0.00001", "all different"),
        ("-m TINY study.tune=[optimizer.lr] optimizer.lr=1,2 task.sizes.dev=0", "task.sizes.dev must be"),
        ("-m TINY study.tune=[optimizer.lr] optimizer.lr=1,2 eval.dev_items=1", "chooses on the dev split"),
        ("study.tune=[optimizer.lr]", "Only the study sweeper"),
        ("-m TINY study.prior=nowhere", "study.prior must be a number or an earlier study's folder"),
        ("plan study.prior=3", "at most 0.5"),
        ("extend . budget.hours=2", "holds no study"),
        ("stauts here", "Did you mean 'status'?"),
        ("status .", "holds no study"),
        ("resume . budget.hours=2", "frozen plan"),
        ("sta\x1b[2Jtus", "sta\\x1b[2Jtus"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing_behind(ablate, tmp_path, line, message):
    status, printed = ablate(line)
    assert status == 2 and message in printed and printed.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_single_run_refuses_in_one_message_too(ablate):
    status, printed = ablate("model.name=./no/such/folder")
    assert status == 2 and "Cannot find the model" in printed and printed.count("\n") == 1


def test_the_smallest_budget_that_a_refusal_names_is_accepted(ablate):
    _, refusal = ablate("plan TINY seed=0,1,2 budget.hours=0.001")
    smallest = float(refusal.partition("would do is budget.hours=")[2].partition(". ")[0])
    assert ablate(f"plan TINY seed=0,1,2 budget.hours={smallest}")[0] == 0
    assert ablate(f"plan TINY seed=0,1,2 budget.hours={0.85 * smallest}")[0] == 2


def test_an_own_option_that_a_shipped_one_would_hide_is_refused(ablate, tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "quick.yaml").write_text("seeds: [7]\n")
    assert "Rename it" in ablate("plan study=quick --config-dir .")[1]


def test_help_shows_every_command_and_option(ablate):
    status, printed = ablate("--help")
    assert status == 0 and all(f"ablate {command}" in printed for command in COMMANDS)
    assert "objective=cispo|dapo|dr_grpo|grpo|gspo|kl_cov|rloo" in printed


def test_hydras_own_flags_work(ablate):
    assert "group_size: 3" in ablate("-m objective=dapo,grpo --cfg job sampling.group_size=3")[1]
    assert ablate("-sc query=bash") == (0, "kernel=fused\n")


def test_help_and_plan_do_not_import_torch(tiny_model):
    program = (
        "import sys; from ablation.cli.main import dispatch; dispatch(['--help']); assert 'hydra' not in sys.modules; "
        f"dispatch(['plan', 'model.name={tiny_model}']); import ablation.cli.status, ablation.study.launch.supervisor; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-P", "-c", program], check=True, capture_output=True)


@pytest.mark.parametrize("entry", ["import ablation.cli.main", "from ablation import run_study"])
def test_the_hubs_usage_reports_are_off(monkeypatch, entry):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    program = f"{entry}; from huggingface_hub import constants; assert constants.HF_HUB_DISABLE_TELEMETRY"
    subprocess.run([sys.executable, "-P", "-c", program], check=True, capture_output=True)
