"""What a plan will cost, and the allowance that leaves for each run.

The estimates only decide whether a budget is worth starting on. The allowance is settled from measured costs.
"""

import math
from dataclasses import dataclass

from ablation.config import RunConfig
from ablation.study.plan import Estimate, Job, Plan

USEFUL_STEPS = 3

_CPU_WORKER_BYTES = 0.5e9
_SHORT_COMPLETION = 16  # tokens, when a stop string ends it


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
    smallest_hours: float  # the budget that buys a useful number of steps


def estimate_costs(config: RunConfig, parameters: int, device: str, prompt_tokens: float, items: int) -> Estimate:
    speed, decoding, sampling = _SPEEDS[device], config.decoding, config.sampling
    length = min(
        decoding.max_tokens, _SHORT_COMPLETION if decoding.stop else _SHORT_COMPLETION + decoding.max_tokens / 2
    )
    # Threads help less than their number.
    token = speed.train * parameters / (math.sqrt(config.runtime.threads or 1) if device == "cpu" else 1)
    step = token * sampling.prompts_per_step * (prompt_tokens + sampling.group_size * length) + speed.decode * length
    evaluation = token / 3 * items * (prompt_tokens + (config.eval.samples + 1) * length) + 2 * speed.decode * length
    startup = speed.imports + speed.load * parameters
    saving = 2e-8 * parameters if config.runtime.save_model else 0.0
    return Estimate(startup=startup, step=step, evaluation=evaluation, gate=startup + 1 + 2000 * token, saving=saving)


def worker_bytes(config: RunConfig, parameters: int) -> float:
    """Weights, with gradients and Adam's two moments unless only adapters train, and a reference model for KL."""
    copies = (1.5 if config.model.lora.rank else 4.1) + bool(config.objective.beta)
    return _CPU_WORKER_BYTES + 4 * copies * parameters


def check_cost(plan: Plan, job: Job) -> float:
    estimate = plan.estimate
    if job.kind == "timing":
        arms = sum(not arm.interpreted for arm in plan.stage(1))
        return estimate.startup + arms * (plan.config.study.timing_repeats + 1) * estimate.step if arms > 1 else 0.0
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
    useful = devices * costs.startup + min(budget.steps or USEFUL_STEPS, USEFUL_STEPS) * costs.step
    smallest = (checks + runs * (useful + reserve)) / (1 - budget.contingency) / 3600
    return Price(checks, contingency, runs, allowance, reserve, smallest)


def shortfall(config: RunConfig, price: Price) -> str | None:
    """The message that refuses a budget, if it is too small."""
    if config.budget.hours >= price.smallest_hours:
        return None
    unit = 10.0 ** (math.floor(math.log10(price.smallest_hours)) - 1)
    what, fewer = (f"each of {price.runs} runs", ", or plan fewer arms or seeds") if price.runs > 1 else ("the run", "")
    return (
        f"budget.hours={config.budget.hours:g} is too small: after start-up and evaluation it does not buy {what} "
        f"a useful number of steps. The smallest that would do is "
        f"budget.hours={math.ceil(price.smallest_hours / unit) * unit:.6g}. Give that or more{fewer}."
    )
