"""A scoreboard as a LaTeX table. It needs the packages booktabs and graphicx."""

import re
from collections.abc import Iterator, Sequence

from ablation.report.document import Scoreboard, ScoreRow
from ablation.text.printable import printable

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", '"': "{''}"}
    | {"\N{MINUS SIGN}": "$-$", "\N{MULTIPLICATION SIGN}": r"$\times$", "\N{PLUS-MINUS SIGN}": r"$\pm$"}
    | {"\N{EN DASH}": "--"}
)
_ROWS_A_PAGE = 12


def render_latex(board: Scoreboard, stage: int, notices: Sequence[str]) -> str:
    """`notices` hold for the whole study, and go wherever its verdicts do."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for start in range(0, len(board.rows), _ROWS_A_PAGE):
        rows = board.rows[start : start + _ROWS_A_PAGE]
        marks = sorted({mark for row in rows for mark in row.marks})
        caption = ". ".join(filter(None, (board.title, "Continued." if start else board.caption)))
        lines += [
            r"\begin{table*}[tp]",
            rf"\caption{{{_escaped(caption)}}}",
            *([] if start else [rf"\label{{tab:scoreboard-stage{stage}}}"]),
            r"\medskip\centering\scriptsize\setlength{\tabcolsep}{3pt}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * len(board.filled)}l}}",
            r"\toprule",
            _line(["Arm", *board.filled, "Verdict"]),
            r"\midrule",
            *(line for row in rows for line in _lines(row, board.filled)),
            r"\bottomrule",
            r"\end{tabular}}\par\smallskip\raggedright",
            *(rf"{_escaped(note)}\par" for note in (*notices, *(board.numbered_notes[mark - 1] for mark in marks))),
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _lines(row: ScoreRow, headings: list[str]) -> Iterator[str]:
    """Intervals and keys go under their row, so that the table fits a page."""
    cells = [row.figures[heading] for heading in headings]
    yield _line([row.arm, *(cell.text for cell in cells), f"{row.verdict.text} {row.marked}".strip()])
    if any(details := [cell.detail for cell in (*cells, row.verdict)]):
        yield _line(["", *details])
    if row.keys:
        yield rf"\multicolumn{{{len(cells) + 2}}}{{p{{0.9\linewidth}}}}{{\raggedright\itshape {_escaped(row.keys)}}} \\"
    yield r"\addlinespace"


def _line(cells: list[str]) -> str:
    return " & ".join(map(_escaped, cells)) + r" \\"


def _escaped(text: str) -> str:
    """pdfLaTeX stops at most characters beyond the accented Latin letters, so those are given by number."""
    return re.sub(
        "[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]", lambda found: f"(U+{ord(found[0]):04X})", printable(text).translate(_ESCAPES)
    )
