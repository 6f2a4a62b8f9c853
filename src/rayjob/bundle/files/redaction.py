"""Removes credentials and local paths from packaging files, script headers and settings.

Only packaging configuration and rayjob's settings are changed. The application may read the rest of
a pyproject.toml or setup.cfg, so that is preserved.
"""

import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import tomli

from rayjob.bundle.credentials import redact_metadata
from rayjob.config.project import partition_script_header
from rayjob.errors import remove_credentials
from rayjob.urls import VARIABLE_REFERENCE, Url, apply_edits, find_redactions, iter_urls

T = TypeVar("T")

REDACTION_MARKER = "%credentials-removed%"
"""The suffix of a stored run setting that redaction changed. It has no shell syntax."""

_PACKAGING_FILE = re.compile(
    r"(?:^|/)(pyproject\.toml(\.orig)?|uv\.(lock|toml)|[^/]*\.py\.lock|pylock[^/]*\.toml"
    r"|[^/]*(requirements|constraints)[^/]*\.(txt|in)|requirements/[^/]*\.(txt|in)"
    r"|setup\.cfg|pip\.conf|\.gitmodules|[^/]*\.dist-info/METADATA|PKG-INFO)$"
)
# The top-level keys of a pyproject.toml or a script header, other than `tool`.
_PACKAGING_KEYS = {"build-system", "dependencies", "dependency-groups", "project"}
_PACKAGING_TOOLS = {"cibuildwheel", "hatch", "pdm", "pixi", "poetry", "rayjob", "rye", "uv"}
_CFG_SECTION_START = re.compile(r"(?m)^(?=\[)")
_PACKAGING_SECTION = re.compile(r"\[(metadata|options|easy_install|install|upload|global)\b")
# Matches uv's settings, and the variables of uv and pip.
_INDEX_KEY = re.compile(
    r"(default-|extra-)?index(-urls?)?|find-links"
    r"|(PIP|UV)_((DEFAULT_|EXTRA_)?INDEX(_URL)?|FIND_LINKS)"
)
# Any program may have the options `-i` and `--index`, so those need a `simple` segment.
_INDEX_ARGUMENT = re.compile(
    r"""(?i)(?:index.url|default.index|find.links|uv_index|(?:-i|--index)(?=[ =]\S*/simple/?"""
    r"""(?:[\s"']|$)))[ =]["']?(https?://[^\s"']+)"""
)
# Precedes the URL of an index in a lock, a requirements file or setup.cfg.
_INDEX_OPTION = re.compile(
    r"""(registry|index|index.url|find.links|(?<!\S)-[if])[ =]*["']?(https?://[^\s"']+)"""
)
_ABSOLUTE_LOCK_PATH = re.compile(r'\b(registry|path|directory|editable|virtual) = "(/[^"\\]*)"')
# A substring of every match of the pattern above. Testing for it first is much faster.
_ABSOLUTE_PATH_HINT = '= "/'


def is_packaging_file(name: str) -> bool:
    """Return whether `name` is a file that may contain package or index URLs."""
    return not name.endswith(".py") and _PACKAGING_FILE.search(name) is not None


def redact_file(name: str, data: bytes, path: str | None = None) -> bytes:
    """Return the content to bundle for the packaging file `name`.

    If its local `path` is known, the absolute paths in a lock file are made relative too.
    """
    text = data.decode(errors="surrogateescape")
    if "pyproject.toml" in name and "headers" in text:
        text = _remove_literal_headers(text)
    if name.endswith(".lock") and path and _ABSOLUTE_PATH_HINT in text:
        text = _relativize_lock_paths(text, Path(path).parent)
    return _redact_urls(os.path.basename(name), text).encode(errors="surrogateescape")


def redact_member(archive: zipfile.ZipFile, name: str) -> bytes | None:
    """Return the redacted content of the member `name`, or None if it needs no redaction."""
    if not is_packaging_file(name):
        return None
    content = archive.read(name)
    redacted = redact_file(name, content)
    return None if redacted == content else redacted


def redact_script(source: bytes) -> bytes:
    """Redact the PEP 723 header of a script like a pyproject.toml. The code is unchanged."""
    before, header, after = partition_script_header(source)
    text = header.decode(errors="surrogateescape")
    if "headers" in text:
        toml = _remove_comment_prefixes(text)
        redacted_toml = _remove_literal_headers(toml)
        if redacted_toml != toml:
            text = "".join(f"\n# {line}" for line in redacted_toml.split("\n"))
    text = _redact_toml(text, lambda each: tomli.loads(_remove_comment_prefixes(each)))
    return before + text.encode(errors="surrogateescape") + after


def redact_settings(settings: T) -> T:
    """Return a copy of `settings` without the credentials in its URLs."""
    return cast(T, _redact_value(settings, find_url_secrets(settings)))


def redact_run_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the credentials from run settings, so that no job can use a changed value.

    An `env` variable that contains credentials is moved to `secrets`. Any other changed string gets
    `REDACTION_MARKER`, except in `metadata`, which the job does not read.
    """
    tokens = find_url_secrets(values)
    redacted = {
        key: _redact_value(value, tokens, "" if key == "metadata" else REDACTION_MARKER)
        for key, value in values.items()
    }
    env = values.get("env", {})
    secret_names = [name for name, value in env.items() if redacted["env"][name] != value]
    if secret_names:
        redacted["env"] = {name: value for name, value in env.items() if name not in secret_names}
        redacted["secrets"] = [*redacted.get("secrets", []), *secret_names]
    return redacted


def split_pyproject(document: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the packaging configuration in `document`, and its other values, by dotted key."""
    values = dict(document)
    if isinstance(values.get("tool"), Mapping):
        values |= {f"tool.{name}": table for name, table in values.pop("tool").items()}
    keys = {*_PACKAGING_KEYS, *(f"tool.{name}" for name in _PACKAGING_TOOLS)}
    packaging = {key: value for key, value in values.items() if key in keys}
    return packaging, {key: value for key, value in values.items() if key not in keys}


def iter_setting_urls(value: Any, is_index: bool = False) -> Iterator[tuple[Url, bool]]:
    """Yield each URL in the nested `value`, and whether its key makes it that of an index."""
    if isinstance(value, str):
        yield from ((url, is_index) for _offset, url in iter_urls(value))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_setting_urls(item, is_index)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key in ("entrypoint", "command"):
                command = " ".join(map(str, item)) if isinstance(item, list | tuple) else str(item)
                yield from iter_setting_urls(_INDEX_ARGUMENT.findall(command), is_index=True)
            elif key == "packages" and isinstance(item, list | tuple):
                urls = [url for _option, url in _INDEX_OPTION.findall(" ".join(map(str, item)))]
                yield from iter_setting_urls(urls, is_index=True)
            # The `source` tables of Poetry and PDM are indexes.
            is_source = key == "source" and not isinstance(item, str)
            is_index_key = is_source or _INDEX_KEY.fullmatch(str(key)) is not None
            yield from iter_setting_urls(item, is_index_key or (is_index and key == "url"))


def find_index_tokens(settings: Any) -> set[str]:
    """Return the tokens in the paths of the indexes that `settings` configure."""
    urls = iter_setting_urls(settings)
    return {token for url, is_index in urls if is_index for token in url.find_path_tokens()}


def find_url_secrets(settings: Any) -> set[str]:
    """Return what only its setting identifies as a credential, to pass to `remove_credentials`."""
    logins = (url.find_ambiguous_login() for url, _ in iter_setting_urls(_list_envs(settings)))
    return {*find_index_tokens(settings), *filter(None, logins)}


def _list_envs(value: Any) -> list[Any]:
    """Return the tables of environment variables in the nested `value`."""
    if isinstance(value, Mapping):
        return [value.get("env"), *_list_envs(list(value.values()))]
    if isinstance(value, list | tuple):
        return [env for item in value for env in _list_envs(item)]
    return []


def _redact_value(value: Any, tokens: Collection[str], marker: str = "") -> Any:
    """Redact each string in the nested `value`, and append `marker` to those that change."""
    if isinstance(value, str):
        redacted = remove_credentials(value, tokens)
        return value if redacted == value else redacted + marker
    if isinstance(value, list | tuple):
        return type(value)(_redact_value(item, tokens, marker) for item in value)
    if isinstance(value, Mapping):
        return {key: _redact_value(item, tokens, marker) for key, item in value.items()}
    return value


def _redact_urls(basename: str, text: str) -> str:
    """Redact the packaging configuration in `text`, whose format follows from `basename`."""
    if basename in ("METADATA", "PKG-INFO"):
        return redact_metadata(text)
    if basename == "uv.toml":
        return _redact_toml(text, lambda each: {"tool.uv": _parse_toml(each)})
    if basename.startswith("pyproject.toml"):
        return _redact_toml(text, _parse_toml)
    if basename == "setup.cfg":
        sections = _CFG_SECTION_START.split(text)
        return "".join(
            _redact_text(section) if _PACKAGING_SECTION.match(section) else section
            for section in sections
        )
    if basename == "pip.conf":  # An option's URLs may be on the lines that follow it.
        return _redact_text(text, find_index_tokens({"index": text}))
    return _redact_text(text)


def _redact_text(text: str, tokens: Collection[str] = ()) -> str:
    """Redact every URL in `text`."""
    # Most lines of a lock are file URLs, which are slow to search.
    lines = {line for line in text.split("\n") if "hash" not in line or "index" in line}
    index_urls = {url for line in lines if "://" in line for _, url in _INDEX_OPTION.findall(line)}
    tokens = {*tokens, *find_index_tokens({"index": list(index_urls)})}
    return apply_edits(text, find_redactions(text, tokens, is_package=True))


def _redact_toml(text: str, parse: Callable[[str], dict[str, Any]]) -> str:
    """Redact the URLs in the comments and the packaging configuration of a TOML document."""
    if "://" not in text:
        return text
    try:
        packaging, other_tables = split_pyproject(parse(text))
    except tomli.TOMLDecodeError:  # Such as a template.
        return _redact_text(text)

    def preserves_other_tables(edited_text: str) -> bool:
        try:
            # Unlike `==`, `repr` treats NaN as equal to itself.
            return repr(split_pyproject(parse(edited_text))[1]) == repr(other_tables)
        except tomli.TOMLDecodeError:
            return False

    # tomli does not report positions, so the effect of an edit shows which table it is in.
    edits = find_redactions(text, find_url_secrets(packaging), is_package=True)
    edits = [edit for edit in edits if preserves_other_tables(apply_edits(text, [edit]))]
    return apply_edits(text, edits)


def _parse_toml(text: str) -> dict[str, Any]:
    return tomli.loads(text.removeprefix("\ufeff"))


def _remove_comment_prefixes(header: str) -> str:
    return "\n".join(line[len("# ") :] for line in header.splitlines())


def _remove_literal_headers(toml: str) -> str:
    """Remove the clusters' HTTP headers, other than `${NAME}` references.

    Any header may be a credential, whatever its name.
    """
    with suppress(tomli.TOMLDecodeError, KeyError, AttributeError, TypeError):
        document = _parse_toml(toml)
        literal_headers = [
            (cluster["headers"], name)
            for cluster in document["tool"]["rayjob"]["clusters"].values()
            for name, value in cluster.get("headers", {}).items()
            if not VARIABLE_REFERENCE.fullmatch(re.sub(r"^(Bearer|Basic) ", "", value))
        ]
        if literal_headers:
            import tomli_w

            for headers, name in literal_headers:
                del headers[name]
            return tomli_w.dumps(document)
    return toml


def _relativize_lock_paths(lock: str, directory: Path) -> str:
    """Make the absolute paths in `lock` relative to `directory`.

    A path that also occurs in pyproject.toml is unchanged, because it may be valid on the nodes.
    """
    pyproject = directory / "pyproject.toml"
    pyproject_text = pyproject.read_text(errors="replace") if pyproject.is_file() else ""
    lines = lock.split("\n")
    path_lines = "\n".join(line for line in lines if _ABSOLUTE_PATH_HINT in line)
    local_indexes = sorted(
        {path for key, path in _ABSOLUTE_LOCK_PATH.findall(path_lines) if key == "registry"}
    )

    def relativize_match(match: re.Match[str]) -> str:
        key, path = match.groups()
        index = None
        if key == "path":  # uv resolves a local index's files against the index's directory.
            index = next((each for each in local_indexes if path.startswith(f"{each}/")), None)
        if (index or path) in pyproject_text:
            return match[0]
        return f'{key} = "{os.path.relpath(path, index or directory)}"'

    return "\n".join(
        _ABSOLUTE_LOCK_PATH.sub(relativize_match, line) if _ABSOLUTE_PATH_HINT in line else line
        for line in lines
    )
