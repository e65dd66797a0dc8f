"""Asks the package index whether the documented installs resolve. uv reads metadata alone, and installs nothing."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CONSTRAINTS = ROOT / "constraints.txt"
PYTHONS = ["3.11", "3.12", "3.13"]

pytestmark = pytest.mark.system


def resolve(python, constraints, *extras):
    from uv import find_uv_bin

    command = [find_uv_bin(), "pip", "compile", "pyproject.toml", "--constraints", constraints, *extras]
    # The platform of vLLM's wheels, whichever machine runs the test.
    target = "--python-version", python, "--python-platform", "x86_64-manylinux_2_34"
    plain = "--no-python-downloads", "--system-certs", "--no-annotate", "--no-header"
    mirror = {"UV_DEFAULT_INDEX": os.environ["PIP_INDEX_URL"]} if "PIP_INDEX_URL" in os.environ else {}
    environment = mirror | os.environ
    return subprocess.run([*command, *target, *plain], cwd=ROOT, env=environment, capture_output=True, text=True)


def versions(text):
    pins = (line.partition("==") for line in text.splitlines() if "==" in line)
    return {name.lower().replace("_", "-"): version for name, _, version in pins}


def test_every_supported_python_is_checked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">={PYTHONS[0]},<3.{int(PYTHONS[-1][2:]) + 1}"


@pytest.mark.parametrize("python", PYTHONS)
def test_all_extras_resolve_together_to_the_pinned_versions(python):
    result = resolve(python, CONSTRAINTS, "--all-extras")
    assert result.returncode == 0, result.stderr
    assert versions(CONSTRAINTS.read_text()).items() <= versions(result.stdout).items()


@pytest.mark.parametrize(("python", "name", "version"), [("3.11", "numpy", "2.4.6"), ("3.13", "setuptools", "84.2.1")])
def test_a_pin_that_vllm_excludes_is_caught(tmp_path, python, name, version):
    pins = versions(CONSTRAINTS.read_text()) | {name: version}
    (tmp_path / "constraints.txt").write_text("".join(f"{each}=={pin}\n" for each, pin in pins.items()))
    result = resolve(python, tmp_path / "constraints.txt", "--extra", "vllm")
    assert "No solution found" in result.stderr
    assert name in result.stderr
