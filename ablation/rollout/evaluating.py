"""The engine that evaluates. It is the same for every arm of a study, whatever the arm trains with."""

from dataclasses import replace

from ablation.config import RunConfig
from ablation.errors import UsageError
from ablation.model.policy import Policy
from ablation.rollout.forked import ForkedRollout
from ablation.rollout.generate import TransformersRollout


def evaluation_engine(config: RunConfig, policy: Policy) -> ForkedRollout | TransformersRollout:
    policy.model.eval()
    decoding = replace(config.decoding, temperature=config.eval.temperature or config.decoding.temperature)
    try:
        return ForkedRollout(policy, decoding, config.eval.seed, fixed_step=config.eval.fixed_step)
    except UsageError:  # the model is one that the fast engine refuses
        return TransformersRollout(policy, decoding, config.eval.seed)
