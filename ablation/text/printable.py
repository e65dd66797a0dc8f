"""Text may quote a user's data or a model's output, which must not drive a terminal or reorder a page."""

import re


def printable(text: str, keep: str = "") -> str:
    """Control characters, direction marks and lone surrogates become their escapes, and line breaks spaces."""
    text = text if "\n" in keep else re.sub(r"\r?\n\s*", " ", text)
    return text if text.isprintable() else "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)
