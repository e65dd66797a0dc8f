"""The report as blocks of plain text, which become both the page and its Markdown twin.

Blocks hold no markup. Each template escapes all that it is given, so no block has to know whose text it holds.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ablation.printable import printable
from ablation.report.text import ABSENT, markdown_text

MAX_TEXT = 6000  # characters shown of a completion or a traceback; the stored files keep the rest


@dataclass(frozen=True)
class Text:
    text: str
    style: str = ""  # "note" or "notice"


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Code:
    text: str
    label: str = ""
    badge: str = ""


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it is set flush right."""
        looks_numeric = re.compile(rf"[{ABSENT}+\N{{MINUS SIGN}}\d][^a-df-z]*(to [^a-z]*)?").fullmatch
        return [all(not cell or looks_numeric(cell) for cell in column) for column in zip(*self.rows, strict=True)]


@dataclass(frozen=True)
class Figure:
    name: str  # of its file under figures/, without the ending
    caption: str
    svg: str


@dataclass(frozen=True)
class Box:
    """Blocks that belong together: a "card" with a badge, a "grid" of columns, or a "fold" that opens on a click."""

    style: str
    blocks: Sequence["Block"]
    title: str = ""
    badge: str = ""


Block = Text | Heading | Code | Table | Figure | Box


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    facts: dict[str, str]
    sections: dict[str, list[Block]]


def table(records: Iterable[Any], columns: Mapping[str, Callable[[Any], object]]) -> Table:
    return Table(list(columns), [[str(cell(record)) for cell in columns.values()] for record in records])


def folded_if_long(title: str, block: Table, rows: int = 16) -> Block:
    return Box("fold", [block], title) if len(block.rows) > rows else block


def clipped(text: str) -> str:
    """The start and the end of a long text: an answer or an exception comes last."""
    half = MAX_TEXT // 2
    return text if len(text) <= MAX_TEXT else f"{text[:half]}\n[{len(text) - MAX_TEXT:,} characters]\n{text[-half:]}"


def render_html(document: Document) -> str:
    return _environment(autoescape=True).get_template("report.html.jinja").render(document=document)


def render_markdown(document: Document) -> str:
    return _environment(autoescape=False).get_template("report.md.jinja").render(document=document)


def _environment(*, autoescape: bool) -> Environment:
    environment = Environment(
        loader=PackageLoader("ablation.report"),
        autoescape=autoescape,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "line": printable,
        "lines": lambda text: printable(text, keep="\n\t"),
        "md": markdown_text,
        "fence": lambda text: "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))]),
        "base64": lambda text: b64encode(text.encode()).decode(),
        "anchor": lambda title: title.lower().replace(" ", "-"),
    }
    return environment
