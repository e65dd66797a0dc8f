"""Rules of the layout that `.importlinter` cannot state."""

import ast
import re
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
NODES = [
    node
    for folder in ("ablation", "kernels", "verifiers")
    for path in (ROOT / folder).rglob("*.py")
    for node in ast.walk(ast.parse(path.read_bytes()))
]


def test_the_root_holds_only_the_shared_vocabulary_and_the_runner():
    modules = {path.stem for path in (ROOT / "ablation").glob("*.py")}
    assert modules == {"__init__", "errors", "metrics", "records", "runner", "text"}


def test_no_public_class_name_has_two_meanings():
    names = Counter(node.name for node in NODES if isinstance(node, ast.ClassDef) and not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_dependency_is_used():
    modules = {alias.name for node in NODES if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in NODES if isinstance(node, ast.ImportFrom)}
    providers = packages_distributions()
    used = {canonicalize_name(name) for module in modules for name in providers.get(module.partition(".")[0], ())}
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    declared = {canonicalize_name(need.name) for need in needs if not need.marker or need.marker.evaluate()}
    assert declared - used == {"hydra-submitit-launcher"}  # Hydra finds it as a plugin


def test_every_link_in_the_docs_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
