"""The table that every command prints."""

from collections.abc import Sequence


def columns(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> str:
    """Cells are never cut or wrapped, so output can be searched. With `numbers`, all but the first are flush right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    pad = str.rjust if numbers else str.ljust
    return "\n".join("  ".join([row[0].ljust(first), *map(pad, row[1:], others)]).rstrip() for row in rows)
