"""Adds hours, looks or arms to a finished study. What is refused here leaves its folder as it was."""

from collections.abc import Sequence
from dataclasses import replace

from ablation.errors import UsageError, require
from ablation.study.budget.estimates import rounded_up
from ablation.study.budget.terms import RunTerms
from ablation.study.launch.schedule import is_alive
from ablation.study.planning.arms import check_arm, identity, with_gates
from ablation.study.planning.effects import with_effects
from ablation.study.planning.model_files import find_model, read_architecture
from ablation.study.planning.own_code import freeze_code
from ablation.study.planning.problems import refused_fast_paths, unknown_keys
from ablation.study.record.plan import append, hash_arms, with_implementation
from ablation.study.record.study import Study
from ablation.study.record.waves import (
    MAX_RUNS,
    Addition,
    Arm,
    Wave,
    confidence_level,
    family_size,
    new_seeds,
    tuning_waves,
)
from ablation.training.support import check_supported


def require_finished(study: Study, slurm_queue: set[str] | None) -> RunTerms:
    """Returns the terms on which further runs would launch."""
    folder = study.folder
    require(
        not study.plan.single, f"{folder} holds a single run, which has no comparison to extend. Start a study with -m."
    )
    require(
        not any(is_alive(attempt, slurm_queue) for attempt in study.open_attempts),
        f"The study in {folder} is still running. Wait for it to finish; `ablate status` follows it.",
    )
    require(not study.refusal, f"Nothing could train in {folder}, so there is nothing to extend. {study.refusal}")
    if study.open_attempts or study.waiting_runs or not study.settlement:
        raise UsageError(f"The study in {folder} is unfinished. Finish it first, with `ablate resume`.")
    return RunTerms(study, study.settlement)


def with_arms(study: Study, arms: Sequence[Arm]) -> Addition:
    """New arms of one stage, beside new runs of its baseline. A stage that had no arms gets its baseline first."""
    plan, stage = study.plan, arms[0].stage
    arms = with_gates([*plan.arms, *(replace(arm, added=len(plan.additions) + 1) for arm in arms)], plan.device)
    arms = with_effects(arms)[0]
    family, added = [arm for arm in arms if arm.stage == stage], arms[len(plan.arms) :]
    baseline = family[0]
    require(not study.exclusion(baseline), f"The baseline of stage {stage} cannot train. {study.exclusion(baseline)}")
    architecture = read_architecture(find_model(plan.config.model, fetch_weights=False).folder)
    problems = unknown_keys(added) + (refused_fast_paths(added, architecture) if stage == 1 else [])
    require(not problems, "\n".join(problems))
    for arm in added:
        _check_added(study, arm, family[: family.index(arm)])
    look = Wave(
        purpose="look",
        stage=stage,
        arms=tuple(dict.fromkeys(arm.name for arm in (baseline, *added))),
        seeds=new_seeds(plan.waves, stage, len(plan.seeds)),
        confidence=confidence_level(family_size(family), plan.config.study.looks),
        after_results=True,
    )
    tuning_seeds = next((wave.seeds for wave in plan.waves if wave.purpose == "tuning"), ())
    return Addition(waves=(*tuning_waves(added, tuning_seeds), look), arms=tuple(added), arm_hashes=hash_arms(added))


def extend(study: Study, terms: RunTerms, addition: Addition) -> Study:
    """Append `addition`, if its hours and those that the study has left pay for all of its runs."""
    addition = replace(addition, waves=terms.priced(addition.waves))
    runs = len(study.plan.grown(addition).jobs_of("run"))
    require(runs <= MAX_RUNS, f"That would make {runs} runs, and a study holds at most {MAX_RUNS}.")
    needed, left = terms.hours_for(addition), study.uncommitted / 3600
    if needed > left + addition.hours:
        raise UsageError(
            f"budget.hours={addition.hours:g} buys no whole look: its {runs - len(study.runs)} runs need {needed:.3g} "
            f"device-hours, and the study has {max(0.0, left):.3g} left. "
            f"The smallest that would do is budget.hours={rounded_up(needed - left):g}."
        )
    freeze_code(study.folder, (*study.plan.arms, *addition.arms))
    require(
        append(study.plan, study.folder, addition),
        f"Another command has just added to the study in {study.folder}. Wait for it to finish.",
    )
    return study.reread()


def _check_added(study: Study, arm: Arm, earlier: list[Arm]) -> None:
    check_arm(arm, study.plan.config)
    for other in earlier:
        require(
            other.name != arm.name and identity(other) != identity(arm),
            f"The study already has '{arm.name}', as the arm '{other.name}'. For more seeds, give budget.hours alone.",
        )
    require(not arm.no_effect, f"'{arm.name}' would train as its baseline does, since {arm.no_effect}")
    require(
        not arm.interpreted,
        f"Without a GPU, '{arm.name}' runs in Triton's interpreter, and a study spends no training budget on that. "
        "`ablate check` gates it.",
    )
    winner = study.plan.arm(1, str(study.winner)).config
    for config in arm.configs:
        check_supported(with_implementation(config, winner) if arm.stage == 2 else config)
