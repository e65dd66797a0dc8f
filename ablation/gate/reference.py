"""What the gate compares with: plain logits in float64, the model's own forward pass, and the measures of error."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ablation.gate.case import Case
from ablation.model.policy import Policy
from ablation.model.sharding import is_split, own_part, set_whole, whole
from ablation.records import Tokens
from ablation.training.batch import pad_rows
from ablation_kernels import Head, HeadOutput, ReferenceKernel
from ablation_kernels.interface import TokenLossFunction

_BLOCK_LOGITS = 2**26


class GateReference(ReferenceKernel):
    """The reference kernel with entropy, and in blocks of tokens where float64 logits would not fit."""

    def logprobs(self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None) -> Tensor:
        return torch.cat(_in_blocks(super().logprobs, hidden, head, targets, states))

    def logprobs_and_entropy(
        self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = zip(*_in_blocks(super().logprobs_and_entropy, hidden, head, targets, states), strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    def loss(
        self, hidden: Tensor, head: Head, targets: Tensor, token_loss: TokenLossFunction, states: Tensor | None = None
    ) -> HeadOutput:
        with torch.no_grad():
            blocks = hidden.split(_block_size(head))
            entropy = torch.cat([torch.special.entr(head.logits(rows).softmax(-1)).sum(-1) for rows in blocks])
        output = super().loss(hidden, head, targets, token_loss, states)
        return output._replace(entropy=entropy if states is None else entropy[states])


def exact_logprobs(case: Case) -> Tensor:
    """[B, T] in float64, with 0 outside the mask."""
    hidden, states = case.inputs()
    head = case.head(case.weight, case.bias)
    logprobs = GateReference().logprobs(hidden.double(), head, case.tokens[case.mask], states)
    return logprobs.new_zeros(case.mask.shape).masked_scatter(case.mask, logprobs)


def _in_blocks(score: Callable, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None) -> list:
    size = _block_size(head)
    if max(len(hidden), len(targets)) <= size:
        return [score(hidden, head, targets, states)]
    blocks = zip((hidden if states is None else hidden[states]).split(size), targets.split(size), strict=True)
    return [checkpoint(score, rows, head, ids, use_reentrant=False) for rows, ids in blocks]


def _block_size(head: Head) -> int:
    return max(1, _BLOCK_LOGITS // len(head.weight))


def stock_distributions(
    policy: Policy, rows: Sequence[tuple[Tokens, Tokens]], temperature: float, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Log-probs [N, V] at every completion token of the (prompt, completion) rows, with the model run in `dtype`."""
    tokens = pad_rows([(*prompt, *completion[:-1]) for prompt, completion in rows], policy.device)
    width = tokens.shape[1]
    # A model that does not know `logits_to_keep` returns more, so positions are counted from the end.
    kept = width + 1 - min(len(prompt) for prompt, _ in rows)
    inputs = {"input_ids": tokens, "use_cache": False, "logits_to_keep": kept}
    if dtype == torch.float64:
        weights = {name: parameter.double() for name, parameter in policy.model.named_parameters()}
        logits = torch.func.functional_call(policy.model, weights, kwargs=inputs).logits
    else:
        with torch.autocast(policy.device.type, dtype, enabled=dtype != torch.float32):
            logits = policy.model(**inputs).logits
    first = logits.shape[1] - width - 1
    cells = [
        index * logits.shape[1] + first + len(prompt) + offset
        for index, (prompt, completion) in enumerate(rows)
        for offset in range(len(completion))
    ]
    picked = logits.flatten(0, 1).index_select(0, torch.tensor(cells, device=policy.device))
    # An fp32 sum over a large vocabulary would be the largest error in the comparison.
    return (picked.double() / temperature).log_softmax(-1).float()


def shaker(policy: Policy) -> Callable[[float], None]:
    """A function that adds noise to every trainable weight, relative to its size."""
    parameters = [parameter.detach() for parameter in policy.trainable().values()]
    generator = torch.Generator().manual_seed(0)

    def shake(size: float) -> None:
        for parameter in parameters:
            values = whole(parameter)
            matrix = values.view(-1, parameter.shape[-1] if parameter.ndim else 1)
            # Of rank one, which is far quicker to draw. A new LoRA adapter or bias is all zeros.
            left, right = (torch.randn(length, generator=generator).to(values) for length in matrix.shape)
            matrix.addr_(left, right, alpha=size * (float(matrix[:64].square().mean().sqrt()) or 0.1))
            if is_split(parameter):
                set_whole(parameter, values)
        policy.version += 1

    return shake


@contextmanager
def restored_weights(policy: Policy) -> Iterator[Callable[[float], None]]:
    """Yield a `shaker`, whose work is undone on exit."""
    parts = list(map(own_part, policy.trainable().values()))
    originals = [part.to("cpu", copy=True) for part in parts]
    try:
        yield shaker(policy)
    finally:
        for part, original in zip(parts, originals, strict=True):
            part.copy_(original)
        policy.version += 1


def norm(tensor: Tensor) -> float:
    # Row by row: one long fp32 sum loses digits, and a float64 copy of a whole head is large.
    return float(torch.atleast_2d(tensor).norm(dim=-1).double().norm())


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The L2 error over the expected norm. Where 0 is expected, the L2 error itself."""
    return norm(actual - expected) / (norm(expected) or 1.0)


def largest_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).abs().max()) if expected.numel() else 0.0


def signed_error(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """How much too large `actual` is as a whole (0.001 for `1.001 * expected`), and that figure's rounding noise."""
    by_row = ((actual - expected) * expected).reshape(len(expected), -1).sum(1) / (norm(expected) ** 2 or math.inf)
    return float(by_row.sum()), float(by_row.norm())
