"""Runs a contest, and gives its medians and ratios as tables and as JSON."""

import sys
from dataclasses import asdict
from statistics import median
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from ablation.bench.contest import Result, run_contest
from ablation.bench.flops import matmul_rate
from ablation.bench.measure import Ratio, paired_ratio
from ablation.bench.settings import SCALED, BenchSettings
from ablation.config import RunConfig
from ablation.errors import require
from ablation.files import write_json
from ablation.head_loss import build_kernel
from ablation.machine import hardware, library_versions
from ablation.model.device import pick_device, pick_precision, prepare_process
from ablation.training.support import uses_trl

# Each is the first contender's time over the second's.
COMPARISONS = (("trl", "fast"), ("trl", "dense"), ("dense", "fast"), (SCALED, "fast"))
PHASES = ("rollout", "update", "step")


def run(kind: str, config: RunConfig, settings: BenchSettings) -> None:
    require(not uses_trl(config), "TRL is a contender already. Drop trainer=trl; bench.contenders=trl times it alone.")
    prepare_process(config.runtime)
    device = pick_device(config.runtime)
    require(
        kind == "rollout" or not build_kernel(config.kernel).is_interpreted(device),
        f"Without a GPU, kernel={config.kernel.name} runs in an interpreter, whose times are not speed. "
        "Use kernel=fused.",
    )
    precision = pick_precision(config.runtime, device)
    rate = matmul_rate(device, precision)
    record: dict[str, Any] = {
        "kind": kind,
        "hardware": hardware(),
        "library_versions": library_versions(),
        "threads": torch.get_num_threads(),
        "matmul_flops_per_second": rate,
        "settings": asdict(settings) | {"json": None},
        "config": config,
        "shapes": {},
    }
    console = Console(markup=False, highlight=False, soft_wrap=True)
    where = f"{torch.get_num_threads()} CPU threads" if device.type == "cpu" else torch.cuda.get_device_name(device)
    console.print(f"{where}, {str(precision).removeprefix('torch.')}: matrices multiply at {rate / 1e9:,.0f} GFLOP/s.")
    for shape, results in run_contest(kind, config, settings, lambda line: print(line, file=sys.stderr)):
        record["shapes"][shape] = summary = summarise(kind, results, rate)
        if settings.json:
            write_json(settings.json, record)
        console.print(_table(shape, summary["contenders"]))
        if summary["ratios"]:
            console.print(_ratio_table(summary["ratios"]))
    interval = "an interval of at least 95%" if settings.repeats >= 6 else "their range (6 repeats give an interval)"
    console.print(
        f"Medians of {settings.repeats} repeats. A ratio is the median of the paired ratios, with {interval}."
    )


def summarise(kind: str, results: dict[str, Result], rate: float) -> dict[str, Any]:
    contenders = {
        name: asdict(result) | {"matmul_share": sum(result.needed_flops) / sum(result.seconds[kind]) / rate}
        for name, result in results.items()
    }
    ratios = {
        f"{slow}/{quick}": {
            phase: paired_ratio(results[quick].seconds[phase], results[slow].seconds[phase])._asdict()
            for phase in PHASES
            if phase in results[quick].seconds
        }
        for slow, quick in COMPARISONS
        if slow in results and quick in results
    }
    return {"contenders": contenders, "ratios": ratios}


def _table(shape: str, contenders: dict[str, dict[str, Any]]) -> Table:
    table = Table(shape)
    for name in contenders:
        table.add_column(name, justify="right")
    results = list(contenders.values())
    for phase in results[0]["seconds"]:
        table.add_row(f"{phase}, s", *(f"{median(result['seconds'][phase]):.3f}" for result in results))
    rows = {
        "peak memory, MiB": ("peak_memory_mb", ",.0f"),
        "share of matmul rate": ("matmul_share", ".1%"),
        "groups with contrast": ("contrast_rate", ".0%"),
        "completion tokens": ("completion_length", ".1f"),
    }
    for label, (key, form) in rows.items():
        if results[0][key] is not None:
            table.add_row(label, *(format(result[key], form) for result in results))
    return table


def _ratio_table(ratios: dict[str, dict[str, dict[str, float]]]) -> Table:
    table = Table("time ratio", *next(iter(ratios.values())))
    for pair, by_phase in ratios.items():
        table.add_row(pair, *(str(Ratio(**ratio)) for ratio in by_phase.values()))
    return table
