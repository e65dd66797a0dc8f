"""The kernel gate: the candidate and the reference, each against float64 on identical inputs."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from ablation.config.gate import GateConfig
from ablation.gate import sized_cases
from ablation.gate.built_in import built_in_cases, entropy_cases, huge_cases
from ablation.gate.case import DTYPES, Case
from ablation.gate.case_files import write_case
from ablation.gate.measures import largest_error, relative_error, signed_error
from ablation.gate.reference import GateReference, exact_logprobs
from ablation.gate.results import Check, GateResult
from ablation.gate.sizes import Reach, Sizes
from ablation.gate.trial import Trial
from ablation.loss.objective import Objective
from ablation.loss.own_kernel import HeadLossKernel, LogprobsKernel, NoForm, WholeLossKernel
from ablation_kernels import Kernel
from ablation_kernels.chunked import ChunkedKernel

# With fewer tokens, a signed error cannot be told from rounding.
_BIAS_TOKENS = 256
_MANY_CHUNKS, _MANY_INTERPRETED_CHUNKS = 256, 16
_HEAD_FEATURES = {"bias": None, "logit_scale": 1.0, "softcap": None}


class KernelGate:
    """Collects the checks of one kernel, and notes on what could not be checked."""

    def __init__(
        self,
        kernel: Kernel,
        objective: Objective,
        config: GateConfig,
        device: torch.device,
        folder: Path,
        reach: Reach | None = None,
    ) -> None:
        self._kernel, self._objective, self._config = kernel, objective, config
        self._device, self._folder = device, folder
        self._checks: list[Check] = []
        self._reach = reach or Reach()
        self._kept = count(1)

    def result(self, option: str) -> GateResult:
        interpreted = self._kernel.is_interpreted(self._device)
        found = tuple(self._checks), interpreted, tuple(self._reach.notes), self._reach.sizes
        return GateResult("kernel", option, *found, lacks_entropy=not self._kernel.differentiates_entropy)

    def check_built_in(self) -> None:
        for case in built_in_cases(self._config.trajectory_steps):
            self.check(self._within_reach(case), self._config.precisions)
            if case.name == "long batch" and isinstance(self._kernel, ChunkedKernel):
                chunks = _MANY_INTERPRETED_CHUNKS if self._kernel.is_interpreted(self._device) else _MANY_CHUNKS
                split = replace(case, name=f"long batch in {chunks} chunks", chunk_rows=case.mask.numel() // chunks)
                self.check(split, self._config.precisions)
        for case in entropy_cases() if self._kernel.differentiates_entropy else ():
            self.check(case, self._config.precisions)
        if self._device.type != "cuda" or self._kernel.is_interpreted(self._device):
            self._reach.note("The cases with over 2^31 logits and over 65,535 rows run only on a GPU.")
            return
        for case in huge_cases():
            self.check(case, self._config.precisions, may_not_fit=True)

    def check_sizes(self, sizes: Sizes, vocabulary: int, width: int, run_precision: str) -> None:
        interpreted = self._kernel.is_interpreted(self._device)
        self.check(sized_cases.whole_head(vocabulary, width), [run_precision], may_not_fit=True)
        if interpreted:
            self._reach.note("The whole vocabulary and a whole micro-batch were not tried together in the interpreter.")
        else:
            case = sized_cases.whole_vocabulary_in_a_micro_batch(vocabulary, sizes, self._device)
            self.check(case, [run_precision], may_not_fit=True)
        # No run uses fp16, where so many tokens' gradients underflow in a kernel that fuses its backward pass.
        precisions = [name for name in self._config.precisions if name != "fp16" and not interpreted]
        for case in sized_cases.longest_rows(sizes), sized_cases.many_tokens(sizes):
            self.check(self._within_reach(case), precisions or [run_precision])

    def check(self, case: Case, precisions: Iterable[str], may_not_fit: bool = False) -> None:
        for precision in precisions:
            dtype = DTYPES[precision]
            given = self._clear_of_clip_edges(_rounded(case.to(self._device), dtype), dtype)
            try:
                actual = Trial(self._kernel, self._objective, given, dtype).results()
            except Exception as error:
                # What it returns is part of its form, unless it has shown that it can return the right thing.
                if isinstance(error, NoForm) and not self._reach.sizes:
                    raise
                if may_not_fit and isinstance(error, torch.OutOfMemoryError):
                    self._reach.note(f"The case '{case.name}' did not fit in this GPU's memory in {precision}.")
                    continue
                checks = [Check.raised(case.name, precision, error)]
            else:
                checks = list(self._compare(given, precision, actual))
                self._note_sizes(case)
            if not all(check.passed for check in checks):
                name = re.sub(r"[^a-z0-9]+", "-", f"{next(self._kept)} {case.name[:60].lower()} {precision}")
                write_case(given, path := self._folder / f"{name}.safetensors")
                checks = [check if check.passed else replace(check, replay=str(path)) for check in checks]
            self._checks += checks

    def _note_sizes(self, case: Case) -> None:
        (vocabulary, width), tokens = case.weight.shape, int(case.mask.sum())
        self._reach.add(vocabulary=vocabulary, width=width, rows=len(case.mask), completion_tokens=case.mask.shape[1])
        self._reach.add(batch_tokens=tokens, logits=tokens * vocabulary)

    def _compare(self, case: Case, precision: str, actual: dict[str, Tensor]) -> Iterator[Check]:
        config, exact_trial = self._config, Trial(GateReference(), self._objective, case, torch.float64)
        exact = exact_trial.results()
        reference = Trial(GateReference(), self._objective, case, DTYPES[precision]).results()

        for name, value in actual.items():
            floor, detail = config.floor[precision], ""
            if value.shape != exact[name].shape:
                yield Check(case.name, name, precision, None, 0.0, False, f"Its shape is {list(value.shape)}.")
                continue
            if name == "loss":
                # Terms of both signs cancel, so the errors are taken term by term, over the terms' total size.
                terms, rounded = (
                    exact_trial.loss_terms(side["log-probs"].double(), side.get("entropy"))
                    for side in (exact, reference)
                )
                size = float(terms.abs().sum()) or 1.0
                error, own = largest_error(value, exact[name]) / size, float((rounded - terms).abs().sum()) / size
            elif name.startswith(("log-probs", "entropy")):
                error, own = (largest_error(side, exact[name]) for side in (value, reference[name]))
            else:
                error, own = (relative_error(side, exact[name]) for side in (value, reference[name]))
                if not exact[name].any():
                    # Adam would turn the smallest remainder into a whole step.
                    floor, detail = 0.0, "It must be exactly 0." if error else ""
            yield Check.measured(case.name, name, precision, error, floor + config.reference_factor * own, detail)

            if name in ("hidden gradient", "weight gradient") and case.mask.sum() >= _BIAS_TOKENS:
                (bias, _), (own, noise) = (signed_error(side, exact[name]) for side in (value, reference[name]))
                bound = config.bias_floor[precision] + config.reference_factor * abs(own) + config.bias_sigmas * noise
                detail = f"As a whole it is too {'large' if bias > 0 else 'small'}." if abs(bias) > bound else ""
                yield Check.measured(case.name, f"signed bias of the {name}", precision, abs(bias), bound, detail)

    def _clear_of_clip_edges(self, case: Case, dtype: torch.dtype) -> Case:
        """Move ratios that rounding could push over a clip's edge, where the gradient jumps, to its far side."""
        if case.old_logps is None:
            return case
        exact, settings, mask = exact_logprobs(case), self._objective.config, case.mask
        # Under a product of ratios, each token takes its share of a row's change.
        share = 1 / mask.sum(1, keepdim=True).clamp(min=1) if settings.ratio_level == "product" else 1.0

        def as_clipped(log_ratios: Tensor) -> Tensor:
            return self._objective.ratios_to_clip(log_ratios.where(mask, 0), mask).log()

        scored = exact.masked_scatter(mask, Trial(GateReference(), self._objective, case, dtype).scored().double())
        margin = self._config.floor.fp32 + self._config.reference_factor * float(as_clipped(scored - exact).abs().max())
        old = exact - (exact - case.old_logps) * share
        for bound, outwards in zip(reversed(settings.ratio_bounds), (margin, -margin), strict=True):
            distance = (math.log(bound) if bound > 0 else -math.inf) - as_clipped(exact - old)
            old = torch.where(distance.abs() < margin, old - (distance + 1.01 * outwards) * share, old)
        return replace(case, old_logps=old.float().where(mask, case.old_logps))

    def _within_reach(self, case: Case) -> Case:
        """Take out of a built-in case what a user's function has no argument for. Training refuses those too."""
        kernel = self._kernel
        absent: dict = {}
        if isinstance(kernel, LogprobsKernel):
            absent = _HEAD_FEATURES
        elif isinstance(kernel, WholeLossKernel):
            absent = {"old_logps": None, "beta": self._objective.config.beta}
            absent |= {"bias": None, "softcap": None} if isinstance(kernel, HeadLossKernel) else {}
        else:
            return case
        for key in sorted(absent.keys() - kernel.takes):
            self._reach.note(f"It has no `{key}` argument, so that was not varied. A run that needs it is refused.")
            case = case.changed({key: absent[key]})
        return replace(case, beta=0.0) if case.ref_logps is None else case


def _rounded(case: Case, dtype: torch.dtype) -> Case:
    """Float64 starts from the same rounded inputs, so that only the computation's error is measured."""
    bias = None if case.bias is None else case.bias.to(dtype).float()
    return replace(case, hidden=case.hidden.to(dtype).float(), weight=case.weight.to(dtype).float(), bias=bias)
