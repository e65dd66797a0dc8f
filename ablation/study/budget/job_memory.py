"""The memory of each job of a plan, corrected by what `ablate doctor` measured."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ablation.config import RunConfig
from ablation.study.budget.memory import Footprint, Memory, on_one_device, run_memory
from ablation.study.record.doctor import implementation_key
from ablation.study.record.plan import Job, Plan, with_implementation
from ablation.study.record.sizing import Correction, Sizing
from ablation.study.record.waves import Arm, trainable


@dataclass(frozen=True)
class Need:
    """Of one kind of job."""

    name: str
    job: Job
    memory: Memory  # of one rank
    on_node: float  # the host memory of all its ranks on one node


def needs(plan: Plan, jobs: Sequence[Job] = (), *, longest: bool = True) -> list[Need]:
    """The checks and a run of each arm, among `jobs` or else in the whole plan."""
    names = {"base": "base evaluation", "timing": "timing"}
    found = []
    for job in {(job.kind, job.option, job.arm.key): job for job in jobs or plan.paid_jobs}.values():
        run = plan.called(f"stage {job.arm.stage}, {job.arm.name}")
        name = run if job.kind == "run" else names.get(job.kind, f"gate of {job.option}")
        memory, ranks = job_memory(plan, job, longest=longest), min(plan.devices(job), plan.config.runtime.devices)
        found.append(Need(name, job, memory, ranks * memory.host))
    return found


def job_memory(plan: Plan, job: Job, *, longest: bool = True) -> Memory:
    """Nothing, if the plan holds no sizes."""
    if not (sizing := plan.sizing):
        return Memory(0.0, 0.0)
    config, group = job.arm.config, job.option.partition("=")[0]
    if job.kind == "base":
        return Footprint(config, sizing, plan.device, longest).base()
    if job.kind == "gate":
        tries_adapters = job.arm.stage == 1 and group in ("update", "trainer")
        served = [each for arm in plan.stage(2) if arm.added <= job.arm.added for each in arm.configs]
        models = {each.model for each in (config, *(served if tries_adapters else ()))}
        return largest(
            Footprint(replace(config, model=model), sizing, plan.device, longest).gate(group) for model in models
        )
    if job.kind == "timing":
        return _timing(plan, sizing, longest)
    runs = [_corrected(each, sizing, plan.device, longest) for each in run_configs(plan.arms, job.arm)]
    if job.arm.stage == 2 and not longest:  # the winner is not known yet, and may be the leanest
        return min(runs, key=lambda memory: memory.peak_mb)
    return largest(runs)


def run_configs(arms: Sequence[Arm], arm: Arm) -> Iterator[RunConfig]:
    """All that an arm's runs may train with, whichever arm wins stage 1."""
    winners = [each.config for each in trainable(arms) if each.stage == 1 and arm.stage == 2]
    for config in arm.configs:
        yield from [with_implementation(config, winner) for winner in winners] or [config]


def largest(memories: Iterable[Memory]) -> Memory:
    devices, hosts = zip(*((memory.device, memory.host) for memory in memories), strict=True)
    return Memory(max(devices), max(hosts))


def _timing(plan: Plan, sizing: Sizing, longest: bool) -> Memory:
    """The arms take turns on one model. Unless that is sharded, they hold one device, and engines live apart."""
    configs = [arm.config for arm in plan.trainable_implementations if not arm.added]
    if plan.config.runtime.is_sharded:
        return largest(_corrected(config, sizing, plan.device, longest) for config in configs)
    configs = list(map(on_one_device, configs))
    engines = {(config.trainer.option, config.vllm): config for config in configs if config.vllm}
    parts = [Footprint(config, sizing, plan.device, longest).timed_engine() for config in engines.values()]
    parts.append(largest(_corrected(config, sizing, plan.device, longest) for config in configs))
    return Memory(sum(part.device for part in parts), sum(part.host for part in parts))


def _corrected(config: RunConfig, sizing: Sizing, device: str, longest: bool) -> Memory:
    memory = run_memory(config, sizing, device, longest=longest)
    correction = (
        sizing.corrections.get(implementation_key(config), Correction()) if sizing.corrections else Correction()
    )
    return Memory(memory.device * correction.device, memory.host * correction.host)
