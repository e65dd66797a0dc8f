"""`ablate eval MODEL`: score a saved model or adapter, by the evaluation that studies use."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ablation.analysis.success import interval_over_items, reported_metrics
from ablation.cli.arms import changer, is_under
from ablation.cli.compose import compose_config, compose_with_hydra, parse_overrides, split_arguments
from ablation.cli.views import say
from ablation.config import ModelConfig, RunConfig
from ablation.config.support import check_evaluation
from ablation.errors import require
from ablation.records import Evaluation, k_of
from ablation.report.text import number
from ablation.storage.files import write_json
from ablation.study.planning.model_files import find_model
from ablation.study.planning.sweep import require_folder
from ablation.study.record.plan import PLAN, SPLITS, Job
from ablation.study.record.results import MODEL, RESULT
from ablation.study.record.study import Study
from ablation.study.store import read_study
from ablation.tasks.items import listing
from ablation.tasks.leaks import trained_on
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.tasks.store import training_problems
from ablation.tasks.training_data import TrainingData
from ablation.text import columns

HELP = """\
ablate eval MODEL [KEY=VALUE ...] [--config-dir DIR]

Scores a hub id, a model's folder or a LoRA adapter's on the held-out split and the suites. It trains nothing.
It gives sampled and greedy success, and pass@k for k up to eval.samples.
A model that a run saved is scored on that run's task, unless you name another.

  ablate eval outputs/RUN/model
  ablate eval outputs/RUN/model eval.samples=0 task.suites.extra=extra.jsonl
  ablate eval Qwen/Qwen2.5-1.5B-Instruct task=gsm8k eval.items=null eval.samples=16 eval.top_p=0.95
"""
EVALUATION = "evaluation.json"

_TAKEN = ("task", "verifier", "decoding", "study", "eval", "seed", "runtime", "model.revision", "hydra")


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(HELP, end="")
        return 0
    require(argv and ("=" not in argv[0] or Path(argv[0]).is_dir()), "Name the model first: ablate eval MODEL.")
    overrides, config_dir = split_arguments(argv[1:])
    for override in overrides:
        require(_is_of(override, _TAKEN), f"ablate eval trains nothing, so '{override}' would do nothing. Remove it.")
    saved = Path(argv[0]).expanduser()
    name = str(saved / MODEL) if (saved / MODEL).is_dir() and (saved / RESULT).is_file() else argv[0]
    require(
        name != argv[0] or not ((saved / RESULT).is_file() or (saved / PLAN).is_file()),
        f"{saved} holds results, and no model. A study keeps its runs' models, in runs/, with runtime.save_model=true.",
    )
    general = compose_with_hydra([each for each in overrides if _is_of(each, ("hydra", "model"))], config_dir)
    folder = Path(general.hydra.run.dir)
    require_folder(folder)
    require(not (folder / EVALUATION).exists(), f"{folder} already holds an evaluation. Name another hydra.run.dir.")
    study, job = _run_of(Path(name).expanduser()) or (None, None)
    if study and job and not any(override.startswith(("task=", "study=")) for override in overrides):
        say(f"With the task and the evaluation of the run in {study.job_folder(job)}.")
        config = _config_of_run(study, job, overrides, config_dir)
    else:
        config = compose_config(overrides, config_dir)
    check_evaluation(config)
    model = ModelConfig(name=name, revision=general.model.revision)
    config = replace(config, model=find_model(model, fetch_weights=True).config)
    with TemporaryDirectory() as scratch:
        evaluation = _evaluate(config, _splits(config, study, job, Path(scratch)))
    rows = _success(config, evaluation)
    write_json(folder / EVALUATION, vars(evaluation) | {"success": rows, "config": config})
    _show(config, rows)
    say(f"Every item's result: {folder / EVALUATION}")
    return 0


def _run_of(model: Path) -> tuple[Study, Job] | None:
    """The run that saved a model. Its study's plan lies beside it, or two folders up."""
    if model.resolve().name != MODEL:
        return None
    run = model.resolve().parent
    for study in (read_study(folder) for folder in (run, run.parent.parent) if (folder / PLAN).is_file()):
        for job in (job for job in study.plan.jobs_of("run") if study.job_folder(job) == run):
            return study, job
    return None


def _config_of_run(study: Study, job: Job, overrides: list[str], config_dir: str | None) -> RunConfig:
    plan, config = study.plan, study.config_of(job)
    if own := [override for override in overrides if not _is_of(override, ("hydra", "runtime", "model"))]:
        stored = plan.config_dir if plan.config_dir and Path(plan.config_dir).is_dir() else None
        shared = [override for override in plan.overrides if not _is_of(override, ("hydra",))]
        config = changer(config, shared, config_dir or stored)(own)
    return replace(config, runtime=compose_config([each for each in overrides if _is_of(each, ("runtime",))]).runtime)


def _splits(config: RunConfig, study: Study | None, job: Job | None, scratch: Path) -> Path:
    """The run's own where they serve. Any others must leave out all that it trained on."""
    frozen = study.plan.config if study else config
    is_its_task = replace(config.task, suites=frozen.task.suites) == frozen.task and config.verifier == frozen.verifier
    has_suites = all(frozen.task.named_suites.get(name) == source for name, source in config.task.named_suites.items())
    if study and study.base and is_its_task and has_suites:
        return study.folder / SPLITS
    splits = prepare_splits(config)
    hashes = write_splits(splits, scratch)
    for warning in splits.warnings:
        say(f"Warning: {warning}")
    if not (study and job):
        return scratch
    trained = study.config_of(job)
    if is_its_task:
        again, data = replace(trained, task=config.task), TrainingData(splits.train)
        data.add([again], splits)
        before, now = ([own.content for own in each.sampling.frozen_data] for each in (trained, data.pinned(again)))
        require(
            before == now and all(hashes[each] == study.plan.hashes[each] for each in ("train", "dev")),
            "The run's training and dev problems do not come out again, so this would not be held out. Either a suite "
            "holds some of them, or the task's files have changed. Remove those from the suite, or put the files back.",
        )
    else:
        evaluated = [problem for problems in (splits.held_out, *splits.suites.values()) for problem in problems]
        seen = trained_on(evaluated, training_problems(trained.sampling, study.folder / SPLITS))
        require(
            not seen,
            f"The run trained on {len(seen):,} of these problems, so they must be left out:{listing(seen)}",
        )
    return scratch


def _is_of(override: str, keys: tuple[str, ...]) -> bool:
    key = parse_overrides([override])[0].key_or_group.replace("/", ".")
    return is_under(key, *keys)


def _evaluate(config: RunConfig, data: Path) -> Evaluation:
    from ablation.model.device import prepare_process
    from ablation.model.policy import load_policy
    from ablation.study.evaluate import evaluate  # torch loads only once the command has been found sound

    prepare_process(config.runtime)
    return evaluate(config, load_policy(config.model, config.runtime), data, "held_out")


def _success(config: RunConfig, evaluation: Evaluation) -> list[dict[str, Any]]:
    """A row for each set and metric. The held-out split is no suite, and pass@k has the lengths of `sampled`."""
    rows = []
    for suite, found in ((None, evaluation), *evaluation.suites.items()):
        for metric in reported_metrics(found, config.study.metric):
            scores = found.problem_scores(metric)
            row = {"suite": suite, "metric": metric, "items": len(scores), **vars(interval_over_items(scores))}
            if not k_of(metric):
                row |= {"right_length": found.length(metric, True), "wrong_length": found.length(metric, False)}
            rows.append(row)
    return rows


def _show(config: RunConfig, rows: list[dict[str, Any]]) -> None:
    lines = [("set", "items", "metric", "success", "95% over items", "tokens if right", "if wrong")]
    for row in rows:
        name = row["suite"] or f"{config.task.name} (held-out)"
        success = f"{row['mean']:.3f}", f"{row['low']:.3f} to {row['high']:.3f}"
        right, wrong = (number(row[key], ".1f") if key in row else "" for key in ("right_length", "wrong_length"))
        lines.append((name, str(row["items"]), row["metric"], *success, right, wrong))
    say(columns(lines))
