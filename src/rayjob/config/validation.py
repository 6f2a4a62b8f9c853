"""Validation of settings, with errors that name the file, the key path and the fix."""

import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rayjob.config.model import (
    ConnectionSettings,
    Settings,
    SharedSettings,
    StrictModel,
    UnknownKeyError,
)
from rayjob.config.value_types import parse_required_version
from rayjob.errors import ConfigError

ModelT = TypeVar("ModelT", bound=StrictModel)
KeyPath = tuple[object, ...]

# The runtime_env fields that rayjob sets, each with the settings to use instead.
_RESERVED_FIELDS = {
    "working_dir": "`additional-files`; the project's files are included already",
    "py_modules": "`from-source` or `additional-files`",
    "excludes": "`exclude`",
    "env_vars": "`env` or `secrets`",
    "pip": "`packages`, or `uv add`",
    "uv": "`packages`, or `uv add`",
    "conda": "`packages`, `provided` or `image`",
    "py_executable": "`image` or `provided`",
    "image_uri": "`image`",
    "container": "`image` and `container-options`",
    "preload_modules": "`preload`",
}
_RESERVED_CONFIG_FIELDS = {
    "setup_timeout_seconds": "`setup-timeout`",
    "eager_install": "`eager-install`",
}
# pydantic's codes for type errors, each with a description of the expected type.
_EXPECTED_TYPES = {
    "string_type": "text in quotes",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "list_type": "a list in [brackets]",
    "dict_type": "a table",
    "model_type": "a table",
}
_BUILD_LOCK = threading.Lock()


def validate_settings(
    model: type[ModelT], values: object, origin: str, prefix: Sequence[str] = ()
) -> ModelT:
    """Parse `values`, which were read from the key path `prefix` of `origin`.

    The ConfigError for an invalid value does not quote it, because it may be a secret.
    """
    # Older pydantic releases do not lock the deferred build of a validator. It runs only once.
    with _BUILD_LOCK:
        model.model_rebuild()
    try:
        return model.model_validate(values)
    except ValidationError as error:
        key_path, errors = _select_errors(error.errors(), values)
    # The cause may be a setting that a later release added.
    if isinstance(values, dict) and isinstance(values.get("required-version"), str):
        with suppress(ValueError):
            check_required_version(values["required-version"], origin)
    message, fix = _describe_errors((*prefix, *key_path), errors)
    raise ConfigError(f"{origin}: {message}", fix)


def check_required_version(required_version: str, origin: str) -> None:
    """Raise ConfigError unless this rayjob satisfies the `required-version` of `origin`."""
    from importlib import metadata

    version = metadata.version("rayjob")
    if not parse_required_version(required_version).contains(version, prereleases=True):
        raise ConfigError(
            f"`required-version` is {required_version} in {origin}, and this is rayjob {version}",
            "install a matching rayjob from its repository, with `uv tool install`",
        )


def reject_reserved_fields(
    runtime_env: Mapping[str, Any], origin: str, allowed_field: str = ""
) -> None:
    """Raise ConfigError if `runtime_env` has a field that rayjob derives from a setting."""
    config = runtime_env.get("config", {})
    if not isinstance(config, dict):
        raise ConfigError(f"{origin}: `runtime-env.config` has the wrong type", "write a table")
    for fields, reserved in ((runtime_env, _RESERVED_FIELDS), (config, _RESERVED_CONFIG_FIELDS)):
        conflicts = (fields.keys() & reserved.keys()) - {allowed_field}
        if conflicts:
            name = min(conflicts)
            raise ConfigError(
                f"{origin}: rayjob sets the runtime_env field `{name}` itself",
                f"use {reserved[name]}",
            )


def suggest_choice(name: str, choices: Sequence[str]) -> str:
    """Return the fix for a `name` that is not in `choices`."""
    close_match = find_close_match(name, choices)
    if close_match:
        return f"did you mean `{close_match}`?"
    return f"choose from: {', '.join(choices)}" if choices else "none is defined"


def find_close_match(name: str, choices: Iterable[str]) -> str | None:
    """Return the choice most similar to `name`, comparing both in kebab case."""
    import difflib

    normalized_choices = {_convert_to_kebab_case(choice): choice for choice in choices}
    matches = difflib.get_close_matches(_convert_to_kebab_case(name), normalized_choices, n=1)
    return normalized_choices[matches[0]] if matches else None


def _convert_to_kebab_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", "-", name).lower()


def _select_errors(
    errors: list[ErrorDetails], values: object
) -> tuple[KeyPath, list[ErrorDetails]]:
    """Return the key path of the first invalid value, and the errors that describe it.

    pydantic reports an error for each member of a union. If the value has the type of one member,
    only that member's error is relevant; otherwise all the type errors are.
    """
    selected_path = _get_key_path(errors[0], values)
    type_errors: list[ErrorDetails] = []
    for error in errors:
        key_path = _get_key_path(error, values)
        if key_path[: len(selected_path)] != selected_path:
            break
        if key_path != selected_path:
            # A member accepted the value's type, and rejected something inside the value.
            selected_path = key_path
            type_errors = []
        if error["type"] not in _EXPECTED_TYPES or _is_key_error(error):
            return selected_path, [error]
        type_errors.append(error)
    return selected_path, type_errors


def _get_key_path(error: ErrorDetails, values: Any) -> KeyPath:
    """Return the location of `error` in `values`, without pydantic's labels for union members."""
    # `loc` has only an approximation of a key that is not valid UTF-8 text.
    location = (*error["loc"][:-2], error["input"]) if _is_key_error(error) else error["loc"]
    key_path = []
    for key in location:
        is_key = isinstance(values, dict) and key in values
        is_index = isinstance(values, list) and isinstance(key, int)
        if is_key or is_index:
            key_path.append(key)
            values = values[key]
    return tuple(key_path)


def _is_key_error(error: ErrorDetails) -> bool:
    return error["loc"][-1:] == ("[key]",)


def _describe_errors(key_path: KeyPath, errors: list[ErrorDetails]) -> tuple[str, str]:
    """Return the message and the fix for the errors of one value."""
    name = _format_key_path(key_path)
    error = errors[0]
    context = error.get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, UnknownKeyError):
        return f"unknown key {_format_key_path((*key_path, cause.key))}", _suggest_key(cause)
    if error["type"] == "missing":
        return f"{name if key_path else 'it'} lacks `{error['loc'][-1]}`", "add that key"
    if error["type"] in _EXPECTED_TYPES:
        expected = " or ".join(_EXPECTED_TYPES[error["type"]] for error in errors)
        return f"{name} has the wrong type", f"write {expected}"
    if error["type"] == "literal_error":
        if not isinstance(error["input"], str):
            return f"{name} has the wrong type", f"write {_EXPECTED_TYPES['string_type']}"
        choices = re.findall(r"'(.*?)'", context["expected"])
        return f"{name} is not valid", suggest_choice(error["input"], choices)
    return f"{name} is not valid", str(cause or error["msg"])


def _format_key_path(key_path: KeyPath) -> str:
    return f"`{'.'.join(map(str, key_path))}`"


def _suggest_key(error: UnknownKeyError) -> str:
    if error.valid_keys == SharedSettings.get_keys() and error.key in Settings.get_keys():
        return f"move `{error.key}` into a [clusters.NAME] table"
    if error.key in ConnectionSettings.get_keys():
        return f"move `{error.key}` into a [tool.rayjob.clusters.NAME] table"
    return suggest_choice(str(error.key), error.valid_keys)
