import math
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from ablation.bench.measure import peak_bytes
from ablation.loss.trl_kernel import TrlKernel
from ablation_kernels import FusedKernel, Head, ReferenceKernel, TritonKernel, token_logprobs

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only")
CHUNKED = [FusedKernel, pytest.param(TritonKernel, marks=needs_triton)]
NAMES = ["reference", "fused", pytest.param("triton", marks=needs_triton)]


def inputs(tokens=9, features=8, vocabulary=37, seed=0):
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(tokens, features, generator=generator).requires_grad_()
    weight = (torch.randn(vocabulary, features, generator=generator) / features**0.5).requires_grad_()
    return hidden, weight, torch.randint(vocabulary, (tokens,), generator=generator)


def total(logprobs, _):
    return logprobs


@pytest.mark.parametrize("make", [lambda _: ReferenceKernel(), *CHUNKED, lambda size: TrlKernel(100 * (size or 9))])
@given(
    shape=st.tuples(st.integers(1, 23), st.integers(1, 19), st.sampled_from([1, 2, 15, 17, 255, 4095, 4097, 8193])),
    chunk=st.sampled_from([None, 3, 8]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    settings=st.tuples(st.sampled_from([1.0, 0.6]), st.sampled_from([1.0, 0.3]), st.sampled_from([None, 2.0, 30.0])),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    seed=st.integers(0, 1000),
)
def test_odd_shapes_match_float64(make, shape, chunk, dtype, settings, flags, seed):
    has_bias, shares_states, one_pass = flags
    hidden, weight, targets = inputs(*shape, seed)
    generator = torch.Generator().manual_seed(seed + 1)
    bias, upstream = torch.randn(shape[2], generator=generator), torch.randn(shape[0], generator=generator)
    states = torch.randint(shape[0], (shape[0],), generator=generator) if shares_states else None
    rounded = [tensor.detach().to(dtype) for tensor in (hidden, weight, bias)]

    def run(kernel, compute, wide):
        leaves = [tensor.to(wide, copy=True).requires_grad_() for tensor in rounded[: 2 + has_bias]]
        head = Head(leaves[1], leaves[2] if has_bias else None, *settings)
        arguments = leaves[0].to(compute), head, targets
        if one_pass:
            loss, logprobs, _ = kernel.loss(*arguments, lambda values, which: values * upstream[which], states)
        else:
            logprobs = kernel.logprobs(*arguments, states)
            loss = (logprobs * upstream).sum()
        return logprobs.detach(), *torch.autograd.grad(loss, leaves)

    exact = run(ReferenceKernel(), torch.float64, torch.float64)
    for actual, expected in zip(run(make(chunk), dtype, torch.float32), exact, strict=True):
        assert (actual - expected).norm() <= max(1e-5, 4 * torch.finfo(dtype).eps) * (expected.norm() + 0.1)


@pytest.mark.parametrize("make", CHUNKED)
def test_entropy_and_tokens_that_are_ruled_out(make):
    hidden, weight, _ = inputs(vocabulary=5000)
    bias = torch.zeros(5000).index_fill(0, torch.arange(4500), -math.inf)  # a whole first tile
    head, targets = Head(weight, bias, temperature=0.8), torch.full((9,), 4999)
    output = make(4).loss(hidden, head, targets, total)
    output.loss.backward()
    expected = torch.distributions.Categorical(logits=head.logits(hidden))
    torch.testing.assert_close(output.entropy, expected.entropy())
    torch.testing.assert_close(output.logprobs, expected.log_prob(targets))
    assert not weight.grad[:4500].any() and weight.grad[4500:].all()


@pytest.mark.parametrize("make", CHUNKED)
def test_a_nan_anywhere_in_a_row_shows(make):
    hidden, weight, targets = inputs()
    bias = torch.zeros(37).index_fill(0, torch.tensor(36), math.nan)
    assert make().logprobs(hidden, Head(weight, bias), targets.clamp(max=35)).isnan().all()


@pytest.mark.parametrize("make", CHUNKED)
def test_a_head_large_enough_for_onednn(make, monkeypatch):
    monkeypatch.setattr("ablation_kernels.products.MKL_IS_AT_HOME", False)
    hidden, weight, targets = inputs(tokens=101, features=65, vocabulary=4099)
    bias = torch.linspace(-1, 1, 2 * 4099)[::2].requires_grad_()
    losses = [kernel.loss(hidden, Head(weight, bias), targets, total).loss for kernel in (make(50), ReferenceKernel())]
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, (hidden, weight, bias))) for loss in losses))


def flops(work):
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize(("frozen", "products"), [(False, 3), (True, 2)])
def test_training_makes_three_products_over_the_states_in_use(frozen, products):
    hidden, weight, _ = inputs(tokens=50)
    states, targets = torch.tensor([40, 3, 3, 17, 40, 3]), torch.tensor([1, 2, 2, 0, 5, 7])
    head = Head(weight.requires_grad_(not frozen))
    counted = flops(lambda: FusedKernel(2).loss(hidden, head, targets, total, states).loss.backward())
    assert counted == products * 2 * 3 * weight.numel()


LOSSES = {
    "plain": lambda kernel, *given: kernel.loss(*given, total).loss,
    "entropy": lambda kernel, *given: kernel.entropy_loss(*given, lambda logps, _, entropy: logps + entropy).loss,
    "whole rows": lambda kernel, *given: sum(kernel.logprobs_and_entropy(*given)).sum(),
}


@pytest.mark.parametrize(("loss", "products"), [("entropy", 3), ("whole rows", 4)])
def test_the_entropy_costs_no_further_product(loss, products):
    hidden, weight, targets = inputs()
    counted = flops(lambda: LOSSES[loss](FusedKernel(2), hidden, Head(weight), targets).backward())
    assert counted == products * 2 * len(hidden) * weight.numel()


@pytest.mark.parametrize("make", [lambda _: ReferenceKernel(), *CHUNKED])
def test_a_banned_token_leaves_the_entropys_gradient_finite(make):
    hidden, weight, _ = inputs()
    head, targets = Head(weight, torch.tensor([0.0] * 36 + [-math.inf])), torch.arange(9)
    found = torch.autograd.grad(LOSSES["entropy"](make(4), hidden, head, targets), hidden)
    expected = torch.autograd.grad(LOSSES["entropy"](ReferenceKernel(), hidden, Head(weight[:36]), targets), hidden)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("loss", LOSSES)
def test_ten_times_the_tokens_adds_no_logits_memory(loss):
    def peak(tokens):
        hidden, weight, targets = inputs(tokens, features=4, vocabulary=4096)
        step = lambda: LOSSES[loss](FusedKernel(32), hidden, Head(weight), targets).backward()  # noqa: E731
        return peak_bytes(step, torch.device("cpu"))

    assert 32 * 4096 * 4 < peak(640) < peak(64) + 4096 * 4 * 2


def test_the_head_gradient_is_never_copied():
    hidden, weight, targets = inputs(2, features=256, vocabulary=1024)
    step = lambda: FusedKernel().loss(hidden, Head(weight), targets, total).loss.backward()  # noqa: E731
    assert weight.nbytes < peak_bytes(step, torch.device("cpu")) < 1.1 * weight.nbytes


def test_backward_twice_gives_twice_the_gradient():
    hidden, weight, targets = inputs()
    loss = FusedKernel().loss(hidden, Head(weight), targets, total).loss
    loss.backward(retain_graph=True)
    once = weight.grad.clone()
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(weight.grad, 3 * once)


@pytest.mark.parametrize("make", CHUNKED)
def test_small_fp16_gradients_do_not_underflow(make):
    hidden, weight, targets = inputs()
    expected = torch.autograd.grad(ReferenceKernel().logprobs(hidden, Head(weight), targets).sum() * 1e-9, weight)[0]
    make().loss(hidden.half(), Head(weight), targets, lambda values, _: values * 1e-9).loss.backward()
    assert (weight.grad - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("name", NAMES)
def test_token_logprobs(name):
    hidden, weight, targets = inputs()
    bias = torch.linspace(-1, 1, 37)
    logits = 3 * torch.tanh((hidden @ weight.T + bias) * 2 / 3) / 0.5
    expected = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
    settings = {"kernel": name, "bias": bias, "temperature": 0.5, "logit_scale": 2.0, "softcap": 3.0}
    actual = token_logprobs(hidden.T.contiguous().T, weight, targets.int(), **settings)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(side.sum(), (hidden, weight)) for side in (actual, expected)))
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = token_logprobs(hidden, weight, targets, kernel=name)
    assert under_autocast.dtype == torch.float32
    assert torch.equal(under_autocast, token_logprobs(hidden.bfloat16(), weight, targets, kernel=name))


@pytest.mark.parametrize("name", NAMES)
def test_no_tokens(name):
    hidden, weight, targets = inputs(tokens=0)
    token_logprobs(hidden, weight, targets, kernel=name).sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": "fast"}, "no kernel 'fast'"),
        ({"targets": torch.full((9,), -100)}, "from 0 to 36"),
        ({"targets": torch.full((9,), 37)}, "from 0 to 36"),
        ({"targets": torch.zeros(9)}, "9 integers"),
        ({"weight": torch.zeros(8, 37)}, r"weight \[V, H\]"),
        ({"bias": torch.zeros(1)}, "bias of shape"),
        ({"temperature": 0.0}, "temperature must be above 0"),
    ],
)
def test_token_logprobs_refuses(change, message):
    arguments = dict(zip(("hidden", "weight", "targets"), inputs(), strict=True))
    with pytest.raises(ValueError, match=message):
        token_logprobs(**arguments | {"kernel": "fused"} | change)


def test_without_triton_the_message_names_the_way_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "ablation_kernels.triton_programs", raising=False)
    with pytest.raises(ValueError, match="kernel=fused"):
        TritonKernel()
