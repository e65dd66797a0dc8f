"""Runs a plan's probes one after another, where its jobs would run, and keeps `doctor.json` up to date."""

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ablation.storage.files import write_json
from ablation.study.doctor.fixes import KILLED, TIMED_OUT, fix_for
from ablation.study.doctor.probes import PLANNED, Probe, ProbeReading, estimated_mb, probe_file, probes_of, scratch
from ablation.study.launch.worker_command import on_ranks, worker_environment
from ablation.study.record.doctor import DOCTOR, Examination, Finding, Measured, implementation_key, setup_of
from ablation.study.record.ledger import Ending
from ablation.study.record.plan import Plan, read_plan
from ablation.study.record.processes import STARTED_AT, kill_descendants, python_command
from ablation.study.record.results import read_record

UNFINISHED = Finding("doctor", False, "It has not finished.", "Wait for it, or run it again.")

_PROBE = "ablation.study.doctor.probe"
_MEETING_SECONDS = 300.0  # to import torch from a slow disk, and to connect


def examine(folder: Path) -> Iterator[Finding]:
    """Yields each finding as it is made. `folder` holds the planned study."""
    plan = read_plan(folder / PLANNED)
    found, values = Examination(setup=setup_of(plan.config), device_type=plan.device), dict[str, dict[str, float]]()
    try:
        for number, probe in enumerate(probes_of(plan)):
            if probe.kind == "resume" and found.checkpoint_seconds is None:
                continue
            reading = _read(folder, plan, number, probe)
            found = _with_reading(found, plan, probe, reading, values.setdefault(probe.arm, {}))
            write_json(folder / DOCTOR, replace(found, findings=(*found.findings, UNFINISHED)))
            yield from reading.findings
            if probe.kind == "device" and not found.passed:  # every other probe would fail for the same reason
                break
        write_json(folder / DOCTOR, found)
    finally:
        shutil.rmtree(scratch(folder), ignore_errors=True)


def time_limit(plan: Plan, probe: Probe) -> float:
    patience = plan.config.budget.watchdog_seconds
    return min(patience, _MEETING_SECONDS) if probe.kind == "device" else patience


def _read(folder: Path, plan: Plan, number: int, probe: Probe) -> ProbeReading:
    runtime, log, limit = plan.config.runtime, probe_file(folder, number, "log"), time_limit(plan, probe)
    arguments = _PROBE, folder, number
    command = on_ranks(runtime, *arguments) if runtime.world_size > 1 else python_command(*arguments)
    log.parent.mkdir(exist_ok=True)
    with log.open("wb") as output:
        status = _run(command, plan, output.fileno(), limit)
    if status == 0 and (reading := read_record(ProbeReading, probe_file(folder, number, "json"))):
        return _with_memory(reading, plan, probe)
    if status is None:
        cause = f"{TIMED_OUT} in {limit:.0f} s."
    elif status == -signal.SIGKILL or b"Signal 9 (SIGKILL)" in log.read_bytes().partition(b"Root Cause")[2]:
        cause = f"{KILLED}."
    elif ending := read_record(Ending, probe_file(folder, number, "failure.json")):
        cause = str(ending.cause)
    else:
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        cause = f"Its process ended with status {status}. {last}"
    fix = fix_for(cause, probe.kind == "device" and runtime.world_size > 1)
    return ProbeReading(findings=(Finding(probe.subject, False, cause, f"{fix} See {log}".lstrip()),))


def _run(command: list[str], plan: Plan, output: int, limit: float) -> int | None:
    """Its exit status, or None if it ran out of time."""
    environment = worker_environment(plan) | {STARTED_AT: repr(time.time())}
    directory = plan.working_dir if Path(plan.working_dir).is_dir() else None
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, cwd=directory
    )
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            kill_descendants(process.pid)
            process.kill()
            process.wait()


def _with_memory(reading: ProbeReading, plan: Plan, probe: Probe) -> ProbeReading:
    if probe.kind != "longest":
        return reading
    peak, host = (reading.values[key] / 1024 for key in ("peak_memory_mb", "peak_host_memory_mb"))
    detail = f"{peak:.1f} GiB a rank, against an estimate of {estimated_mb(plan, probe.config) / 1024:.1f}"
    detail += f"; {host:.1f} GiB on the host" if plan.device == "cuda" else ""
    return replace(reading, findings=(*reading.findings, Finding(f"memory of {probe.arm}", True, detail)))


def _with_reading(
    found: Examination, plan: Plan, probe: Probe, reading: ProbeReading, of_arm: dict[str, float]
) -> Examination:
    """`of_arm` gathers the values of one implementation's probes."""
    values, findings = dict(reading.values), [replace(one, fix="") if one.passed else one for one in reading.findings]
    found = replace(
        found,
        findings=(*found.findings, *findings),
        device=reading.device or found.device,
        device_memory_mb=values.pop("device_memory_mb", found.device_memory_mb),
        checkpoint_seconds=values.pop("checkpoint_seconds", found.checkpoint_seconds),
        evaluation_seconds=values.pop("evaluation_seconds", found.evaluation_seconds),
    )
    of_arm |= {key: max(value, of_arm.get(key, 0.0)) for key, value in values.items()}
    if {"step_seconds", "longest_step_seconds"} <= of_arm.keys() and all(one.passed for one in findings):
        measured = {implementation_key(probe.config): Measured(name=probe.arm, **of_arm)}
        found = replace(found, implementations=found.implementations | measured)
    return found


if __name__ == "__main__":
    for finding in examine(Path(sys.argv[1])):
        print(finding, flush=True)
