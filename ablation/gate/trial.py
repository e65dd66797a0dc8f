"""Runs one kernel on one case, and returns the tensors that are compared."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from ablation.gate.case import Case
from ablation.loss.batch import LossBatch
from ablation.loss.head import unprobed_loss
from ablation.loss.objective import Objective, TokenLoss
from ablation_kernels import HeadOutput, Kernel
from ablation_kernels.chunked import ChunkedKernel

# As in any fp16 training, the loss is scaled up so that small gradients do not underflow.
_FP16_LOSS_SCALE = 256.0
# Adam's usual epsilon would turn the rounding of a gradient near 0 into a whole step.
_ADAM = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.0}


class Trial:
    def __init__(self, kernel: Kernel, objective: Objective, case: Case, dtype: torch.dtype) -> None:
        self._kernel, self._objective = kernel, copy.copy(objective)
        self._objective.config = replace(objective.config, beta=case.beta, entropy_bonus=case.entropy_bonus)
        if case.chunk_rows and isinstance(kernel, ChunkedKernel):
            self._kernel = copy.copy(kernel)
            self._kernel.chunk_rows = case.chunk_rows
        # Its own copy of everything, because a candidate may write to its inputs.
        small = {key: tensor for key, tensor in case.tensors().items() if key not in ("hidden", "weight")}
        self._case = case.changed({key: tensor.clone() for key, tensor in small.items()})
        self._dtype, self._wide = dtype, torch.promote_types(dtype, torch.float32)
        hidden, self._states = self._case.inputs()
        head_dtype = self._wide if case.master else dtype
        self._leaves = {"hidden": hidden.to(self._wide, copy=True).requires_grad_()}
        for name, tensor in {"weight": case.weight, "bias": case.bias}.items():
            if tensor is not None:
                self._leaves[name] = tensor.to(head_dtype, copy=True).requires_grad_(not case.frozen)

    def results(self) -> dict[str, Tensor]:
        return self._trajectory() if self._case.steps else self._one_step()

    def loss_terms(self, logprobs: Tensor, entropy: Tensor | None) -> Tensor:
        """Each token's term of the loss, had the kernel given these."""
        case = self._case
        if case.upstream is not None:
            return (logprobs if entropy is None else logprobs - case.entropy_bonus * entropy) * case.upstream[case.mask]
        return TokenLoss(self._objective, self._batch())(logprobs, slice(None), entropy)

    def scored(self) -> Tensor:
        """The log-probs without gradients, as old and reference log-probs are computed."""
        with torch.no_grad():
            return self._logprobs()

    def _one_step(self) -> dict[str, Tensor]:
        scored = self.scored()
        output = self._backward(self._batch())
        results = {"loss": output.loss.detach(), "log-probs": output.logprobs, "log-probs without grad": scored}
        if output.entropy is not None:
            results["entropy"] = output.entropy
        for name, leaf in self._leaves.items():
            if leaf.requires_grad:
                results[f"{name} gradient"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        return results

    def _trajectory(self) -> dict[str, Tensor]:
        trained = {name: leaf for name, leaf in self._leaves.items() if leaf.requires_grad}
        start = {name: leaf.detach().clone() for name, leaf in trained.items()}
        optimizer = torch.optim.AdamW(trained.values(), **_ADAM)  # type: ignore[arg-type]
        for step in range(self._case.steps):
            optimizer.zero_grad()
            self._backward(self._batch(rewards_rolled=step))
            optimizer.step()
        return {f"change of {name}": leaf.detach() - start[name] for name, leaf in trained.items()}

    def _batch(self, rewards_rolled: int = 0) -> LossBatch:
        case = self._case
        return self._objective.batch(
            case.mask,
            case.rewards.roll(rewards_rolled),
            group_size=case.group_size,
            max_tokens=case.max_tokens,
            old_logps=case.old_logps,
            ref_logps=case.ref_logps,
            dtype=self._wide,
        )

    def _backward(self, batch: LossBatch) -> HeadOutput:
        case = self._case
        head = case.head(self._leaves["weight"], self._leaves.get("bias"))
        if case.upstream is None:
            output = unprobed_loss(
                self._kernel, self._objective, batch, self._hidden(), head, case.tokens, self._states
            )
        elif case.entropy_bonus:
            scores = self._kernel.logprobs_and_entropy(self._hidden(), head, case.tokens[case.mask], self._states)
            output = HeadOutput(self.loss_terms(*scores).sum(), *(score.detach() for score in scores))
        else:
            logprobs = self._logprobs()
            output = HeadOutput(self.loss_terms(logprobs, None).sum(), logprobs.detach())
        protection = _FP16_LOSS_SCALE if self._dtype == torch.float16 else 1.0
        if output.loss.requires_grad:
            (output.loss * (case.loss_scale * protection)).backward()
        for leaf in self._leaves.values() if protection != 1 else ():
            if leaf.grad is not None:
                leaf.grad /= protection
        return output

    def _logprobs(self) -> Tensor:
        case = self._case
        head = case.head(self._leaves["weight"], self._leaves.get("bias"))
        return self._kernel.logprobs(self._hidden(), head, case.tokens[case.mask], self._states)

    def _hidden(self) -> Tensor:
        hidden, weight = self._leaves["hidden"], self._leaves["weight"]
        if self._case.tied:
            embeddings = weight[torch.arange(len(hidden), device=hidden.device) % len(weight)]
            hidden = hidden + (embeddings - embeddings.detach())  # a second path to the head, with the same values
        return hidden.to(self._dtype)
