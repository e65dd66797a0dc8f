"""Reads Python source without running it, since planning may not import torch and users' modules do."""

import ast
import site
import sys
import sysconfig
from collections.abc import Container, Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

# A study records the versions of these, wherever they are installed.
_NOT_OWN = {
    "ablation",
    "ablation_kernels",
    "ablation_verifiers",
    "torch",
    "transformers",
    "triton",
    "trl",
    "vllm",
    "peft",
    "accelerate",
}
_MAX_HOPS = 10  # through re-exports and base classes


class Module(NamedTuple):
    name: str
    path: Path

    def statements(self) -> list[ast.stmt]:
        try:
            return ast.parse(self.path.read_bytes()).body
        except (SyntaxError, ValueError):  # importing it explains
            return []

    def source_of(self, statement: ast.ImportFrom) -> str:
        package = self.name if self.path.name == "__init__.py" else self.name.rpartition(".")[0]
        try:
            return resolve_name("." * statement.level + (statement.module or ""), package)
        except ImportError:
            return ""

    def imports(self) -> Iterator[str]:
        """The dotted names that it imports anywhere, inside functions too."""
        for node in (node for statement in self.statements() for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{self.source_of(node)}.{alias.name}" for alias in node.names)


def modules_along(dotted: str, folders: Sequence[str]) -> list[Module]:
    """The source files that importing `dotted` would run, outermost first. `folders` come after the import path."""
    first, *rest = dotted.replace(":", ".").split(".")
    found, spec = [], _top_level(first, folders)
    while spec:
        if spec.origin and spec.origin.endswith(".py"):
            found.append(Module(spec.name, Path(spec.origin)))
        inside = spec.submodule_search_locations
        spec = _inside(f"{spec.name}.{rest.pop(0)}", list(inside)) if inside and rest else None
    return found


def keywords_of(target: str, folders: Sequence[str]) -> list[str] | None:
    """The parameters of a function, or of a class's constructor. None if it takes any, or its source does not say."""
    parameters = parameters_of(target, folders)
    return None if parameters is None or {"*", "**"} & set(parameters) else parameters


def parameters_of(target: str, folders: Sequence[str], hops: int = _MAX_HOPS) -> list[str] | None:
    """The same, with "*" and "**" for those that take any."""
    modules = modules_along(target, folders)
    if not (modules and hops):
        return None
    module = modules[-1]
    return _keywords(module, target.replace(":", ".").removeprefix(f"{module.name}."), folders, hops - 1)


def is_own(module: Module, packages: Container[str] = ()) -> bool:
    """Whether it is a user's: a local file, or part of one of the installed `packages` that is no known library."""
    package = module.name.partition(".")[0]
    if package in _NOT_OWN or package in sys.stdlib_module_names:
        return False
    return package in packages or not any(module.path.resolve().is_relative_to(each) for each in _library_folders())


@cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [Path(folder).resolve() for folder in folders]


def _top_level(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    if not name.isidentifier() or name == "__main__":
        return None
    return find_spec(name) or PathFinder.find_spec(name, [*sys.path, *folders])


def _inside(name: str, folders: list[str]) -> ModuleSpec | None:
    """By the last name alone, because a namespace package looks for its parent among the imported modules."""
    if spec := PathFinder.find_spec(name.rpartition(".")[2], folders):
        locations = [str(Path(folder, spec.name)) for folder in folders] if spec.submodule_search_locations else None
        spec.name, spec.submodule_search_locations = name, locations
    return spec


def _keywords(module: Module, name: str, folders: Sequence[str], hops: int) -> list[str] | None:
    for statement in reversed(module.statements() if hops > 0 else ()):
        match statement:
            case ast.FunctionDef() if statement.name == name:
                return _parameters(statement)
            case ast.ClassDef() if statement.name == name:
                return _constructor(module, statement, folders, hops)
            case ast.ImportFrom():
                for alias in (alias for alias in statement.names if (alias.asname or alias.name) == name):
                    return parameters_of(f"{module.source_of(statement)}.{alias.name}", folders, hops)
            case ast.Assign(targets=[ast.Name(id=assigned)]) if assigned == name:
                return None
    return None


def _constructor(module: Module, definition: ast.ClassDef, folders: Sequence[str], hops: int) -> list[str] | None:
    if definition.decorator_list:
        return None
    for statement in definition.body:
        if isinstance(statement, ast.FunctionDef) and statement.name == "__init__":
            return (parameters := _parameters(statement)) and parameters[1:]
    match definition.bases:
        case [] | [ast.Name(id="ABC")]:
            return []
        case [ast.Name(id=base)]:
            return _keywords(module, base, folders, hops - 1)
    return None


def _parameters(function: ast.FunctionDef) -> list[str] | None:
    given = function.args
    if function.decorator_list:
        return None
    named = [parameter.arg for parameter in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    return named + ["*"] * bool(given.vararg) + ["**"] * bool(given.kwarg)
