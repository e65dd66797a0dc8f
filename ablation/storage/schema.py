"""Converts between frozen dataclasses and plain data, checking types on the way in.

It uses the standard library alone, because the gate must run where only torch and transformers are installed.
A dataclass with an `options` field is open: that field takes the keys that no other field names.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ablation.errors import UsageError, suggest

T = TypeVar("T")

SHADOWED = "_shadowed_"  # holds those `options` that have the name of a field, as a migrated record's may

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_hints = cache(get_type_hints)


def from_plain(schema: type[T], data: Any, where: str = "") -> T:
    """Build `schema` from dicts and lists. `where` is the dotted key that messages start from."""
    return _convert(schema, data, where)


def to_plain(value: Any) -> Any:
    """The inverse of `from_plain`, ready for JSON."""
    if type(value) in _KINDS:
        return value
    if dataclasses.is_dataclass(value):
        plain = {_key(field): to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        options = plain.pop("options", {})
        shadowed = {key: options.pop(key) for key in plain if key in options}
        return plain | options | ({SHADOWED: shadowed} if shadowed else {})
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def digest(value: Any) -> str:
    """A hash of a dataclass or of plain data that ignores the order of keys."""
    return hashlib.sha256(json.dumps(to_plain(value), sort_keys=True).encode()).hexdigest()


def unknown_key(schema: Any, dotted: str, prefix: str = "") -> str | None:
    """Why `schema` has no place for a dotted key, if so. An open dataclass has a place for any."""
    key, _, rest = dotted.partition(".")
    if not hasattr(schema, "__dataclass_fields__") or "options" in _hints(schema):
        return None
    if key not in (fields := _named_fields(schema)):
        return _no_such_key(prefix, key, fields)
    return unknown_key(_hints(schema)[fields[key].name], rest, f"{prefix}{key}.") if rest else None


def _no_such_key(prefix: str, key: str, known: Iterable[str]) -> str:
    return f"There is no key '{prefix}{key}'. {suggest(key, known)}"


def _key(field: dataclasses.Field) -> str:
    return field.metadata.get("key", field.name)


def _convert(kind: Any, value: Any, where: str) -> Any:
    if type(value) is kind or kind is Any:
        return value
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return _convert_union(arguments, value, where)
    if origin is Literal:
        if value not in arguments:
            raise UsageError(f"{where} cannot be {value!r}. {suggest(str(value), map(str, arguments))}")
        return value
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise UsageError(f"{where} must be a list such as [a,b], not {value!r}.")
        return tuple(_convert(arguments[0], item, where) for item in value)
    if origin in (dict, Mapping) or dataclasses.is_dataclass(kind):
        if not isinstance(value, Mapping):
            raise UsageError(f"{where} must be a mapping of keys to values, not {value!r}.")
        if origin is None:
            return _convert_fields(kind, value, f"{where}." if where else "")
        return {str(key): _convert(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if kind is float and isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    raise UsageError(f"{where} must be {_KINDS[kind]}, not {value!r}.")


def _convert_union(kinds: tuple[Any, ...], value: Any, where: str) -> Any:
    if value is None and NoneType in kinds:
        return None
    *first, last = (kind for kind in kinds if kind is not NoneType)
    for kind in first:
        try:
            return _convert(kind, value, where)
        except UsageError:
            continue
    return _convert(last, value, where)


@cache
def _named_fields(schema: Any) -> dict[str, dataclasses.Field]:
    return {_key(field): field for field in dataclasses.fields(schema) if field.name != "options"}


def _convert_fields(schema: Any, data: Mapping[str, Any], prefix: str) -> Any:
    fields, is_open = _named_fields(schema), "options" in _hints(schema)
    values: dict[str, Any] = {}
    for key, field in fields.items():
        if key in data:
            values[field.name] = _convert(_hints(schema)[field.name], data[key], prefix + key)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{prefix}{key} is missing. Give it a value.")
    others = {key: value for key, value in data.items() if key not in fields}
    if is_open:
        shadowed = others.pop(SHADOWED, {})
        values["options"] = others | shadowed
    elif others:
        raise UsageError("\n".join(_no_such_key(prefix, str(key), fields) for key in others))
    return schema(**values)
