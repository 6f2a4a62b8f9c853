"""The locked sources of the packages that the submitter builds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rayjob.protocol.codec import Key


@dataclass(frozen=True)
class GitSource:
    url: Annotated[str, Key("url")]
    commit: Annotated[str, Key("commit")]
    subdirectory: Annotated[str, Key("subdirectory")] = ""
    lfs: Annotated[bool, Key("lfs")] = False


@dataclass(frozen=True)
class LocalSource:
    """A package to build, from either `directory` or `git`."""

    name: Annotated[str, Key("name")]
    version: Annotated[str | None, Key("version")] = None
    marker: Annotated[str | None, Key("marker")] = None
    directory: Annotated[str | None, Key("folder")] = None
    """An absolute path."""
    git: Annotated[GitSource | None, Key("git")] = None
    editable: Annotated[bool, Key("editable")] = False
    """Whether `uv run` installs the package as editable."""
    path_prefix: Annotated[str, Key("prefix")] = ""
    """A prefix for its filenames in the bundle, if another package has the same name."""

    @property
    def real_directory(self) -> Path:
        assert self.directory
        return Path(self.directory).resolve()
