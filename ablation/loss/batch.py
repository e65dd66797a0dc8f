"""What the loss knows of some completions."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch import Tensor

from ablation.loss.tally import Tally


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
        chosen: dict[str, Any] = {name: value[rows] for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **chosen)

    def by_token(self, of_rows: Tensor) -> Tensor:
        """[B] -> [N], for the unmasked tokens in row-major order."""
        return of_rows[:, None].expand_as(self.mask)[self.mask]
