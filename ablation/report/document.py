"""The report as blocks of plain text, which become the page, its Markdown twin, and LaTeX tables.

Blocks hold no markup. Each template escapes all that it is given, so no block has to know whose text it holds.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from ablation.report.text import ABSENT, markdown_text
from ablation.text import printable

MAX_TEXT = 6000  # characters shown of a completion or a traceback; the stored files keep the rest

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", '"': "{''}"}
    | {"\N{MINUS SIGN}": "$-$", "\N{MULTIPLICATION SIGN}": r"$\times$", "\N{PLUS-MINUS SIGN}": r"$\pm$"}
    | {"\N{EN DASH}": "--"}
)
_ROWS_A_PAGE = 12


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
class TableBlock:
    headings: list[str]
    rows: list[list[str]]

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it is set flush right."""
        looks_numeric = re.compile(rf"[{ABSENT}+\N{{MINUS SIGN}}\d][^a-df-z]*(to [^a-z]*)?").fullmatch
        return [all(not cell or looks_numeric(cell) for cell in column) for column in zip(*self.rows, strict=True)]


class Drawing(NamedTuple):
    svg: str
    pdf: bytes


@dataclass(frozen=True)
class Figure:
    name: str  # of its files under figures/, without their endings
    caption: str
    drawing: Drawing


class Cell(NamedTuple):
    text: str
    detail: str = ""  # such as its interval


@dataclass(frozen=True)
class ScoreRow:
    arm: str
    keys: str  # in which it differs from its baseline
    rollout_cost: Cell
    update_cost: Cell
    contrast: Cell
    success: Cell
    collapses: Cell
    difference: Cell
    verdict: Cell
    marks: tuple[int, ...]  # the numbers of the notes that weaken its verdict

    @property
    def marked(self) -> str:
        return f"[{', '.join(map(str, self.marks))}]" if self.marks else ""

    @property
    def figures(self) -> dict[str, Cell]:
        costs = {"Rollout cost": self.rollout_cost, "Update cost": self.update_cost}
        own = {"Contrast": self.contrast, "Success": self.success, "Collapses": self.collapses}
        return costs | own | {"Difference": self.difference}


@dataclass(frozen=True)
class Scoreboard:
    title: str
    rows: list[ScoreRow]
    notes: list[str]
    caption: str  # what stayed fixed, and how to read the rows
    figure: Figure | None = None

    @property
    def filled(self) -> list[str]:
        """The headings of the figures that some row has."""
        return [heading for heading in self.rows[0].figures if any(row.figures[heading].text for row in self.rows)]

    @property
    def numbered_notes(self) -> list[str]:
        return [f"[{mark}] {note}" for mark, note in enumerate(self.notes, 1)]

    def as_text(self) -> list[list[str]]:
        """The headings and then the rows, with a line for each cell. Empty columns are left out."""
        lines = [["Arm", "Differs in", *self.rows[0].figures, "Verdict"]]
        for row in self.rows:
            figures = (f"{cell.text} ({cell.detail})" if cell.detail else cell.text for cell in row.figures.values())
            lines.append([row.arm, row.keys, *figures, " ".join(filter(None, (*row.verdict, row.marked)))])
        return [list(line) for line in zip(*(each for each in zip(*lines, strict=True) if any(each[1:])), strict=True)]

    @property
    def table(self) -> TableBlock:
        headings, *rows = self.as_text()
        return TableBlock(headings, rows)


@dataclass(frozen=True)
class Box:
    """Blocks that belong together: a "card" with a badge, a "grid" of columns, or a "fold" that opens on a click."""

    style: str
    blocks: Sequence["Block"]
    title: str = ""
    badge: str = ""


Block = Text | Heading | Code | TableBlock | Figure | Scoreboard | Box


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    facts: dict[str, str]
    conclusion: str
    lead: list[Block]  # the answer
    sections: dict[str, list[Block]]  # all the rest: folded away in the page, and an appendix in Markdown


def table(records: Iterable[Any], columns: Mapping[str, Callable[[Any], object]]) -> TableBlock:
    return TableBlock(list(columns), [[str(cell(record)) for cell in columns.values()] for record in records])


def folded_if_long(title: str, block: TableBlock, rows: int = 16) -> Block:
    return Box("fold", [block], title) if len(block.rows) > rows else block


def clipped(text: str) -> str:
    """The start and the end of a long text: an answer or an exception comes last."""
    half = MAX_TEXT // 2
    return text if len(text) <= MAX_TEXT else f"{text[:half]}\n[{len(text) - MAX_TEXT:,} characters]\n{text[-half:]}"


def render_html(document: Document) -> str:
    return _environment(autoescape=True).get_template("report.html.jinja").render(document=document)


def render_markdown(document: Document, *, appendix: bool = False) -> str:
    return _environment(autoescape=False).get_template("report.md.jinja").render(document=document, appendix=appendix)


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


def render_latex(board: Scoreboard, stage: int, notices: Sequence[str]) -> str:
    """It needs the packages booktabs and graphicx. The study's `notices` go wherever its verdicts do."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for start in range(0, len(board.rows), _ROWS_A_PAGE):
        rows = board.rows[start : start + _ROWS_A_PAGE]
        marks = sorted({mark for row in rows for mark in row.marks})
        caption = ". ".join(filter(None, (board.title, "Continued." if start else board.caption)))
        lines += [
            r"\begin{table*}[tp]",
            rf"\caption{{{_latex_text(caption)}}}",
            *([] if start else [rf"\label{{tab:scoreboard-stage{stage}}}"]),
            r"\medskip\centering\scriptsize\setlength{\tabcolsep}{3pt}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * len(board.filled)}l}}",
            r"\toprule",
            _latex_line(["Arm", *board.filled, "Verdict"]),
            r"\midrule",
            *(line for row in rows for line in _latex_lines(row, board.filled)),
            r"\bottomrule",
            r"\end{tabular}}\par\smallskip\raggedright",
            *(rf"{_latex_text(note)}\par" for note in (*notices, *(board.numbered_notes[mark - 1] for mark in marks))),
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _latex_lines(row: ScoreRow, headings: list[str]) -> Iterator[str]:
    """Intervals and keys go under their row, so that the table fits a page."""
    cells = [row.figures[heading] for heading in headings]
    yield _latex_line([row.arm, *(cell.text for cell in cells), f"{row.verdict.text} {row.marked}".strip()])
    if any(details := [cell.detail for cell in (*cells, row.verdict)]):
        yield _latex_line(["", *details])
    if row.keys:
        keys = _latex_text(row.keys)
        yield rf"\multicolumn{{{len(cells) + 2}}}{{p{{0.9\linewidth}}}}{{\raggedright\itshape {keys}}} \\"
    yield r"\addlinespace"


def _latex_line(cells: list[str]) -> str:
    return " & ".join(map(_latex_text, cells)) + r" \\"


def _latex_text(text: str) -> str:
    """pdfLaTeX stops at most characters beyond the accented Latin letters, so those are given by number."""
    return re.sub(
        "[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]", lambda found: f"(U+{ord(found[0]):04X})", printable(text).translate(_LATEX_ESCAPES)
    )
