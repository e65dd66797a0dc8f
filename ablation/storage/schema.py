"""Converts between frozen dataclasses and plain data. Pydantic checks the types on the way in.

It is imported only then, because `make gpu-check` runs where only torch, triton and transformers are installed.
A class whose stored form is not just its fields has `as_stored` and `fields_of_stored`.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from functools import cache, reduce
from typing import Any, TypeVar, get_type_hints

from ablation.errors import UsageError, suggest

T = TypeVar("T")

_KINDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string": "text",
    "tuple": "a list such as [a,b]",
    "dict": "a mapping of keys to values",
    "dataclass": "a mapping of keys to values",
}


def from_plain(schema: type[T], data: Any, where: str = "") -> T:
    """Build `schema` from dicts and lists. `where` is the dotted key that messages start from."""
    from pydantic import ValidationError

    try:
        return _validator(schema).validate_python(data, extra="forbid")  # type: ignore[arg-type]
    except ValidationError as error:
        # Each member of a union fails for one key. The last one speaks for them.
        by_key = {_keys(data, each): each for each in error.errors()}
        raise UsageError("\n".join(_explain(schema, *pair, where) for pair in by_key.items())) from None


def to_plain(value: Any) -> Any:
    """The inverse of `from_plain`, ready for JSON."""
    if isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value):
        plain = {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return value.as_stored(plain) if hasattr(value, "as_stored") else plain
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def digest(value: Any) -> str:
    """A hash of a dataclass or of plain data that ignores the order of keys."""
    return hashlib.sha256(json.dumps(to_plain(value), sort_keys=True).encode()).hexdigest()


def flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested plain data, by dotted key."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def unknown_key(schema: Any, dotted: str, prefix: str = "") -> str | None:
    """Why `schema` has no place for a dotted key, if so. One that is stored in a form of its own takes any."""
    key, _, rest = dotted.partition(".")
    if not dataclasses.is_dataclass(schema) or hasattr(schema, "fields_of_stored"):
        return None
    if key not in (known := [field.name for field in dataclasses.fields(schema)]):
        return f"There is no key '{prefix}{key}'. {suggest(key, known)}"
    return unknown_key(get_type_hints(schema)[key], rest, f"{prefix}{key}.") if rest else None


@cache
def _validator(schema: Any) -> Any:
    from pydantic import TypeAdapter
    from pydantic_core import SchemaValidator

    return SchemaValidator(_adapted(TypeAdapter(schema).core_schema))


def _adapted(node: Any) -> Any:
    """Pydantic's strict mode would refuse a list for a tuple, and its lax mode would take true for 1."""
    from pydantic_core import core_schema

    if type(node) not in (dict, list):
        return node
    if isinstance(node, list):
        return list(map(_adapted, node))
    node = {key: part if key == "default" else _adapted(part) for key, part in node.items()}
    if node.get("type") in ("bool", "int", "float", "str"):
        return node | {"strict": True}
    if node.get("type") == "dict":  # YAML reads the name of an arm such as 1 or off as no text
        return node | {"keys_schema": core_schema.no_info_plain_validator_function(str)}
    if reshape := getattr(node.get("cls"), "fields_of_stored", None):
        return core_schema.no_info_before_validator_function(reshape, node, ref=node.pop("ref", None))
    return node


def _keys(data: Any, error: Any) -> tuple[str, ...]:
    """Where an error is in the data. Pydantic's own path also has places in lists, and the members of unions."""

    def follow(found: tuple[tuple[str, ...], Any], step: str | int) -> tuple[tuple[str, ...], Any]:
        keys, node = found
        step = "_target_" if step == "target" and isinstance(node, Mapping) and "_target_" in node else step
        if isinstance(node, Mapping) and step in node:
            return (*keys, str(step)), node[step]
        return keys, node[step] if isinstance(node, list | tuple) and isinstance(step, int) else node

    keys, _ = reduce(follow, error["loc"], (tuple[str, ...](), data))
    return (*keys, error["loc"][-1].replace("target", "_target_")) if error["type"] == "missing" else keys


def _explain(schema: Any, keys: tuple[str, ...], error: Any, where: str) -> str:
    key, value, kind = ".".join(filter(None, (where, *keys))), error["input"], error["type"]
    if kind == "value_error":  # the class's own check
        return str(error["ctx"]["error"])
    if kind == "missing":
        return f"{key} is missing. Give it a value."
    if kind == "unexpected_keyword_argument":
        return unknown_key(schema, ".".join(keys), f"{where}." if where else "") or f"There is no key '{key}'."
    if kind == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{key} cannot be {value!r}. {suggest(str(value), choices)}"
    wanted = _KINDS.get(kind.partition("_")[0])
    return f"{key} must be {wanted}, not {value!r}." if wanted else f"{key} cannot be {value!r}. {error['msg']}."
