"""Finds the user's own modules among a study's options, with the local modules that they import, and freezes them."""

from collections.abc import Iterable
from pathlib import Path

from ablation.errors import UsageError
from ablation.host.source import Module, is_own, modules_along
from ablation.study.record.code import CodeChanged, freeze_source, frozen_parts
from ablation.study.record.waves import Arm


def freeze_code(study: Path, arms: Iterable[Arm]) -> None:
    try:
        for module in own_modules(arms):
            freeze_source(study, module, module.path.read_bytes())
    except CodeChanged as error:
        raise UsageError(str(error)) from None


def own_modules(arms: Iterable[Arm]) -> set[Module]:
    parts = frozen_parts(arms)
    folders = sorted({part.import_path for part in parts if part.import_path})
    waiting = {part.target for part in parts}
    packages = {target.replace(":", ".").partition(".")[0] for target in waiting}
    found: set[Module] = set()
    while waiting:
        for module in modules_along(waiting.pop(), folders):
            if module not in found and is_own(module, packages):
                found.add(module)
                waiting.update(module.imports())
    return found
