"""A group's chosen option, which names its class or function in `_target_`."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pkgutil import resolve_name
from typing import Any, Self

from ablation.config.options import BY_NAME, BY_TARGET, UNLISTED, Option
from ablation.errors import UsageError
from ablation.storage.migrations import SHADOWED


@dataclass(frozen=True, kw_only=True)
class Component:
    """A subclass's further fields are the keys that all options of its group have."""

    target: str
    name: str = field(default="", metadata=UNLISTED)  # the option chosen in its group: "fused" in `kernel=fused`
    import_path: str | None = field(default=None, metadata=UNLISTED)  # the folder of a user's own module
    options: dict[str, Any] = field(default_factory=dict, metadata=UNLISTED)  # the target's keyword arguments

    @property
    def option(self) -> type[Option]:
        """What it can do."""
        return BY_TARGET.get(self.target, Option)

    @property
    def is_shipped(self) -> bool:
        """Whether it is one of `config/options.py`."""
        return self.target in BY_TARGET

    @classmethod
    def shipped(cls, option: type[Option]) -> Self:
        return cls(target="").using(option)

    def using(self, option: type[Option]) -> Self:
        """With that option at its defaults, and the group's keys as they are."""
        return replace(self, target=option.target, name=option.name.partition("/")[2], import_path=None, options={})

    def changed_keys(self) -> list[str]:
        """Those of the group's keys that are not at their defaults."""
        usual = type(self)(target="")
        shared = (each.name for each in fields(self)[len(fields(Component)) :])
        return [key for key in shared if getattr(self, key) != getattr(usual, key)]

    def as_stored(self, plain: dict[str, Any]) -> dict[str, Any]:
        """All its keys side by side, as in a config file. A shipped target goes by its name."""
        target, options = plain.pop("target"), plain.pop("options")
        plain = {"_target_": self.option.name or target} | plain
        shadowed = {key: options.pop(key) for key in plain if key in options}
        return plain | options | ({SHADOWED: shadowed} if shadowed else {})

    @classmethod
    def fields_of_stored(cls, stored: Any) -> Any:
        if not isinstance(stored, Mapping):
            return stored
        options = dict(stored)
        names = [each.name for each in fields(cls) if each.name not in ("target", "options")]
        found = {name: options.pop(name) for name in names if name in options}
        if "_target_" in options:
            target = options.pop("_target_")
            found["target"] = BY_NAME[target].target if str(target) in BY_NAME else target
        shadowed = options.pop(SHADOWED, {})
        return found | {"options": options | shadowed}

    def resolve(self) -> Any:
        """Import the target."""
        if self.import_path and self.import_path not in sys.path:
            sys.path.append(self.import_path)
        try:
            return resolve_name(self.target)
        except (ImportError, AttributeError, ValueError, SyntaxError) as error:
            raise UsageError(
                f"Cannot import _target_ '{self.target}' of the option '{self.name}': {error}. "
                "Install its module, or put the file in the working folder or under --config-dir."
            ) from error

    def build(self, *arguments: Any) -> Any:
        """Call the target with `arguments` and this option's own keys."""
        target = self.resolve()
        try:
            inspect.signature(target).bind(*arguments, **self.options)
        except TypeError as error:
            raise UsageError(f"The keys of the option '{self.name}' do not fit {self.target}: {error}.") from error
        return target(*arguments, **self.options)
