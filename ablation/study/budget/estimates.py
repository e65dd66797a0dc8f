"""What a plan will cost, and the allowance that leaves for each run.

The estimates only decide whether a budget is worth starting on. The allowance is settled from measured costs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ablation.config import RunConfig
from ablation.study.record.plan import Arm, Estimate, Job, Plan
from ablation.training.support import DENSE_UPDATE, PLAIN_ROLLOUT, uses_trl, uses_vllm

USEFUL_STEPS = 3

_CPU_WORKER_BYTES = 0.5e9
_SHORT_COMPLETION = 16  # tokens, when a stop string ends it
_ROLLOUT_SHARE = 0.3  # of the work on a token
_PLAIN_COST = 2.0  # of a row that is computed whole: padded, and never skipped
_TRL_CPU_COST = 1.8  # of its update over the dense one, since its head covers the prompts there


@dataclass(frozen=True)
class _Speed:
    """In seconds. The CPU's are fitted to SmolLM2-135M on one thread; the GPU's are a guess from peak rates."""

    imports: float
    load: float  # a parameter
    train: float  # a parameter and a token, rollout included
    decode: float  # a decoding step, whatever its size


_SPEEDS = {"cpu": _Speed(5.0, 2e-8, 4.5e-11, 0.005), "cuda": _Speed(12.0, 3e-9, 8e-14, 0.02)}


@dataclass(frozen=True)
class Price:
    """In device-seconds. The parts sum to the budget."""

    checks: float
    contingency: float
    runs: int
    allowance: float  # of each run
    evaluation_reserve: float
    smallest_hours: float  # the budget that buys the slowest arm a useful number of steps
    hours_for_all_steps: float  # and the one that buys it `budget.steps`


def estimate_costs(arms: Sequence[Arm], parameters: int, device: str, prompt_tokens: float, items: int) -> Estimate:
    config = arms[0].config
    speed, decoding, sampling = _SPEEDS[device], config.decoding, config.sampling
    length = min(
        decoding.max_tokens, _SHORT_COMPLETION if decoding.stop else _SHORT_COMPLETION + decoding.max_tokens / 2
    )
    # Threads help less than their number.
    token = speed.train * parameters / (math.sqrt(config.runtime.threads or 1) if device == "cpu" else 1)
    shared = sampling.prompts_per_step * (prompt_tokens + sampling.group_size * length)
    plain = _PLAIN_COST * sampling.prompts_per_step * sampling.group_size * (prompt_tokens + length)
    steps = {
        arm.name: token * _step_tokens(arm.config, device, shared, plain) + speed.decode * length
        for arm in arms
        if arm.stage == arms[0].stage and not arm.interpreted
    }
    evaluation = token / 3 * items * (prompt_tokens + (config.eval.samples + 1) * length) + 2 * speed.decode * length
    startup = speed.imports + speed.load * parameters
    saving = 2e-8 * parameters if config.runtime.save_model else 0.0
    gate = startup + 1 + 2000 * token
    return Estimate(startup=startup, steps=steps, evaluation=evaluation, gate=gate, saving=saving)


def _step_tokens(config: RunConfig, device: str, shared: float, plain: float) -> float:
    """A step's work, from that of one which computes each prompt once, and of one which computes every row whole."""
    if uses_trl(config):
        rollout, update = shared if uses_vllm(config) else plain, plain * (_TRL_CPU_COST if device == "cpu" else 1)
    else:
        rollout = plain if config.rollout.target == PLAIN_ROLLOUT.target else shared
        update = plain if config.update.target == DENSE_UPDATE else shared
    return _ROLLOUT_SHARE * rollout + (1 - _ROLLOUT_SHARE) * update


def worker_bytes(config: RunConfig, parameters: int) -> float:
    """Weights, with gradients and Adam's two moments unless only adapters train, and a reference model for KL."""
    copies = (1.5 if config.model.lora.rank else 4.1) + bool(config.objective.beta)
    return _CPU_WORKER_BYTES + 4 * copies * parameters


def check_cost(plan: Plan, job: Job) -> float:
    estimate = plan.estimate
    if job.kind == "timing":
        steps = (plan.config.study.timing_repeats + 1) * sum(estimate.steps.values())
        return estimate.startup + steps if len(estimate.steps) > 1 else 0.0
    return estimate.gate if job.kind == "gate" else estimate.startup + estimate.evaluation


def price_plan(plan: Plan) -> Price:
    checks = sum(check_cost(plan, job) for job in plan.jobs.values() if job.kind != "run")
    if plan.single:
        checks = plan.estimate.evaluation * plan.config.runtime.world_size
    runs = sum(not (job.arm.interpreted and not plan.single) for job in plan.jobs_of("run"))
    return divide_budget(plan.config, plan.estimate, checks, runs)


def divide_budget(config: RunConfig, costs: Estimate, checks: float, runs: int) -> Price:
    budget, devices = config.budget, config.runtime.world_size
    contingency = budget.contingency * budget.device_seconds
    reserve = devices * (1.1 * costs.evaluation + costs.saving + 0.5)
    allowance = (budget.device_seconds - contingency - checks) / runs - reserve

    def hours_for(steps: int) -> float:
        run = devices * costs.startup + steps * max(costs.steps.values()) + reserve
        return (checks + runs * run) / (1 - budget.contingency) / 3600

    smallest = hours_for(min(budget.steps or USEFUL_STEPS, USEFUL_STEPS))
    return Price(checks, contingency, runs, allowance, reserve, smallest, hours_for(budget.steps or 0))


def shortfall(config: RunConfig, price: Price) -> str | None:
    """The message that refuses a budget, if it is too small."""
    if config.budget.hours >= price.smallest_hours:
        return None
    what, fewer = (f"each of {price.runs} runs", ", or plan fewer arms or seeds") if price.runs > 1 else ("the run", "")
    return (
        f"budget.hours={config.budget.hours:g} is too small: after start-up and evaluation it does not buy {what} "
        f"a useful number of steps. The smallest that would do is "
        f"budget.hours={_rounded_up(price.smallest_hours)}. Give that or more{fewer}."
    )


def steps_warning(config: RunConfig, price: Price) -> str | None:
    if config.budget.hours >= price.hours_for_all_steps:
        return None
    return (
        f"budget.hours={config.budget.hours:g} may stop a run before budget.steps={config.budget.steps}. By the "
        f"estimates all the steps need budget.hours={_rounded_up(price.hours_for_all_steps)}; the rest is not spent."
    )


def _rounded_up(hours: float) -> str:
    unit = 10.0 ** (math.floor(math.log10(hours)) - 1)
    return f"{math.ceil(hours / unit) * unit:.6g}"
