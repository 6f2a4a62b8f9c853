"""Evaluation of markers and wheel tags: which pins a platform requires, and which of their files.

`packaging.pylock` does this too, but a node has whichever `packaging` was installed with its Ray.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Optional, Union

from packaging.markers import Marker, default_environment
from packaging.tags import Tag, parse_tag, sys_tags

from .environment import DistributionFile, Environment, LocalPackage, Pin, ProvidedPackage


class MarkerEnvironment:
    """The marker variables and the supported wheel tags of a Python interpreter."""

    def __init__(self, overrides: Mapping[str, str], supported_tags: Iterable[Tag]) -> None:
        """Apply `overrides` to this interpreter's variables. `supported_tags` is best first."""
        self._variables = {name: str(value) for name, value in default_environment().items()}
        self._variables.update(overrides)
        self._tag_ranks: dict[Tag, int] = {}
        for rank, tag in enumerate(_sort_tags(supported_tags)):
            self._tag_ranks.setdefault(tag, rank)

    @classmethod
    def from_current_interpreter(cls) -> "MarkerEnvironment":
        return cls({}, sys_tags())

    def requires_package(self, package: Union[Pin, LocalPackage, ProvidedPackage]) -> bool:
        """Return whether `package` has no marker, or one that is true in this environment."""
        if not package.marker:
            return True
        marker = Marker(package.marker)
        try:
            return marker.evaluate(self._variables)
        except ValueError:
            # Before 26.0, `packaging` cannot compare a release such as 6.1.0-amd64 with a version.
            match = re.match(r"\d+(\.\d+)*", self._variables["platform_release"])
            numeric_release = match[0] if match else "0"
            return marker.evaluate({**self._variables, "platform_release": numeric_release})

    def rank_wheel(self, filename: str) -> Optional[int]:
        """Return the wheel's rank, where lower is better, or None if it is not compatible."""
        stem = filename[: -len(".whl")]
        wheel_tags = parse_tag("-".join(stem.split("-")[-3:]))
        ranks = [self._tag_ranks[tag] for tag in wheel_tags if tag in self._tag_ranks]
        return min(ranks, default=None)

    def select_file(self, pin: Pin, prefer_binary: bool = True) -> Optional[DistributionFile]:
        """Return the best compatible wheel of `pin` or its source archive, if it has either."""
        wheel = self._select_wheel(pin)
        source = next((file for file in pin.files if not file.is_wheel), None)
        if prefer_binary:
            return wheel or source
        return source or wheel

    def select_installed_file(
        self, pin: Pin, environment: Environment
    ) -> Optional[DistributionFile]:
        """Return the file of `pin` that is installed, given the `no-binary` of `environment`."""
        no_binary = environment.is_uv_setting_enabled("no-binary", pin.name)
        return self.select_file(pin, prefer_binary=not no_binary)

    def _select_wheel(self, pin: Pin) -> Optional[DistributionFile]:
        """Select as uv does: by the best tag, then the highest build tag, then the lock's order."""
        ranks = {
            file.filename: rank
            for file in pin.files
            if file.is_wheel and (rank := self.rank_wheel(file.filename)) is not None
        }
        return max(
            (file for file in pin.files if file.filename in ranks),
            key=lambda file: (-ranks[file.filename], _parse_build_tag(file.filename)),
            default=None,
        )


def _sort_tags(tags: Iterable[Tag]) -> list[Tag]:
    """Rank `linux_*` after `manylinux*`, as uv does. `packaging` 26.4 ranks it before them."""
    groups: dict[tuple[str, str, bool], list[Tag]] = {}
    for tag in tags:
        groups.setdefault((tag.interpreter, tag.abi, tag.platform == "any"), []).append(tag)
    sorted_tags = []
    for group in groups.values():
        sorted_tags += sorted(group, key=lambda tag: tag.platform.startswith("linux_"))
    return sorted_tags


def _parse_build_tag(filename: str) -> tuple[int, str]:
    """Return the number and the suffix of a wheel's build tag. No tag sorts lowest."""
    match = re.fullmatch(r"[^-]+-[^-]+-(\d+)([^-]*)(-[^-]+){3}", filename)
    return (int(match[1]), match[2]) if match else (-1, "")
