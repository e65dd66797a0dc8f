"""The update gate: whole-model gradients against plain autograd through the model's own forward pass."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ablation.config import UpdateConfig
from ablation.config.gate import GateConfig
from ablation.gate.built_in import BETA
from ablation.gate.case import precision_name
from ablation.gate.measures import largest_error, norm
from ablation.gate.results import Check
from ablation.gate.stock import restored_weights, stock_distributions
from ablation.model.policy import Policy
from ablation.objective import Objective, TokenLoss
from ablation.records import Group
from ablation.training.batch import Batch, make_batch
from ablation.training.update import Update
from ablation_kernels import FusedKernel

# Far from any clip's edge even after bf16 rounding, and on both sides of it.
_LOG_RATIOS = (0.0, 0.9, 0.0, -0.9, 0.0)
# One parameter's rounding error varies more than the whole model's.
_PARAMETER_SLACK = 10.0
_SHAKE = 0.02


@dataclass(frozen=True)
class _Outcome:
    loss: float
    logprobs: Tensor  # [N]
    gradients: dict[str, Tensor | None]


def check_update(
    option: UpdateConfig,
    policy: Policy,
    objective: Objective,
    groups: Sequence[Group],
    config: GateConfig,
    temperature: float,
    max_tokens: int,
) -> list[Check]:
    """The kernel is `fused` throughout, so that a failure is the update's own."""

    def check(
        name: str, settings: UpdateConfig, temperature: float, off_policy: bool, **changes: object
    ) -> list[Check]:
        varied = copy.copy(objective)
        varied.config = replace(objective.config, **changes)  # type: ignore[arg-type]
        batch = make_batch(groups, varied, max_tokens, policy.device)
        try:
            update = settings.build(policy, FusedKernel(), varied, settings, temperature)
            return list(_compare(name, update, batch, config, temperature, off_policy))
        except Exception as error:
            return [Check.raised(name, precision_name(policy.precision), error)]
        finally:
            policy.model.zero_grad()

    checks = check("on policy, one uniform group", option, temperature, False, beta=0.0, mask_truncated=False)
    # Small enough to split the step even once its prefixes are shared.
    distinct = {(*g.prompt, *c.tokens)[:n] for g in groups for c in g.completions for n in range(len(g.prompt) + 1)}
    split = replace(option, token_budget=len(distinct))
    with restored_weights(policy) as shake:
        shake(_SHAKE)
        name = "new weights, clipping, KL, a masked row, micro-batches"
        return checks + check(name, split, 0.7 * temperature, True, beta=BETA, mask_truncated=True)


def _compare(
    name: str, update: Update, batch: Batch, config: GateConfig, temperature: float, off_policy: bool
) -> Iterator[Check]:
    policy, mask = update.policy, batch.loss.mask
    precision = precision_name(policy.precision)
    logprobs = _stock_logprobs(policy, batch, temperature, exact=True)
    if off_policy:
        ratios = torch.tensor(_LOG_RATIOS, device=policy.device).repeat(len(logprobs))[: len(logprobs)]
        old, reference = (
            torch.full(mask.shape, math.nan, device=policy.device).masked_scatter(mask, logprobs.detach() - shift)
            for shift in (ratios, ratios.roll(1) - 0.5)
        )
        batch = batch.with_logps(old_logps=old, ref_logps=reference)
    token_loss = TokenLoss(update.objective, batch.loss)
    terms: Callable[[Tensor], Tensor] = lambda values: token_loss(values, slice(None))  # noqa: E731
    exact = rounded = _outcome(policy, logprobs, terms(logprobs).sum())
    if policy.precision != torch.float32:
        logprobs = _stock_logprobs(policy, batch, temperature, exact=False)
        rounded = _outcome(policy, logprobs, terms(logprobs).sum())

    def measured(tensor: str, error: float, floor: float, own: float, detail: str = "") -> Check:
        return Check.measured(name, tensor, precision, error, floor + config.reference_factor * own, detail)

    policy.model.zero_grad()
    output = update.backward(batch)
    size = float(terms(exact.logprobs).abs().sum()) or 1.0
    own_loss = float((terms(rounded.logprobs) - terms(exact.logprobs)).abs().sum())
    yield measured("loss", abs(output.loss - exact.loss) / size, config.model_floor, own_loss / size)
    if off_policy:
        error = largest_error(update.logprobs(batch)[mask], exact.logprobs)
        yield measured("log-probs", error, config.logprob_floor, largest_error(rounded.logprobs, exact.logprobs))

    actual = {key: parameter.grad for key, parameter in policy.trainable().items()}
    sizes = _distances(dict.fromkeys(actual), exact.gradients)
    errors = _distances(actual, exact.gradients)
    own = _distances(rounded.gradients, exact.gradients) if rounded is not exact else dict.fromkeys(actual, 0.0)
    total, total_error, total_own = (math.hypot(*side.values()) for side in (sizes, errors, own))
    if not total:
        yield Check(name, "gradient", precision, None, 0.0, False, "The batch has no gradient, so it shows nothing.")
        return
    yield measured("gradient", total_error / total, config.model_floor, total_own / total)

    # A small parameter can be wholly wrong inside the total. One whose true gradient is 0 holds only rounding.
    def of_parameter(key: str) -> Check:
        scale = sizes[key] + total / 1000
        own_error = max(own[key] / scale, total_own / total)
        return measured("worst parameter", errors[key] / scale, config.model_floor * _PARAMETER_SLACK, own_error, key)

    yield max(
        map(of_parameter, actual), key=lambda check: math.inf if check.error is None else check.error - check.bound
    )


def _stock_logprobs(policy: Policy, batch: Batch, temperature: float, exact: bool) -> Tensor:
    """[N], for the unmasked tokens."""
    live = batch.loss.mask.any(1).tolist()
    rows = [
        row for row, is_live in zip(zip(batch.prompts, batch.completions, strict=True), live, strict=True) if is_live
    ]
    return stock_distributions(policy, rows, temperature, exact).gather(1, batch.tokens[batch.loss.mask][:, None])[:, 0]


def _outcome(policy: Policy, logprobs: Tensor, loss: Tensor) -> _Outcome:
    parameters = policy.trainable()
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    return _Outcome(float(loss.detach()), logprobs.detach(), dict(zip(parameters, gradients, strict=True)))


def _distances(actual: dict[str, Tensor | None], expected: dict[str, Tensor | None]) -> dict[str, float]:
    """The L2 distance for each parameter. A missing gradient is zeros."""

    def distance(left: Tensor | None, right: Tensor | None) -> float:
        present = [side for side in (left, right) if side is not None]
        return norm(present[0] - present[1]) if len(present) == 2 else sum(map(norm, present))

    return {key: distance(actual[key], expected[key]) for key in expected}
