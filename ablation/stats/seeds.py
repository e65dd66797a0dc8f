"""Independent random streams, so that no stream's state has to be stored or shared."""

import hashlib


def stream_seed(*parts: int | str) -> int:
    """The seed of the stream that `parts` name, such as `(seed, "rollout", step)`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1
