import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.system
def test_the_wheel_holds_every_file_and_runs_a_sweep_outside_the_checkout(tmp_path, tiny_model):
    source, installed = tmp_path / "source", tmp_path / "installed"
    folders = ("ablation", "conf", "kernels", "verifiers")
    for name in folders:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = [path.relative_to(source).as_posix() for path in source.glob("*/**/*") if path.is_file()]
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check"]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(installed)

    places = {"ablation": "ablation/", "conf": "ablation/conf/", "kernels": "", "verifiers": ""}
    wanted = [places[top] + rest for top, _, rest in (name.partition("/") for name in expected)]
    assert [name for name in wanted if not (installed / name).is_file()] == []
    assert not (installed / "kernels").exists() and not (installed / "verifiers").exists()

    # Only the sweeper gives this refusal.
    program = f"import ablation.conf as c, ablation.cli.main as m; assert {str(installed)!r} in c.__file__; m.main()"
    command = [
        sys.executable,
        "-P",
        "-c",
        program,
        "-m",
        "study=quick",
        f"model.name={tiny_model}",
        "budget.hours=1e-4",
    ]
    environment = os.environ | {"PYTHONPATH": str(installed)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert "does not buy each of" in done.stderr
