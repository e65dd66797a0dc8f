"""What the loss knows of some completions."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from ablation.loss.tally import Tally
from ablation_kernels.transfers import on_host, select_rows, upload


@dataclass(frozen=True, kw_only=True)
class LossBatch:
    """B completions, padded to T tokens. The rows of a group are adjacent."""

    mask: Tensor  # bool [B, T]: the tokens that train
    rewards: Tensor  # [B]
    advantages: Tensor  # [B]
    weights: Tensor  # [B, T], 0 outside the mask
    old_logps: Tensor | None  # [B, T]; None on policy
    ref_logps: Tensor | None  # [B, T]; None without KL
    group_size: int
    max_tokens: int
    engine_logps: Tensor | None = None  # [B, T]: what the rollout engine gave the tokens that it sampled
    entropy_weights: Tensor | None = None  # [B]: what each of a row's tokens weighs in the entropy bonus
    tally: Tally = field(default_factory=Tally, compare=False)  # of the objective's metrics; selections share it

    def select(self, rows: Tensor) -> "LossBatch":
        """Some rows, with the whole step's advantages and denominators."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        chosen: dict[str, Any] = {
            name: select_rows(value, rows) for name, value in values.items() if isinstance(value, Tensor)
        }
        return replace(self, **chosen)

    def by_token(self, of_rows: Tensor) -> Tensor:
        """[B] -> [N], for the unmasked tokens in row-major order."""
        return of_rows[self.cells[0]]

    def unmasked(self, values: Tensor) -> Tensor:
        """`values[self.mask]`, without waiting for a GPU to count the tokens."""
        return values[self.cells]

    def targets(self, tokens: Tensor) -> Tensor:
        """`unmasked` for the tokens [B, T], which a kernel also reads on the host."""
        return upload(on_host(tokens)[on_host(self.mask)], tokens.device)

    @cached_property
    def cells(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each unmasked token."""
        rows, columns = upload(on_host(self.mask).nonzero().T, self.mask.device)
        return rows, columns
