"""Replaces the values that imports have stored, and that differ for each process.

An import that asks for the current directory or a random UUID gets a unique marker. A search of
the heap then finds the objects that still hold a marker, so that each fork can substitute its own.
"""

from __future__ import annotations

import gc
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from types import FunctionType
from typing import Any

_CHUNK_SIZE = 256


@dataclass
class _Reference:
    """An item, attribute or default argument that contains a marker, or a path object that does."""

    holder: Any
    key: Any
    template: str
    value: str

    def set_value(self, value: str) -> None:
        """Replace the value, unless the program has assigned another since."""
        if isinstance(self.holder, PurePath):
            _reinitialize_path(self.holder, value)
        elif isinstance(self.holder, FunctionType):
            defaults = self.holder.__defaults__ or ()
            self.holder.__defaults__ = tuple(
                value if old is self.value else old for old in defaults
            )
        elif isinstance(self.holder, (dict, list)):
            with suppress(LookupError):
                if self.holder[self.key] is self.value:
                    self.holder[self.key] = value
        elif getattr(self.holder, self.key, None) is self.value:
            base = type if isinstance(self.holder, type) else object
            base.__setattr__(self.holder, self.key, value)
        self.value = value


class StoredValues:
    """The references to strings that contain a marker."""

    def __init__(self, markers: Iterable[bytes]) -> None:
        """Search the heap. `markers` are bytes, so that the search does not find them."""
        self.immutable_values: list[str] = []
        """The strings that cannot be replaced, such as those in a tuple or a dictionary's keys."""
        self._references: list[_Reference] = []
        self._replacements: dict[str, str] = {}
        if "inspect" in sys.modules:  # Its cache has absolute forms of relative file names.
            sys.modules["inspect"].modulesbyfile.clear()
            sys.modules["inspect"]._filesbymodname.clear()
        gc.collect()
        objects = _list_objects()
        self._pattern = re.compile("|".join(map(os.fsdecode, markers)))

        paths = [each for each in objects if issubclass(type(each), PurePath)]
        path_parts = {id(part) for part in (*paths, *gc.get_referents(*paths))}
        for holder in self._find_holders(objects):
            if id(holder) not in path_parts:
                self._add_references(holder)
        for path in paths:
            with suppress(AttributeError):  # It has not been initialized.
                if self._pattern.search(str(path)):
                    self._references.append(_Reference(path, None, str(path), ""))
        keys = set().union(
            *(each for each in objects if type(each) is dict and _has_str_keys(each))
        )
        self.immutable_values += self._select_marked(keys)

    def find_unreplaced_values(self, replacements: Iterable[str]) -> list[str]:
        """Return the values that would still have a marker after replacing those given."""
        values = [reference.template for reference in self._references]
        for marker in replacements:
            values = [value.replace(marker, "") for value in values]
        return self.immutable_values + self._select_marked(values)

    def replace_markers(self, replacements: Mapping[str, str]) -> None:
        """Apply `replacements` in order, along with those of earlier calls."""
        self._replacements.update(replacements)
        for reference in self._references:
            value = reference.template
            for marker, replacement in self._replacements.items():
                value = value.replace(marker, replacement)
            if value != reference.value:
                reference.set_value(value)

    def _select_marked(self, values: Iterable[object]) -> list[str]:
        return [value for value in values if type(value) is str and self._pattern.search(value)]

    def _find_holders(self, objects: list[Any]) -> Iterator[Any]:
        for start in range(0, len(objects), _CHUNK_SIZE):
            chunk = objects[start : start + _CHUNK_SIZE]
            strings = {each for each in gc.get_referents(*chunk) if type(each) is str}
            if self._pattern.search("\0".join(strings)):
                yield from (each for each in chunk if self._select_marked(gc.get_referents(each)))

    def _add_references(self, holder: Any) -> None:
        values = self._select_marked(gc.get_referents(holder))
        items: Iterable[tuple[Any, Any]]
        if issubclass(type(holder), dict):
            items = dict.items(holder)
            if "__module__" in holder:  # Python caches a class's attributes until `setattr`.
                classes = (each for each in gc.get_referrers(holder) if isinstance(each, type))
                holder = next(classes, holder)
        elif issubclass(type(holder), list):
            items = enumerate(holder)
        elif type(holder) is tuple:
            functions = (each for each in gc.get_referrers(holder) if type(each) is FunctionType)
            function = next((each for each in functions if each.__defaults__ is holder), None)
            items = enumerate(holder if function else ())
            holder = function
        else:
            items = _list_attributes(holder)
        found = [(key, value) for key, value in items if self._select_marked([value])]
        self._references += [_Reference(holder, key, value, value) for key, value in found]
        self.immutable_values += set(values) - {value for _, value in found}


def _list_objects() -> list[Any]:
    """Return all containers, including those that the garbage collector does not track."""
    objects = gc.get_objects()
    containers = objects
    while containers:
        referents = gc.get_referents(*containers)
        untracked = (each for each in referents if type(each) in (dict, tuple))
        containers = list(
            {id(each): each for each in untracked if not gc.is_tracked(each)}.values()
        )
        objects += containers
    return objects


def _has_str_keys(dictionary: dict[Any, Any]) -> bool:
    """Return whether all keys are strings, in which case `gc.get_referents` omits them."""
    return len(gc.get_referents(dictionary)) == len(dictionary)


def _list_attributes(holder: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of an instance, or the content of a closure's cell."""
    with suppress(AttributeError):
        yield from object.__getattribute__(holder, "__dict__").items()
    slots = [name for base in type(holder).__mro__ for name in vars(base).get("__slots__", ())]
    for name in (*slots, "cell_contents"):
        with suppress(AttributeError):
            yield name, object.__getattribute__(holder, name)


def _reinitialize_path(path: PurePath, value: str) -> None:
    replacement = type(path)(value)
    for name in PurePath.__slots__:
        with suppress(AttributeError):
            delattr(path, name)
        with suppress(AttributeError):
            setattr(path, name, getattr(replacement, name))
