"""What the fork server loads for a study's jobs: libraries alone. No model, no device, and none of the user's code."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from ablation.config import ModelConfig
from ablation.config.adapters import unstack
from ablation.study.record.plan import Plan

_FOR_EVERY_JOB = ("torch", "transformers", "ablation.study.jobs.checks", "ablation.study.jobs.training")
_ASK_WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"


def preloads(plan: Plan) -> Iterator[Callable[[], object]]:
    """One that fails is left to the jobs that need it, which say why."""
    configs = [config for arm in plan.arms for config in arm.configs]
    modules = list(_FOR_EVERY_JOB)
    if any(config.model.lora.rank or unstack(config.model).adapters for config in configs):
        modules.append("peft")
    # TRL imports vLLM wherever that is installed, and vLLM looks at the GPUs as it loads.
    for config in (each for each in configs if not (each.trainer.option.has_own_parts and find_spec("vllm"))):
        shipped = (part.target for _, part in config.components() if part.is_shipped)
        modules += [target.rpartition(".")[0] for target in shipped]
    yield from (partial(import_module, name) for name in dict.fromkeys(modules))
    yield partial(_load_classes, plan.config.model)


@contextmanager
def leaving_cuda_alone() -> Iterator[None]:
    """Some libraries ask for a GPU as they load. Asking CUDA itself would bar every forked process from using it."""
    before = os.environ.get(_ASK_WITHOUT_CUDA)
    os.environ[_ASK_WITHOUT_CUDA] = "1"
    try:
        yield
    finally:
        del os.environ[_ASK_WITHOUT_CUDA]
        os.environ.update({} if before is None else {_ASK_WITHOUT_CUDA: before})


def reseed() -> None:
    """A fresh process would seed these from the system. Python does so itself after a fork."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _load_classes(model: ModelConfig) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    from ablation.model.hub_cache import location

    base = unstack(model).base
    source = {"revision": base.revision, "trust_remote_code": False, "local_files_only": True}
    architecture = AutoConfig.from_pretrained(location(base), **source)
    MODEL_FOR_CAUSAL_LM_MAPPING[type(architecture)]
    with suppress(ImportError):  # a table of some thousand patterns, which loading any model compiles
        import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping(architecture.model_type)
