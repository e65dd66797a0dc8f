"""The sizes that a job's memory is estimated from. The plan keeps them, so that later waves are sized alike."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    parameters: int
    layers: int
    width: int
    inner: int  # of the feed-forward block
    query_width: int  # of all heads together
    key_width: int
    vocabulary: int
    is_tied: bool  # the head is the embedding
    stored_bytes: int  # of a weight in the model's files

    @property
    def head(self) -> int:
        return self.vocabulary * self.width

    @property
    def in_layers(self) -> int:
        """The parameters outside the embedding and the head."""
        return max(0, self.parameters - self.head * (1 if self.is_tied else 2))


@dataclass(frozen=True)
class Correction:
    """What `ablate doctor` measured, over the estimate."""

    device: float = 1.0
    host: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Sizing:
    shape: ModelShape
    usual_prompt: int  # in tokens
    longest_prompt: int
    shared_prompt: int = 0  # the tokens that every prompt starts with
    device_bytes: float | None = None  # of a GPU, if planning could tell
    corrections: dict[str, Correction] = field(default_factory=dict)  # by `implementation_key`
