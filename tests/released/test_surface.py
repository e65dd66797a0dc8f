"""Every name that the first release offers. `surface.yaml` was read from its source, and never changes."""

import ast
import inspect
import pkgutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from ablation.cli.compose import compose_with_hydra
from ablation.cli.main import dispatch

SURFACE = yaml.safe_load((Path(__file__).parent / "surface.yaml").read_text())
# Presets whose released values were too small for their task.
RAISED = {("budget=quick", "budget.hours"), ("task=gsm8k", "decoding.max_tokens")}
MUST_IMPLEMENT = {
    "ablation_kernels.Kernel": {"logprobs"},
    "ablation.Objective": set(),
    "ablation.training.update.Update": {"micro_batches", "hidden"},
    "ablation.rollout.engine.Rollout": {"sample"},
    "ablation.training.trainer.Trainer": {"train", "state", "restore", "close"},
    "ablation.training.trackers.Tracker": set(),
}


@pytest.mark.parametrize(("name", "parameters"), SURFACE["callables"].items())
def test_a_released_call_still_fits(name, parameters):
    found = pkgutil.resolve_name(name)
    if parameters is None:
        assert found is not None
        return
    then = ast.parse(f"def f({parameters}): ...").body[0].args
    signature = inspect.signature(found)
    now = {key: each for key, each in signature.parameters.items() if key != "self"}
    positional = [each.arg for each in then.args]
    assert list(now)[: len(positional)] == positional
    assert all(now[key].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD for key in positional)
    defaults = dict(zip(reversed(positional), reversed(then.defaults), strict=False))
    defaults |= {each.arg: value for each, value in zip(then.kwonlyargs, then.kw_defaults, strict=True) if value}
    assert {key: repr(now[key].default) for key in defaults} == {k: ast.unparse(v) for k, v in defaults.items()}
    required = [each.arg for each in (*then.args, *then.kwonlyargs) if each.arg not in defaults]
    signature.replace(parameters=list(now.values())).bind(**dict.fromkeys(required))


@pytest.mark.parametrize(("name", "methods"), MUST_IMPLEMENT.items())
def test_a_subclass_needs_no_more_methods_than_it_did(name, methods):
    assert getattr(pkgutil.resolve_name(name), "__abstractmethods__", set()) <= methods


@pytest.mark.parametrize(("option", "values"), SURFACE["options"].items())
def test_a_released_option_keeps_its_keys_and_their_values(option, values):
    overrides = {"config": [], "decoding=default": [option, "task=file"]}  # the default task has its own decoding
    config = OmegaConf.to_container(compose_with_hydra(overrides.get(option, [option])))
    for dotted, value in values.items():
        found = config
        for key in dotted.split("."):
            found = found[key]
        is_overridden = option == "config" and value == "???"
        assert found == value or is_overridden or (option, dotted) in RAISED, dotted


@pytest.mark.parametrize("command", ["plan", "check", "bench", "contrast", "status", "resume", "cancel", "report"])
def test_a_released_command_answers(command, capsys):
    try:
        status = dispatch([command, "--help"])
    except SystemExit as stop:
        status = stop.code
    assert status == 0 and f"ablate {command}" in capsys.readouterr().out


@pytest.mark.parametrize("module", ["study.supervisor", "study.worker", "cli.step", "bench.gpu_check"])
def test_a_module_that_scripts_run_is_still_a_program(module):
    assert 'if __name__ == "__main__":' in Path(find_spec(f"ablation.{module}").origin).read_text()
