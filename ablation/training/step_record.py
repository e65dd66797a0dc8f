"""A step's line in `steps.jsonl`."""

from collections import Counter
from statistics import fmean, pvariance

from ablation.records import StepRecord, mean_or_none
from ablation.training.trainer import StepWork

_FIELDS = ("kl", "update_kl", "clip_fraction")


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
