"""The model's own forward pass, which updates and rollout engines are judged against, and changes to its weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ablation.model.policy import Policy
from ablation.model.sharding import is_split, own_part, set_whole, whole
from ablation.records import Tokens
from ablation.training.batch import pad_rows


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
