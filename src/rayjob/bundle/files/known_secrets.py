"""Collects the credentials that rayjob knows, and selects those that are worth a search.

An env file also holds values such as `production`, a region or a model's name, and a development
password is often `mlflow_pass123`. Templates and source code contain these legitimately, so only
random values and long passphrases are selected.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rayjob.bundle.files.redaction import iter_setting_urls, split_pyproject
from rayjob.bundle.files.secret_detector import iter_all_layers, iter_declared_secrets
from rayjob.bundle.uv_config import UvConfig
from rayjob.config.address import expand_address, find_credential_variables
from rayjob.config.layers import Layer
from rayjob.config.loader import Config
from rayjob.config.readers import read_env_file
from rayjob.config.requirements import expand_includes, expand_variables, split_lines
from rayjob.errors import RayjobError
from rayjob.protocol.logins import get_netrc_path, read_netrc
from rayjob.urls import VARIABLE_REFERENCE, looks_random

_MAX_FILE_BYTES = 10 * 10**6
_MAX_PARSED_FILE_BYTES = 2**16
_MIN_PASSWORD_LENGTH = 10
_MIN_PASSPHRASE_LENGTH = 16
_MIN_RANDOM_WORD_LENGTH = 8
_MIN_UNNAMED_TOKEN_LENGTH = 20
_MIN_DISTINCT_CHARACTERS = 7

_CREDENTIAL_NAME = re.compile(
    r"(?i)(pass(word|wd|phrase)|secret|token|credentials?|authorization"
    r"|(api|access|account|secret|private|client).?key(.data)?|(^|[_.-])(pass|pwd|pat|auth))$"
)
_PUBLIC_NAME = re.compile(
    r"(?i)public|publishable|certificate|(^|[_.-])(id|uuid|rev|revision|commit|sha\d*|hash|digest"
    r"|checksum|version|tag|name|user(name)?|model|class|bucket|project|run|path|dir|file|host"
    r"|account|address|org(anization)?|folder)$|(?-i:[a-z]Id)$"
)
_CREDENTIAL_VARIABLE = re.compile(r"UV_\w+_(PASSWORD|TOKEN)|RAY_AUTH_TOKEN")
_EXAMPLE_VALUE = re.compile(r"(?i)example|xxxx|12345|abcde")
_PLACEHOLDER = re.compile(
    r"(?i)change|replace|your|dummy|fake|insecure|sample|todo|xxx|test|dev|local|default|^[<\[]"
    r"|example|paste|here|\.\.\."
)
_COMMON_WORDS = re.compile(
    r"(?i)passw[o0]?r?d|pass|secret|token|key|admin|root|user|postgres|mysql|minio|redis|qwerty|^my"
)
_TEMPLATE_SUFFIXES = (".example", ".sample", ".template", ".dist")
_PATH = re.compile(r"[/~.].*|\S*\.[a-z][a-z0-9]{1,10}")
_WORD_SEPARATOR = re.compile(r"[-_./:\s]")
_HEX_IDENTIFIER = re.compile(r"(?i)[0-9a-f]+")
_COMMIT = re.compile(r"[0-9a-f]{40}")

# A field of an env, INI, TOML, YAML or JSON file.
_FIELD = re.compile(
    r"""(?<![\w.-])([\w.-]+)["']?[ \t]*[:=][ \t]*"""
    r"""(?:"((?:[^"\\\n]|\\.)*)"|'([^'\n]*)'|([^\s{\[]\S*))"""
)
_ENV_ASSIGNMENT = re.compile(r"(?m)^(export )?[A-Z_][A-Z0-9_]*=[^=\n]")
# Without this syntax, `_FIELD` finds the same values as uv, and no process is needed.
_COMPLEX_ENV_SYNTAX = re.compile(r"""[\\$\[{]|[^\s=]["']\S""")
_PRIVATE_KEY_BODY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(.*?)-----END", re.DOTALL)
_PRIVATE_KEY_LINE = re.compile(r"[A-Za-z0-9+/]{60,76}")


@dataclass(frozen=True)
class KnownSecrets:
    """Each value describes a secret to the user, without revealing it."""

    values: Mapping[bytes, str] = field(repr=False)
    file_contents: Mapping[bytes, str] = field(repr=False)
    """The contents of the secret files, of which only exact copies are reported."""


_Secrets = Iterator[tuple[str, str]]
"""Pairs of a value and its description."""


def collect_known_secrets(config: Config, include_urls: bool) -> KnownSecrets:
    """Collect the secrets of every job and cluster, and the submitter's own credentials.

    With `include_urls`, add those in the URLs of the project's settings. A missing or unreadable
    secret is no error here, because a build does not need it.
    """
    layers = list(iter_all_layers(config))
    secrets = [*_iter_variable_secrets(layers), *_iter_netrc_secrets()]
    if include_urls:
        secrets += _iter_setting_secrets(config, layers)

    file_contents = {}
    for path, content in _read_secret_files(layers).items():
        name = _format_path(path, config.directory)
        text = content[:_MAX_PARSED_FILE_BYTES].decode(errors="surrogateescape")
        secrets += _iter_file_secrets(path, text, name)
        if _is_distinctive_file(path.name, text):
            file_contents[content] = f"the content of {name}"

    templates = _read_templates(config) if secrets else ""
    values = {
        os.fsencode(value): description
        for value, description in reversed(secrets)
        if value not in templates or _is_random_password(value)
    }
    return KnownSecrets(values, file_contents)


def is_distinctive(name: str, value: str, is_declared: bool = False) -> bool:
    """Return whether `value`, of the variable or field `name`, occurs elsewhere only as a leak.

    `is_declared` tells whether `secrets` lists `name`.
    """
    if len(value) < _MIN_PASSWORD_LENGTH or len(set(value)) < _MIN_DISTINCT_CHARACTERS:
        return False
    if "://" in value or "${" in value:
        return False
    # A base64 value may start with a slash.
    if "." in value and _PATH.fullmatch(value):
        return False
    if _CREDENTIAL_NAME.search(name):
        return _is_random_password(value) or _is_passphrase(value)
    if _PUBLIC_NAME.search(name) or _EXAMPLE_VALUE.search(value):
        return False
    words = _find_random_words(value, _MIN_UNNAMED_TOKEN_LENGTH)
    if is_declared or name.lower().endswith("key"):
        return bool(words)
    return not re.search(r"[/\s]", value) and not all(map(_HEX_IDENTIFIER.fullmatch, words))


def _is_random_password(value: str) -> bool:
    return not _EXAMPLE_VALUE.search(value) and bool(
        _find_random_words(value, _MIN_RANDOM_WORD_LENGTH)
    )


def _is_passphrase(value: str) -> bool:
    """Return whether `value` is long, and is not a placeholder, a path or a common password."""
    if len(value) < _MIN_PASSPHRASE_LENGTH or "/" in value or _PLACEHOLDER.search(value):
        return False
    return len(_WORD_SEPARATOR.sub("", _COMMON_WORDS.sub("", value))) >= _MIN_PASSWORD_LENGTH


def _read_templates(config: Config) -> str:
    """Return the text of files such as `.env.example`, whose values an env file starts with."""
    directories = {config.directory, *(path.parent for path in config.env_files)}
    paths = (path for directory in directories for path in directory.glob("*env*"))
    return "\n".join(
        path.read_text(errors="replace")
        for path in paths
        if path.name.endswith(_TEMPLATE_SUFFIXES) and path.is_file()
    )


def _find_random_words(value: str, min_length: int) -> list[str]:
    words = _WORD_SEPARATOR.split(value)
    return [word for word in words if len(word) >= min_length and looks_random(word)]


def _is_distinctive_file(name: str, text: str) -> bool:
    """Return whether a file may hold a credential, unlike an env file of options or a CA bundle."""
    if _ENV_ASSIGNMENT.search(text):
        return any(
            _CREDENTIAL_NAME.search(variable)
            and not _PLACEHOLDER.search(value)
            and re.search(r"[A-Za-z]", _COMMON_WORDS.sub("", value))
            for variable, value in _iter_fields(text)
        )
    # A directory in `secret-files` may hold these too.
    if name.startswith((".git", "README")) or name.endswith(".pub"):
        return False
    is_certificate = "BEGIN CERTIFICATE" in text and "PRIVATE KEY" not in text
    return len(text) >= _MIN_PASSWORD_LENGTH and not is_certificate


def _iter_variable_secrets(layers: Iterable[Layer]) -> _Secrets:
    """Yield the secrets in the submitter's environment variables, and in literal headers."""
    token_names = set(filter(_CREDENTIAL_VARIABLE.fullmatch, os.environ))
    for layer in layers:
        for entry in layer.values.get("secrets", []):
            name = entry.removesuffix("?")
            value = os.environ.get(name, "")
            yield from _iter_field_secrets(name, value, f"the secret {name}", is_declared=True)
        token_names.add(layer.values.get("token-env") or "")
        address = layer.values.get("address") or ""
        if "${" in address:
            yield from _iter_url_secrets(expand_address(address))
            token_names.update(filter(_CREDENTIAL_NAME.search, find_credential_variables(address)))
        for name, header in layer.values.get("headers", {}).items():
            value = VARIABLE_REFERENCE.sub(lambda match: os.environ.get(match[1], ""), header)
            yield from _iter_field_secrets(name, value, f"the header {name}")
    for name in sorted(token_names):
        yield from _iter_field_secrets("token", os.environ.get(name, ""), f"the value of {name}")


def _iter_netrc_secrets() -> _Secrets:
    for host, (_username, password) in read_netrc().items():
        description = f"the password for {host} in {get_netrc_path()}"
        yield from _iter_field_secrets("password", password, description)


def _iter_setting_secrets(config: Config, layers: Iterable[Layer]) -> _Secrets:
    settings: list[Any] = []
    for layer in layers:
        settings.append(layer.values)
        with suppress(RayjobError):  # Another job's file may be missing.
            lines = split_lines("\n".join(layer.values.get("packages", [])))
            lines = expand_includes(lines, layer.base_directory, layer.origin)
            settings.append({"packages": list(map(expand_variables, lines))})
    if config.optional_project:
        settings.append(UvConfig(config.project).settings)
        settings += [split_pyproject(each.data)[0] for each in config.project.pyprojects]
    return _iter_url_secrets(settings)


def _iter_url_secrets(settings: Any, description: str = "") -> _Secrets:
    for url, is_index in iter_setting_urls(settings):
        passwords = [url.password, *url.find_secret_parameters().values()]
        values = [each for each in passwords if is_distinctive("password", unquote(each))]
        # The key in a Sentry DSN is public.
        if url.has_login and "sentry" not in url.host and is_distinctive("key", url.username):
            values.append(url.username)
        # A path segment may be public, and then other text has it too, so include the host.
        for token in url.find_path_tokens() if is_index else ():
            if not _COMMIT.fullmatch(token) and _find_random_words(token, _MIN_RANDOM_WORD_LENGTH):
                values.append(url.host + url.path.partition(token)[0] + token)
        for value in (*values, *map(unquote, values)):
            yield value, description or f"the credential in a URL of {url.host}"


def _iter_field_secrets(
    name: str, value: str, description: str, is_declared: bool = False
) -> _Secrets:
    """Yield `value` if it is distinctive, and the credentials that are a part of it."""
    value = re.sub(r"^(Bearer|Basic) ", "", value.strip())
    if is_distinctive(name, value, is_declared):
        yield value, description
    yield from _iter_url_secrets({name: value}, description)
    yield from _iter_private_key_lines(value, description)
    last_segment = value.rpartition("/")[2]
    if "webhook" in name.lower() and "://" in value and is_distinctive("key", last_segment):
        yield last_segment, description


def _iter_file_secrets(path: Path, text: str, file_name: str) -> _Secrets:
    """Yield the distinctive fields of a secret file, or its content if that is a single value."""
    description = f"the content of {file_name}"
    yield from _iter_private_key_lines(text, description)
    # An `=` that ends a word is base64 padding.
    if len(text.split()) == 1 and not re.match(r"\W*[\w.-]+\W?[:=][^=]", text.strip()):
        yield from _iter_field_secrets("token", text, description)
    yield from _iter_url_secrets(text, f"a password in {file_name}")
    # A copy of an env file has the literal values, and the job gets those that uv evaluates.
    fields = list(_iter_fields(text))
    if _ENV_ASSIGNMENT.search(text) and _COMPLEX_ENV_SYNTAX.search(text):
        with suppress(RayjobError):
            fields += read_env_file(path).items()
    for name, value in fields:
        yield from _iter_field_secrets(name, value, f"the value of {name} in {file_name}")


def _iter_fields(text: str) -> Iterator[tuple[str, str]]:
    for name, *alternatives in _FIELD.findall(text):
        value = "".join(alternatives)
        if value.strip("="):
            yield name, value


def _iter_private_key_lines(text: str, description: str) -> _Secrets:
    """Yield one line of each PEM key, which is the same however its line breaks are encoded."""
    for body in _PRIVATE_KEY_BODY.findall(text):
        lines = _PRIVATE_KEY_LINE.findall(body.replace("\\n", "\n"))
        if lines:
            # The first lines hold a constant header and the public key.
            yield lines[len(lines) * 3 // 4], description


def _read_secret_files(layers: Iterable[Layer]) -> dict[Path, bytes]:
    paths = [path for layer in layers for path in iter_declared_secrets(layer)]
    default_token_path = os.path.expanduser("~/.ray/auth_token")
    paths.append(Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or default_token_path))
    contents = {}
    for path in dict.fromkeys(paths):
        with suppress(OSError):
            if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
                contents[path] = path.read_bytes()
    return contents


def _format_path(path: Path, directory: Path) -> str:
    return str(path.relative_to(directory) if path.is_relative_to(directory) else path)
