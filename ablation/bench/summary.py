"""Runs a contest, and gives its medians and ratios as tables and as JSON."""

import sys
from dataclasses import asdict
from itertools import accumulate
from math import comb
from statistics import median
from typing import Any

import torch

from ablation.bench.contest import Result, matmul_rate, run_contest
from ablation.bench.measure import timed_on
from ablation.bench.settings import SCALED, BenchSettings
from ablation.config import RunConfig
from ablation.errors import require
from ablation.host.machine import hardware, library_versions
from ablation.loss.head import build_kernel
from ablation.model.device import pick_device, pick_precision, prepare_process
from ablation.stats.ratios import cost_ratio, mean_ratio, ratio_text
from ablation.storage.files import write_json
from ablation.text import columns

# Each is the first contender's time over the second's.
COMPARISONS = (("trl", "fast"), ("trl", "dense"), ("dense", "fast"), (SCALED, "fast"))

Pair = tuple[list[float], list[float]]  # the seconds of the second contender and of the first, by repeat


def run(kind: str, config: RunConfig, settings: BenchSettings) -> None:
    require(
        not config.trainer.option.has_own_parts,
        "TRL is a contender already. Drop trainer=trl; bench.contenders=trl times it alone.",
    )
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
    where = f"{timed_on(device)}, {str(precision).removeprefix('torch.')}"
    print(f"{where}: matrices multiply at {rate / 1e9:,.0f} GFLOP/s.")
    for shape, results in run_contest(kind, config, settings, lambda line: print(line, file=sys.stderr)):
        record["shapes"][shape] = summary = summarise(kind, results, rate)
        if settings.json:
            write_json(settings.json, record)
        print(f"\n{_table(shape, summary['contenders'])}", flush=True)
        if pairs := _paired_seconds(results):
            print(f"\n{_ratio_table(pairs)}", flush=True)
    interval = "with its 95% interval" if settings.repeats > 1 else "and two repeats would give it an interval"
    print(f"\nTimes are medians of {settings.repeats} repeats. A ratio is the geometric mean of theirs, {interval}.")


def summarise(kind: str, results: dict[str, Result], rate: float) -> dict[str, Any]:
    contenders = {
        name: asdict(result) | {"matmul_share": sum(result.needed_flops) / sum(result.seconds[kind]) / rate}
        for name, result in results.items()
    }
    ratios, cost_ratios = (
        {
            pair: {phase: fields_of(*seconds) for phase, seconds in by_phase.items()}
            for pair, by_phase in _paired_seconds(results).items()
        }
        for fields_of in (_order_fields, _ratio_fields)
    )
    return {"contenders": contenders, "ratios": ratios, "cost_ratios": cost_ratios}


def _paired_seconds(results: dict[str, Result]) -> dict[str, dict[str, Pair]]:
    return {
        f"{slow}/{quick}": {
            phase: (results[quick].seconds[phase], results[slow].seconds[phase])
            for phase in results[quick].seconds
            if phase != "verify"  # the same code for every contender
        }
        for slow, quick in COMPARISONS
        if slow in results and quick in results
    }


def _ratio_fields(quick: list[float], slow: list[float]) -> dict[str, float | None]:
    if len(quick) < 2:
        return {"mean": mean_ratio(quick, slow), "low": None, "high": None}
    return asdict(cost_ratio(quick, slow))


def _order_fields(quick: list[float], slow: list[float]) -> dict[str, float | None]:
    """For the JSON file alone: the median, and the sign test's bounds."""
    ratios = sorted(after / before for before, after in zip(quick, slow, strict=True))
    tails = accumulate(comb(len(ratios), below) / 2 ** len(ratios) for below in range(len(ratios)))
    trimmed = max(0, sum(tail <= 0.025 for tail in tails) - 1)
    return {"median": median(ratios), "low": ratios[trimmed], "high": ratios[-1 - trimmed]}


def _table(shape: str, contenders: dict[str, dict[str, Any]]) -> str:
    rows, results = [[shape, *contenders]], list(contenders.values())
    for phase in results[0]["seconds"]:
        rows.append([f"{phase}, s", *(f"{median(result['seconds'][phase]):.3f}" for result in results)])
    figures = {
        "peak memory, MiB": ("peak_memory_mb", ",.0f"),
        "share of matmul rate": ("matmul_share", ".1%"),
        "groups with contrast": ("contrast_rate", ".0%"),
        "completion tokens": ("completion_length", ".1f"),
    }
    for label, (key, form) in figures.items():
        if results[0][key] is not None:
            rows.append([label, *(format(result[key], form) for result in results)])
    return columns(rows, numbers=True)


def _ratio_table(pairs: dict[str, dict[str, Pair]]) -> str:
    rows = [[pair, *(ratio_text(*seconds) for seconds in by_phase.values())] for pair, by_phase in pairs.items()]
    return columns([["time ratio", *next(iter(pairs.values()))], *rows], numbers=True)
