"""`ablate eval MODEL`: score a saved model or adapter, by the evaluation that studies use."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ablation.cli.added_arms import changed_by
from ablation.cli.compose import compose_config, compose_with_hydra, parse_overrides, split_arguments
from ablation.cli.views import columns, say
from ablation.config import ModelConfig, RunConfig
from ablation.contrast import wilson_interval
from ablation.errors import require
from ablation.files import write_json
from ablation.records import Evaluation
from ablation.report.text import number
from ablation.study.planning.model_files import find_model
from ablation.study.record.plan import PLAN, SPLITS
from ablation.study.record.results import MODEL, RESULT
from ablation.study.record.study import Study, read_study
from ablation.tasks.prepare import prepare_splits, write_splits

HELP = """\
ablate eval MODEL [KEY=VALUE ...] [--config-dir DIR]

Scores a hub id, a model's folder or a LoRA adapter's on the held-out split and the suites. It trains nothing.
A model that a run saved is scored on that run's task, unless you name another.

  ablate eval outputs/RUN/model
  ablate eval outputs/RUN/model eval.samples=0 task.suites.extra=extra.jsonl
  ablate eval Qwen/Qwen2.5-1.5B-Instruct task=gsm8k eval.items=null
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
    require(not (folder / EVALUATION).exists(), f"{folder} already holds an evaluation. Name another hydra.run.dir.")
    config, data = _settings(Path(name).expanduser(), overrides, config_dir)
    model = ModelConfig(name=name, revision=general.model.revision)
    config = replace(config, model=find_model(model, fetch_weights=True).config)
    with TemporaryDirectory() as scratch:
        if data is None:
            splits, data = prepare_splits(config), Path(scratch)
            write_splits(splits, data)
            for warning in splits.warnings:
                say(f"Warning: {warning}")
        evaluation = _evaluate(config, data)
    write_json(folder / EVALUATION, vars(evaluation) | {"config": config})
    _show(config, evaluation)
    say(f"Every item's result: {folder / EVALUATION}")
    return 0


def _settings(model: Path, overrides: list[str], config_dir: str | None) -> tuple[RunConfig, Path | None]:
    """The config, and the frozen splits if those of the model's own run serve."""
    study = _study_of(model)
    job = study and next(
        (job for job in study.plan.jobs_of("run") if study.job_folder(job) == model.resolve().parent), None
    )
    if not (study and job) or any(override.startswith(("task=", "study=")) for override in overrides):
        return compose_config(overrides, config_dir), None
    say(f"With the task and the evaluation of the run in {model.resolve().parent}.")
    plan, frozen = study.plan, study.config_of(job)
    config_dir = config_dir or (plan.config_dir if plan.config_dir and Path(plan.config_dir).is_dir() else None)
    # As for an added arm, only what the overrides do is taken from the config files.
    shared = [override for override in plan.overrides if not _is_of(override, ("hydra",))]
    config = changed_by(frozen, shared, overrides, config_dir) if overrides else frozen
    config = replace(config, runtime=compose_config([each for each in overrides if _is_of(each, ("runtime",))]).runtime)
    is_same = all(getattr(config, group) == getattr(frozen, group) for group in ("task", "verifier"))
    return config, study.folder / SPLITS if is_same and job.split == "held_out" else None


def _study_of(model: Path) -> Study | None:
    """A single run's model lies beside its plan, and that of a study's run two folders down."""
    above = model.resolve().parents if model.is_dir() and model.resolve().name == MODEL else ()
    folders = [folder for folder in list(above)[:3:2] if (folder / PLAN).is_file()]
    return read_study(folders[0]) if folders else None


def _is_of(override: str, keys: tuple[str, ...]) -> bool:
    key = parse_overrides([override])[0].key_or_group.replace("/", ".")
    return any(f"{key}.".startswith(f"{known}.") for known in keys)


def _evaluate(config: RunConfig, data: Path) -> Evaluation:
    from ablation.evaluate import evaluate  # torch loads only once the command has been found sound
    from ablation.model.device import prepare_process
    from ablation.model.policy import load_policy

    prepare_process(config.runtime)
    return evaluate(config, load_policy(config.model, config.runtime), data, "held_out")


def _show(config: RunConfig, evaluation: Evaluation) -> None:
    rows = [("set", "items", "answers", "success", "95% over items", "tokens if right", "if wrong")]
    for name, found in ((f"{config.task.name} (held-out)", evaluation), *evaluation.suites.items()):
        for metric in ("sampled", "greedy") if found.has_samples else ("greedy",):
            scores = found.problem_scores(metric)
            low, high = wilson_interval(sum(scores), len(scores))
            lengths = (number(found.length(metric, right), ".1f") for right in (True, False))
            success = f"{found.success(metric):.3f}", f"{low:.3f} to {high:.3f}"
            rows.append((name, str(len(scores)), metric, *success, next(lengths), next(lengths)))
    say(columns(rows))
