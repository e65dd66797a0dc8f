"""What a step leaves on file: its line in `steps.jsonl`, and now and then a group in `samples.jsonl`."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pvariance

from ablation.records import SAMPLES, Group, StepRecord, mean_or_none, prompt_text
from ablation.storage.files import append_line, read_lines, write_text
from ablation.training.trainer import StepWork

_FIELDS = ("kl", "update_kl", "clip_fraction")

MAX_STEPS, MAX_COMPLETIONS, MAX_CHARACTERS = 32, 8, 4000


def step_record(step: int, device_seconds: float, seconds: float, work: StepWork) -> StepRecord:
    groups, metrics = work.groups, dict(work.metrics or {})
    completions = [completion for group in groups for completion in group.completions]
    uniform = [group for group in groups if not group.has_contrast]
    judged = [pair for group in groups for pair in zip(group.outcomes, group.completions, strict=False)]
    terms = {name: [value for group in groups for value in group.terms.get(name, ())] for name in groups[0].terms}
    for name in dict.fromkeys(name for group in groups for name in group.logged):
        metrics[f"reward/{name}"] = fmean(group.logged[name] for group in groups if name in group.logged)
    return StepRecord(
        step=step,
        device_seconds=device_seconds,
        step_seconds=seconds,
        rollout_seconds=work.rollout_seconds,
        verify_seconds=work.verify_seconds,
        update_seconds=work.update_seconds,
        reward=fmean(reward for group in groups for reward in group.rewards),
        reward_variance=fmean(pvariance(group.rewards) for group in groups),
        contrast_rate=1 - len(uniform) / len(groups),
        all_fail_rate=fmean(group.passes == 0 for group in groups),
        all_pass_rate=fmean(group.passes == len(group.rewards) for group in groups),
        groups=len(groups),
        useful_groups_per_second=(len(groups) - len(uniform)) / seconds,
        completion_length=fmean(len(completion.tokens) for completion in completions),
        truncation_rate=fmean(completion.truncated for completion in completions),
        grad_norm=work.grad_norm,
        loss=work.loss,
        outcomes=dict(Counter(outcome for outcome, _ in judged)),
        entropy=work.entropy,
        logprob_gap=work.logprob_gap,
        pass_rate=sum(group.passes for group in groups) / len(completions),
        right_length=mean_or_none(len(row.tokens) for outcome, row in judged if outcome == "right"),
        wrong_length=mean_or_none(len(row.tokens) for outcome, row in judged if outcome != "right"),
        kl=metrics.get("kl"),
        update_kl=metrics.get("update_kl"),
        clip_fraction=metrics.get("clip_fraction"),
        reward_terms={name: mean for name, values in terms.items() if (mean := mean_or_none(values)) is not None},
        constant_terms={name: values[0] for name, values in terms.items() if len(set(values)) == 1},
        metrics={name: value for name, value in metrics.items() if name not in _FIELDS},
    )


def keep_sample(folder: Path, step: int, groups: Sequence[Group]) -> None:
    """One group of the step: the first with contrast, if any has. Those kept are spread evenly over any run."""
    if _stride(step) > _stride(step - 1):
        thin_samples(folder, step - 1, _stride(step))
    if (step - 1) % _stride(step):
        return
    group = next((group for group in groups if group.has_contrast), groups[0])
    completions = [
        {
            "text": _clipped(text),
            "length": len(group.completions[row].tokens),
            "outcome": group.outcomes[row],
            "reward": group.rewards[row],
            "terms": {name: values[row] for name, values in group.terms.items()},
        }
        for row, text in enumerate(group.texts[:MAX_COMPLETIONS])
    ]
    problem = group.problem
    shown = {"problem": problem.id, "prompt": _clipped(prompt_text(problem)), "answer": _clipped(problem.answer)}
    append_line(folder / SAMPLES, {"step": step, **shown, "completions": completions})


def thin_samples(folder: Path, last_step: int, stride: int = 1) -> None:
    if (path := folder / SAMPLES).exists():
        kept = (line for line in read_lines(path) if line["step"] <= last_step and (line["step"] - 1) % stride == 0)
        write_text(path, "".join(json.dumps(line) + "\n" for line in kept))


def _stride(step: int) -> int:
    """It doubles whenever the file is full."""
    return 1 << (max(0, step - 1) // MAX_STEPS).bit_length()


def _clipped(text: str) -> str:
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
