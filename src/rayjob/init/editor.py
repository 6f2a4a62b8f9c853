"""Edits a pyproject.toml, preserving its comments, layout and line endings."""

import codecs
import re
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomli
import tomlkit
from tomlkit.items import InlineTable

from rayjob.config.readers import read_text
from rayjob.errors import ConfigError

TablePath = Sequence[str]
"""The keys that lead to a table, such as `("tool", "rayjob")`."""

_MAX_INLINE_ARRAY_WIDTH = 72
_COMMENTED_HEADER = re.compile(r"(?<=\n\n)(#.*\n(?:#.*\n|\n)*)(\[.*)")
_ENCODED_HEADER = re.compile(r"(?m)^(.*)#rayjob-comment:([0-9a-f]+)$")


class PyprojectEditor:
    """Applies edits in memory, and records a description of each in `changes`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.changes: list[str] = []
        # tomlkit assigns a comment above a header to the previous table, and inserts tables after
        # it. While the file is edited, such a comment is encoded on its header's line.
        self._original_text = _COMMENTED_HEADER.sub(
            lambda match: f"{match[2]}#rayjob-comment:{match[1].encode().hex()}", read_text(path)
        )
        try:
            self._document = tomlkit.parse(self._original_text)
        except tomlkit.exceptions.TOMLKitError as error:
            raise ConfigError(f"cannot edit {path}: {error}", "add [tool.rayjob] by hand") from None

    def get_value(self, table: TablePath, key: str) -> Any:
        """Return the plain value of `key` in `table`, or None if it is not set."""
        values = self._document.unwrap()
        for table_key in table:
            values = values.get(table_key, {})
        return values.get(key)

    def set_value(self, table: TablePath, key: str, value: Any) -> None:
        if self.get_value(table, key) != value:
            item = _create_inline_item(value)
            self._get_or_create_table(table)[key] = item
            self._record_change(table, f"{key} = {tomlkit.item(item).as_string()}")

    def set_default(self, table: TablePath, key: str, value: Any) -> None:
        """Set `key` unless it is already set."""
        if self.get_value(table, key) is None:
            self.set_value(table, key, value)

    def remove_key(self, table: TablePath, key: str) -> None:
        """Remove `key`, and the tables that would be empty without it."""
        if self.get_value(table, key) is None:
            return
        self._record_change(table, f"removed {key}")
        while table and list(self.get_value(table[:-1], table[-1])) == [key]:
            *table, key = table
        del self._get_or_create_table(table)[key]

    def append_item(self, table: TablePath, key: str, value: Any) -> None:
        """Append `value` to the array `key`, unless the array already contains it."""
        items = self.get_value(table, key)
        if items is None:
            self.set_value(table, key, [value])
        elif not isinstance(items, list):
            raise ConfigError(f"{self.path}: `{key}` has the wrong type", "write a list")
        elif value not in items:
            item = _create_inline_item(value)
            self._get_or_create_table(table)[key].append(item)
            self._record_change(table, f"{key}: added {tomlkit.item(item).as_string()}")

    def remove_items(self, table: TablePath, key: str, predicate: Callable[[Any], bool]) -> bool:
        """Remove the items of the array `key` that satisfy `predicate`; return whether any did."""
        items = self.get_value(table, key) or []
        indexes = [index for index, item in enumerate(items) if predicate(item)]
        for index in reversed(indexes):
            del self._get_or_create_table(table)[key][index]
            self._record_change(table, f"{key}: removed an entry for rayjob")
        return bool(indexes)

    def render_content(self) -> bytes:
        """Return the edited file, with the byte order mark and line endings of the original."""
        original = self.path.read_bytes()
        if not self.changes:
            return original
        text = _restore_comments(self._document.as_string(), self._original_text)
        text = _normalize_blank_lines(text, self._original_text)
        if not self._parses_as_document(text):
            raise ConfigError(
                f"cannot edit {self.path} without changing its layout",
                "make these changes by hand:\n  " + "\n  ".join(self.changes),
            )
        text = _ENCODED_HEADER.sub(lambda match: bytes.fromhex(match[2]).decode() + match[1], text)
        if b"\r\n" in original:
            text = text.replace("\n", "\r\n")
        return text.encode("utf-8-sig" if original.startswith(codecs.BOM_UTF8) else "utf-8")

    def _parses_as_document(self, text: str) -> bool:
        try:
            return tomli.loads(text) == self._document.unwrap()
        except tomli.TOMLDecodeError:
            return False

    def _record_change(self, table: TablePath, description: str) -> None:
        self.changes.append(f"[{'.'.join(table)}] {description}")

    def _get_or_create_table(self, path: TablePath) -> Any:
        table: Any = self._document
        for depth, key in enumerate(path, 1):
            if key not in table:
                if isinstance(table, InlineTable):
                    table[key] = tomlkit.inline_table()
                else:
                    table[key] = tomlkit.table(is_super_table=depth < len(path))
            table = table[key]
        return table


def _restore_comments(text: str, original: str) -> str:
    """Insert the comment lines of `original` that tomlkit removed together with a table."""
    lines, original_lines = text.split("\n"), original.split("\n")
    removed_counts = Counter(original_lines) - Counter(lines)
    result = []
    matcher = SequenceMatcher(None, original_lines, lines, autojunk=False)
    for tag, original_start, original_end, start, end in matcher.get_opcodes():
        result += lines[start:end]
        for index in range(original_start, original_end) if tag != "equal" else ():
            line = original_lines[index]
            header = _ENCODED_HEADER.match(line)
            if removed_counts[line] and (header or line.lstrip().startswith("#")):
                removed_counts[line] -= 1
                if index and not original_lines[index - 1]:
                    result.append("")
                result += bytes.fromhex(header[2]).decode().split("\n") if header else [line]
    return "\n".join(result)


def _normalize_blank_lines(text: str, original: str) -> str:
    """Put one blank line before each table header, except between two lines of `original`."""
    lines = text.rstrip("\n").split("\n")
    original_pairs = set(pairwise(original.split("\n")))
    result = lines[:1]
    for previous, line in pairwise(lines):
        if (previous, line) not in original_pairs:
            if not previous and not line:
                continue
            if line.startswith("[") and previous.strip() and not previous.startswith("#"):
                result.append("")
        result.append(line)
    return "\n".join(result) + "\n"


def _create_inline_item(value: Any) -> Any:
    """Convert `value` so that tomlkit writes it after its key, not as a separate table."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update(value)
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_create_inline_item, value))
        return array.multiline(len(value) > 1 and len(array.as_string()) > _MAX_INLINE_ARRAY_WIDTH)
    return value
