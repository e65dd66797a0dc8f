"""The sizes that a job's memory is estimated from. The plan keeps them, so that later waves are sized alike."""

from dataclasses import dataclass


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


@dataclass(frozen=True, kw_only=True)
class Sizing:
    shape: ModelShape
    usual_prompt: int  # in tokens
    longest_prompt: int
    shared_prompt: int = 0  # the tokens that every prompt starts with
    device_bytes: float | None = None  # of a GPU, if planning could tell
