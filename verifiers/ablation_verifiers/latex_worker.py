"""The process that compares LaTeX with math-verify. It reads a JSON request a line and writes a JSON reply a line.

It imports once, then serves from a forked child. The kernel kills that child at its deadline, even in the middle of a
big-integer operation, and the next fork is ready within milliseconds.
"""

import json
import logging
import os
import re
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoReturn

import sympy
import sympy.physics.units  # simplify would import it on some answer's deadline
from latex2sympy2_extended.latex2sympy2 import _Latex2Sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify
from sympy.parsing import sympy_parser

MEMORY_BYTES = 2 << 30

# Units are the caller's business: math-verify's rule would also drop the "or 7" of `6 \text{ or 7}`.
_BOXED = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="last", equations=False
    ),
)


def _literal(text: str, *_: Any, **__: Any) -> sympy.Expr:
    """Stands in for sympy's string parser, which calls `eval` and reads decimals as rounded floats."""
    if text.isidentifier():
        return sympy.Symbol(text)
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text.strip()):
        _refuse()
    return sympy.Rational(text)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("text is never evaluated")


_convert_factors = _Latex2Sympy.convert_postfix_list


def _product(parser: Any, factors: list[Any], index: int = 0) -> Any:
    """The parser takes any integer before a rational for a mixed number, which makes `6(7)` 13."""
    texts = [factor.getText() for factor in factors[index : index + 2]]
    if len(texts) == 2 and texts[0].strip("(){}-").isdecimal() and texts[1].startswith(("(", "{", r"\left(")):
        rest = _product(parser, factors, index + 1)
        if getattr(rest, "is_Rational", False):
            return parser.mul_flat(parser.convert_postfix(factors[index]), rest)
    return _convert_factors(parser, factors, index)


@lru_cache(maxsize=4096)
def _read(latex: str) -> Any:
    found = parse(f"\\boxed{{{latex}}}", [_BOXED], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _judge(reference: str, answer: str | None) -> str:
    """With no `answer`, only whether the reference can be read."""
    expected = _read(reference)
    if expected is None:
        return "error"
    if answer is None:
        return "right"
    given = _read(answer)
    if given is None:
        return "no_answer"
    if verify(expected, given, numeric_precision=50, timeout_seconds=None) and not _differ(expected, given):
        return "right"
    is_hedge = isinstance(given, sympy.FiniteSet) and len(given) > 1 and isinstance(expected, sympy.Expr)
    return "no_answer" if is_hedge else "wrong"


def _differ(expected: Any, given: Any) -> bool:
    """math-verify takes any tiny difference for none, which makes 10^-80 equal to 10^-90."""
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in (expected, given)):
        return False
    if expected.has(sympy.UnevaluatedExpr) or given.has(sympy.UnevaluatedExpr):  # a percentage
        return False
    gap = (expected - given).evalf()
    return bool(gap.is_comparable and gap != 0)


def _reply(outcome: str, detail: str = "") -> None:
    os.write(sys.stdout.fileno(), json.dumps([outcome, detail]).encode() + b"\n")


def _serve() -> NoReturn:
    with suppress(ValueError, OSError):  # macOS refuses this limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin.buffer:
        reference, answer, cpu_seconds, wall_seconds = json.loads(line)
        # Processor time is the usual limit, so that a busy machine does not change rewards.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.setitimer(signal.ITIMER_REAL, wall_seconds)
        try:
            reply = _judge(reference, answer), ""
        except (MemoryError, RecursionError, OverflowError):
            reply = "timeout", ""
        except Exception as error:
            reply = "error", repr(error)[:200]
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        _reply(*reply)
    os._exit(0)


def main() -> None:
    logging.disable()
    sympy_parser.parse_expr, sympy_parser.eval_expr = _literal, _refuse
    _Latex2Sympy.convert_postfix_list = _product
    deadlines = signal.SIGPROF, signal.SIGALRM
    signal.pthread_sigmask(signal.SIG_UNBLOCK, deadlines)
    for deadline in deadlines:
        signal.signal(deadline, signal.SIG_DFL)
    _judge(r"\frac{\sqrt{2}}{2}", "x + 1")  # loads the grammar and sympy's lazy modules, off every deadline
    _reply("ready")
    while True:
        child = os.fork()
        if child == 0:
            _serve()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if -status not in deadlines:
            return
        _reply("timeout")


if __name__ == "__main__":
    main()
