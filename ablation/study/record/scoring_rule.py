"""Names the rule by which this release scores an answer, so that results of different releases can be told apart."""

import ast
from pathlib import Path

import ablation_verifiers
from ablation.config import VerifierConfig
from ablation.host import machine
from ablation.storage.files import digest
from ablation.study.record.code import frozen_sources
from ablation.study.record.study import Study

_PACKAGE = ablation_verifiers.__name__
_FIRST_RELEASE = "ad4945f1912c"  # whose results name no rule


def scoring_rule(study: Path, config: VerifierConfig) -> str:
    """A user's own verifier is frozen, so its rule can change only if it uses a shipped one."""
    own = (Path(source.path) for source in frozen_sources(study))
    is_used = config.target.startswith(_PACKAGE) or any(
        path.is_file() and _PACKAGE.encode() in path.read_bytes() for path in own
    )
    return _with_parser(shipped_code(), config, machine.library_versions()) if is_used else "own"


def first_rule(config: VerifierConfig, library_versions: dict[str, str]) -> str | None:
    """That of a result which names none. It is not known whether an own verifier used a shipped one."""
    return _with_parser(_FIRST_RELEASE, config, library_versions) if config.target.startswith(_PACKAGE) else None


def base_rule(study: Study) -> str | None:
    """That of the base model's evaluation, with which the study began."""
    if not study.base:
        return None
    return study.base.scoring_rule or first_rule(study.plan.config.verifier, study.plan.library_versions)


def shipped_code() -> str:
    """A hash of the shipped verifiers that ignores comments, docstrings and layout."""
    files = sorted(Path(ablation_verifiers.__file__).parent.glob("*.py"))
    return digest([_outline(ast.parse(path.read_bytes())) for path in files])[:12]


def _with_parser(code: str, config: VerifierConfig, versions: dict[str, str]) -> str:
    uses_parser = config.target.endswith(("MathVerifier", "verify")) or not config.target.startswith(_PACKAGE)
    return f"{code}, math-verify {versions.get('math-verify')}" if uses_parser else code


def _outline(node: ast.AST) -> list[object]:
    """Unlike `ast.dump`, this leaves out the fields that differ between versions of Python."""
    values = [ascii(value) for _, value in ast.iter_fields(node) if isinstance(value, str | bytes | int | float)]
    return [type(node).__name__, *values, *(_outline(child) for child in ast.iter_child_nodes(node) if _acts(child))]


def _acts(node: ast.AST) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_empty = isinstance(node, ast.Constant) and node.value == ""  # some versions add these inside f-strings
    return not (is_docstring or is_empty)
