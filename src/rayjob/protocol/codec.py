"""Conversion of frozen dataclasses to and from JSON, with type checks.

Every field declares its stored key, as in `nonce: Annotated[str, Key("token")]`, so renaming a
field never changes stored data. A field that has its default value is omitted, and a missing key
gives the default. Adding a field with a default therefore changes neither the meaning nor the
digest of older data.
"""

import dataclasses
import json
from collections.abc import Mapping
from functools import cache
from typing import (
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

T = TypeVar("T")


class Key(NamedTuple):
    """The JSON key of a dataclass field. It is part of a stored format, and must not change."""

    name: str


class _StoredField(NamedTuple):
    key: str
    name: str
    annotation: Any
    default: object


def to_plain(value: object, *, keep_defaults: bool = False) -> Any:
    """Convert `value` to dicts, lists and scalars."""
    if isinstance(value, (str, int, float)) or value is None:
        return value
    if isinstance(value, (tuple, list)):
        if set(map(type, value)) <= {str, int}:  # An upload's index has thousands of these.
            return list(value)
        return [to_plain(item, keep_defaults=keep_defaults) for item in value]
    if isinstance(value, Mapping):
        return {key: to_plain(item, keep_defaults=keep_defaults) for key, item in value.items()}
    data = {}
    for field in _get_stored_fields(cast(Any, type(value))):
        item = getattr(value, field.name)
        if keep_defaults or item != field.default:
            data[field.key] = to_plain(item, keep_defaults=keep_defaults)
    return data


def from_plain(expected_type: type[T], data: object) -> T:
    """Convert dicts, lists and scalars to `expected_type`, ignoring unknown keys.

    Raise ValueError if `data` has a different structure.
    """
    try:
        return cast(T, _convert_value(expected_type, data))
    except TypeError as error:
        raise ValueError(str(error)) from None


def dumps(value: object) -> bytes:
    return json.dumps(to_plain(value)).encode()


def loads(expected_type: type[T], data: Union[bytes, str]) -> T:
    return from_plain(expected_type, json.loads(data))


def _convert_value(annotation: Any, data: Any) -> Any:
    if annotation is Any or type(data) is annotation or (annotation is float and type(data) is int):
        return data
    origin, arguments = _split_annotation(annotation)
    if origin is tuple and isinstance(data, list):
        return tuple([_convert_value(arguments[0], item) for item in data])
    if origin is Mapping and isinstance(data, dict):
        return {key: _convert_value(arguments[1], item) for key, item in data.items()}
    if origin is Literal and data in arguments:
        return data
    if type(None) in arguments:
        return None if data is None else _convert_value(arguments[0], data)
    is_dataclass = isinstance(annotation, type) and dataclasses.is_dataclass(annotation)
    if is_dataclass and isinstance(data, dict):
        values = {
            field.name: _convert_value(field.annotation, data[field.key])
            for field in _get_stored_fields(annotation)
            if field.key in data
        }
        return annotation(**values)
    type_name = getattr(annotation, "__name__", annotation)
    raise ValueError(f"expected {type_name}, not {type(data).__name__}")


@cache
def _split_annotation(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(annotation), get_args(annotation)


@cache
def _get_stored_fields(dataclass_type: Any) -> tuple[_StoredField, ...]:
    annotations = get_type_hints(dataclass_type, include_extras=True)
    stored_fields = []
    for field in dataclasses.fields(dataclass_type):
        arguments = get_args(annotations[field.name])
        if not arguments or not isinstance(arguments[-1], Key):
            raise AssertionError(f"{dataclass_type.__name__}.{field.name} declares no stored Key")
        annotation, key = arguments
        default = field.default_factory() if callable(field.default_factory) else field.default
        stored_fields.append(_StoredField(key.name, field.name, annotation, default))
    return tuple(stored_fields)
