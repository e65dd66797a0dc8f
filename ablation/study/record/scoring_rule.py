"""Names the rule by which this release scores an answer, so that results of different releases can be told apart."""

import ast
from functools import cache
from pathlib import Path

import ablation_verifiers
from ablation.config import VerifierConfig
from ablation.host import machine
from ablation.storage.schema import digest
from ablation.study.record.code import frozen_sources

_PACKAGE = ablation_verifiers.__name__


def scoring_rule(study: Path, config: VerifierConfig) -> str:
    """A user's own verifier is frozen, so its rule can change only if it uses a shipped one."""
    own = (source.copy_in(study) for source in frozen_sources(study))
    is_used = config.target.startswith(_PACKAGE) or any(
        path.is_file() and _PACKAGE.encode() in path.read_bytes() for path in own
    )
    if not is_used:
        return "own"
    uses_parser = config.target.endswith(("MathVerifier", "verify")) or not config.target.startswith(_PACKAGE)
    return shipped_code() + (f", math-verify {machine.library_versions().get('math-verify')}" if uses_parser else "")


def shipped_code() -> str:
    files = sorted(Path(ablation_verifiers.__file__).parent.glob("*.py"))
    return _code_hash(*(path.read_bytes() for path in files))


@cache
def _code_hash(*sources: bytes) -> str:
    """It ignores comments, docstrings and layout."""
    return digest([_outline(ast.parse(source)) for source in sources])[:12]


def _outline(node: ast.AST) -> list[object]:
    """Unlike `ast.dump`, this leaves out the fields that differ between versions of Python."""
    values = [ascii(value) for _, value in ast.iter_fields(node) if isinstance(value, str | bytes | int | float)]
    return [type(node).__name__, *values, *(_outline(child) for child in ast.iter_child_nodes(node) if _acts(child))]


def _acts(node: ast.AST) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_empty = isinstance(node, ast.Constant) and node.value == ""  # some versions add these inside f-strings
    return not (is_docstring or is_empty)
