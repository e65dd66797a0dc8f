"""The shipped kernels pass the kernel gate, and each planted fault is rejected by the check that is there for it."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ablation.gate import kernel_cases, reference
from ablation.gate.case_files import read_case
from ablation.gate.kernel import KernelGate
from ablation.gate.run import check_option
from ablation.loss.objective import Objective
from ablation.loss.own_kernel import adapt
from ablation_kernels import FusedKernel, Head, Kernel, ReferenceKernel, TritonKernel, chunked

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only")


@pytest.fixture(scope="module")
def tolerances(tiny_config):
    return tiny_config().gate


@pytest.fixture
def new_gate(tolerances, tmp_path):
    def new(kernel, precisions=("fp32",), objective="grpo"):
        kernel = kernel if isinstance(kernel, Kernel) else adapt("planted", kernel, {})
        config = replace(tolerances, precisions=precisions)
        return KernelGate(kernel, Objective.named(objective), config, torch.device("cpu"), tmp_path)

    return new


@pytest.fixture
def judge(new_gate):
    def run(*arguments, **settings):
        gate = new_gate(*arguments, **settings)
        gate.check_built_in()
        return gate.result("planted")

    return run


def failures(result):
    return {(check.case, check.tensor) for check in result.checks if not check.passed}


@pytest.mark.parametrize("kernel", ["reference", "fused", pytest.param("triton", marks=needs_triton), "trl"])
def test_shipped_kernels_pass_in_every_precision(kernel, tiny_config, make_tiny_model, data, tmp_path):
    config = tiny_config(f"kernel={kernel}", f"model.name={make_tiny_model('gemma2')}", "objective.iterations=2")
    result = check_option("kernel", config, data, tmp_path / "kept")
    assert failures(result) == set()
    assert {check.precision for check in result.checks} == {"fp32", "bf16", "fp16"}
    assert any(check.case == "captured batch" and check.tensor == "weight gradient" for check in result.checks)
    assert result.interpreted == (kernel == "triton" and not torch.cuda.is_available())
    assert not (tmp_path / "kept").exists()


def picked(logits, targets):
    return logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]


def right(hidden, weight, targets, **head):
    return picked(Head(weight, **head).logits(hidden), targets)


def more_exact_than_the_reference(hidden, weight, targets, bias, **head):
    return right(hidden.float(), weight.float(), targets, bias=None if bias is None else bias.float(), **head)


def with_gradient_of(values, other):
    return values.detach() + (other - other.detach())


def temperature_ignored(*tensors, **head):
    return right(*tensors, **head | {"temperature": 1.0})


def last_tile_dropped(hidden, weight, targets, **head):
    logits = Head(weight, **head).logits(hidden)
    whole_tiles = len(weight) // 1024 * 1024 or len(weight)
    return logits.gather(1, targets[:, None])[:, 0] - logits[:, :whole_tiles].logsumexp(-1)


def tile_padded_with_zeros(hidden, weight, targets, **head):
    logits = Head(weight, **head).logits(hidden)
    return picked(torch.nn.functional.pad(logits, (0, -len(weight) % 2)), targets)


def maximum_not_subtracted(hidden, weight, targets, **head):
    logits = Head(weight, **head).logits(hidden)
    return logits.gather(1, targets[:, None])[:, 0] - logits.exp().sum(-1).log()


def gradient_scaled(*tensors, **head):
    return with_gradient_of(logprobs := right(*tensors, **head), 1.001 * logprobs)


def soft_cap_missing_from_backward(hidden, weight, targets, **head):
    capped, plain = (Head(weight, **settings).logits(hidden) for settings in (head, head | {"softcap": None}))
    return picked(with_gradient_of(capped, plain), targets)


def upstream_averaged(*tensors, **head):
    return with_gradient_of(logprobs := right(*tensors, **head), logprobs.mean())


def bias_gets_no_gradient(*tensors, bias, **head):
    return right(*tensors, bias=None if bias is None else bias.detach(), **head)


def stale_head():
    copies = {}

    def kernel(hidden, weight, targets, **head):
        _, first = copies.setdefault(id(weight), (weight, weight.detach().clone()))
        return right(hidden, with_gradient_of(first, weight), targets, **head)

    return kernel


def whole_loss(fault=None):
    def loss(logits, tokens, mask, rewards, group_size, old_logps, ref_logps, temperature, beta, epsilon):
        logps = picked(logits.float() / temperature, tokens)
        groups = rewards.view(-1, group_size)
        groups = groups if fault == "rounded mean" else groups - groups[:, :1]
        spread = groups.std(1, keepdim=True, correction=int(fault != "population std"))
        advantages = ((groups - groups.mean(1, keepdim=True)) / (spread + 1e-4)).view(-1, 1)
        if fault == "mask off by one":
            mask = mask | torch.nn.functional.pad(mask[:, :-1], (1, 0))
        inside = (lambda values: values) if fault == "NaN from padding" else (lambda values: values.where(mask, 0))
        ratio = inside(logps - (logps.detach() if old_logps is None else old_logps)).exp()
        clipped = ratio if fault == "no clipping" else ratio.clamp(1 - epsilon, 1 + epsilon)
        terms = -torch.minimum(ratio * advantages, clipped * advantages)
        if ref_logps is not None:
            gap = inside(ref_logps - logps)
            terms = terms + beta * (gap.expm1() - gap) * (advantages != 0 if fault == "KL skipped" else 1)
        by_row = (terms * mask).sum(1) / mask.sum(1).clamp(min=int(fault != "empty row"))
        return by_row.sum() / ((advantages != 0).sum().clamp(min=1) if fault == "counted after skipping" else len(mask))

    return loss


PLANTED = {
    "temperature ignored": (temperature_ignored, "temperature", "log-probs"),
    "last tile dropped": (last_tile_dropped, "vocabulary one past a tile, logits far below zero", "log-probs"),
    "tile padded with 0": (tile_padded_with_zeros, "vocabulary one past a tile, logits far below zero", "log-probs"),
    "maximum not subtracted": (maximum_not_subtracted, "200 subtracted from every logit", "log-probs"),
    "gradient scaled by 1.001": (gradient_scaled, "on policy", "hidden gradient"),
    "right loss, wrong backward": (soft_cap_missing_from_backward, "soft cap with temperature", "weight gradient"),
    "upstream averaged": (upstream_averaged, "upstream gradients 1 and -3", "weight gradient"),
    "bias gets no gradient": (bias_gets_no_gradient, "head bias", "bias gradient"),
    "stale head": (stale_head(), "trajectory", "change of weight"),
    "mask off by one": (whole_loss("mask off by one"), "on policy", "hidden gradient"),
    "NaN from padding": (whole_loss("NaN from padding"), "NaN and a log-ratio of 100 in padding", "loss"),
    "counted after skipping": (whole_loss("counted after skipping"), "one uniform group", "weight gradient"),
    "population std": (whole_loss("population std"), "on policy", "weight gradient"),
    "rounded mean": (whole_loss("rounded mean"), "uniform rewards", "weight gradient"),
    "no clipping": (whole_loss("no clipping"), "clipping and KL", "weight gradient"),
    "KL skipped": (whole_loss("KL skipped"), "uniform rewards with KL", "weight gradient"),
    "empty row": (whole_loss("empty row"), "every row masked", "loss"),
}


@pytest.mark.parametrize("kernel", [right, more_exact_than_the_reference, whole_loss()])
def test_the_kernels_without_their_faults_pass(judge, kernel):
    assert failures(judge(kernel, ("fp32", "bf16", "fp16"))) == set()


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_rejected(judge, fault):
    kernel, case, tensor = PLANTED[fault]
    result = judge(kernel)
    assert not result.passed
    assert (case, tensor) in failures(result)


def test_a_bf16_accumulator_is_rejected_in_bf16(judge, monkeypatch):
    add_product = chunked.add_product

    def rounding(total, *operands, **settings):
        add_product(total, *operands, **settings)
        total.copy_(total.bfloat16())

    monkeypatch.setattr(chunked, "add_product", rounding)
    assert ("long batch in 256 chunks", "weight gradient") in failures(judge(FusedKernel(), ("bf16",)))


def test_a_function_that_sums_its_chunks_in_bf16_is_rejected(judge):
    def in_chunks(hidden, weight, targets, **head):
        chunks = zip(hidden.split(8), targets.split(8), strict=True)
        return torch.cat([right(rows, weight, ids, **head) for rows, ids in chunks])

    assert ("long batch", "weight gradient") in failures(judge(in_chunks, ("bf16",)))


@needs_triton
def test_truncation_to_bf16_shows_as_signed_bias(judge, monkeypatch):
    from ablation_kernels import triton_programs

    constants = triton_programs.constants
    monkeypatch.setattr(triton_programs, "constants", lambda program, _, *rest: constants(program, None, *rest))
    assert ("long batch", "signed bias of the hidden gradient") in failures(judge(TritonKernel(), ("bf16",)))


def test_a_whole_loss_for_another_objective_is_rejected(judge):
    assert ("on policy", "weight gradient") in failures(judge(whole_loss(), objective="dr_grpo"))


def test_a_failure_replays_from_its_kept_batch(judge, new_gate):
    failed = [check for check in judge(gradient_scaled).checks if not check.passed and check.case != "trajectory"]
    assert len({check.replay for check in failed}) > 10
    for check in {check.replay: check for check in failed}.values():
        gate = new_gate(gradient_scaled)
        gate.check(read_case(Path(check.replay), group_size=2, beta=0.0), ["fp32"])
        again = next(other for other in gate.result("").checks if other.tensor == check.tensor)
        assert (again.error, again.bound) == pytest.approx((check.error, check.bound))


def test_an_exception_is_a_failed_check(judge):
    result = judge(lambda hidden, weight, targets, **head: 1 / 0)
    assert not result.passed
    assert "ZeroDivisionError in test_kernel.py" in result.checks[0].detail


def test_a_function_without_a_soft_cap_is_judged_on_the_rest(judge):
    result = judge(lambda hidden, weight, targets, temperature: right(hidden, weight, targets, temperature=temperature))
    assert result.passed
    assert any("`softcap`" in note for note in result.notes)


def test_the_huge_cases_are_huge_and_their_reference_works_in_blocks(new_gate, monkeypatch):
    many_logits, many_rows = kernel_cases.huge_cases()
    assert int(many_logits.mask.sum()) * len(many_logits.weight) > 2**31
    assert many_rows.mask.sum() > 65_535
    monkeypatch.setattr(reference, "_BLOCK_LOGITS", 2**19)
    gate = new_gate(ReferenceKernel())
    gate.check(replace(many_rows, weight=many_rows.weight[:32], tokens=many_rows.tokens % 32), ["fp32"])
    assert gate.result("").passed


class WithoutTheTilt(FusedKernel):
    def write_tilted_gradient(self, products, head, rows, factors, tilts):
        self.write_softmax_gradient(products, head, rows, factors)


class DetachesTheEntropy(ReferenceKernel):
    def logprobs_and_entropy(self, *arguments):
        logprobs, entropy = super().logprobs_and_entropy(*arguments)
        return logprobs, entropy.detach()


@pytest.mark.parametrize("kernel", [WithoutTheTilt, DetachesTheEntropy])
def test_a_wrong_gradient_of_the_entropy_is_rejected(judge, kernel):
    failed = failures(judge(kernel()))
    assert {case for case, _ in failed} == {case.name for case in kernel_cases.entropy_cases()}


def test_a_kernel_that_replaces_its_parents_computation_does_not_inherit_the_entropy(judge):
    class Own(ReferenceKernel):
        def logprobs(self, *arguments):
            return super().logprobs(*arguments)

    result = judge(Own())
    assert result.passed and result.lacks_entropy


@pytest.mark.parametrize("objective", ["gspo", "cispo", "rloo"])
def test_the_fused_kernel_passes_under_the_newer_objectives(judge, objective):
    assert failures(judge(FusedKernel(), precisions=("fp32", "bf16"), objective=objective)) == set()
