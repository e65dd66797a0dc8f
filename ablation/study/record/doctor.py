"""What `ablate doctor` found. Times are wall seconds on all of a run's devices, and memory is one rank's, in MiB."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ablation.config import RunConfig
from ablation.errors import UsageError, require
from ablation.storage.files import read_json
from ablation.storage.schema import digest, from_plain, to_plain

DOCTOR = "doctor.json"


@dataclass(frozen=True)
class Finding:
    subject: str
    passed: bool
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        line = f"{'PASS' if self.passed else 'FAIL'} {self.subject}: {self.detail}"
        return line if self.passed or not self.fix else f"{line}\n  Fix: {self.fix}"


@dataclass(frozen=True, kw_only=True)
class Measured:
    """One implementation."""

    name: str
    startup_seconds: float  # from the launch until a step can begin, its engine's start included
    step_seconds: float  # on the task, with the baseline's settings
    longest_step_seconds: float  # with the largest settings of any arm, and every row at its longest
    peak_memory_mb: float  # of the GPU, or of the process if there is none; the longest step included
    peak_host_memory_mb: float


@dataclass(frozen=True, kw_only=True)
class Examination:
    setup: dict[str, Any]  # by `setup_of`
    findings: tuple[Finding, ...] = ()
    device: str = ""  # its name
    device_type: str = ""
    device_memory_mb: float | None = None  # of a GPU
    evaluation_seconds: float | None = None  # of one run, its suites included; scaled up from some dev items
    checkpoint_seconds: float | None = None
    implementations: dict[str, Measured] = field(default_factory=dict)  # by `implementation_key`; none that failed

    @property
    def passed(self) -> bool:
        return bool(self.findings) and all(finding.passed for finding in self.findings)


def implementation_key(config: RunConfig) -> str:
    return digest(config.as_run().stage_settings(1))


def setup_of(config: RunConfig) -> dict[str, Any]:
    """The settings of a planned baseline that its costs depend on, beside its implementation."""
    runtime, sampling, decoding = config.runtime, config.sampling, config.for_training().decoding
    return to_plain(
        {
            "model.name": config.model.name,
            "model.lora.rank": config.model.lora.rank,
            "task": config.task.name,
            "decoding.max_tokens": config.decoding.max_tokens,
            "the length of training": decoding.max_tokens,
            "sampling.group_size": sampling.group_size,
            "sampling.prompts_per_step": sampling.prompts_per_step,
            "objective.iterations": config.objective.iterations,
            "a reference model": config.objective.beta > 0,
            **{f"eval.{key}": getattr(config.eval, key) for key in ("items", "samples", "engine")},
            **{f"runtime.{key}": getattr(runtime, key) for key in ("precision", "devices", "nodes", "sharding")},
        }
    )


def read_examination(path: Path) -> Examination:
    """`path` is the file, or the folder that holds it."""
    path = path / DOCTOR if path.is_dir() else path
    require(path.is_file(), f"study.measured names {path}, which is not a file. Run `ablate doctor` to make one.")
    try:
        return from_plain(Examination, read_json(path), str(path))
    except UsageError as error:
        raise UsageError(f"study.measured takes the file that `ablate doctor` wrote. {error}") from error
