"""Lists in the arguments that Hydra does not read, such as `bench.shapes` and `ablate contrast`'s sizes."""


def split_commas(text: str) -> list[str]:
    """`a,b`, `[a, b]` and `a,b,` are the same list."""
    return [word for part in text.strip().strip("[]").split(",") if (word := part.strip())]
