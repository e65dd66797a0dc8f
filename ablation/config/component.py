"""An option that names its own class or function in `_target_`."""

import inspect
import sys
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from ablation.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Component:
    target: str = field(metadata={"key": "_target_"})
    name: str = ""  # the option chosen in its group: "fused" in `kernel=fused`
    import_path: str | None = None  # the folder of a user's own module, if it is not installed
    options: dict[str, Any] = field(default_factory=dict)  # every other key: the target's keyword arguments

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
