"""Names the rule by which this release scores an answer, so that results of different releases can be told apart."""

from pathlib import Path

from ablation.config import VerifierConfig
from ablation.host import machine
from ablation.study.record.code import frozen_sources

# Raise it in any release that judges some completion otherwise than the last release did, and for nothing else.
VERSION = 1
OWN = "own"

_PACKAGE = "ablation_verifiers"  # importing it would cost every job's supervisor a tenth of a second


def scoring_rule(study: Path, config: VerifierConfig) -> str:
    """A user's own verifier is frozen, so its rule can change only if it uses a shipped one."""
    own = (source.copy_in(study) for source in frozen_sources(study))
    is_used = config.target.startswith(_PACKAGE) or any(
        path.is_file() and _PACKAGE.encode() in path.read_bytes() for path in own
    )
    if not is_used:
        return OWN
    uses_parser = config.target.endswith(("MathVerifier", "verify")) or not config.target.startswith(_PACKAGE)
    parser = f", math-verify {machine.library_versions().get('math-verify')}" if uses_parser else ""
    return f"version {VERSION}{parser}"
