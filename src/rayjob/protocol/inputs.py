"""References to the results of other runs, which a job starts with."""

from dataclasses import dataclass
from typing import Annotated, Optional

from .codec import Key


@dataclass(frozen=True)
class RunReference:
    """Locates the record of one run, on the head or in a store."""

    job_id: Annotated[str, Key("id")]
    run_id: Annotated[str, Key("run")] = ""
    """Empty if the job has not finished yet. The controller sets it before the dependent starts."""
    store_url: Annotated[Optional[str], Key("store")] = None
    may_be_missing: Annotated[bool, Key("optional")] = False
    """Whether a resumed run left no record. Otherwise, a missing record is an error."""


@dataclass(frozen=True)
class InputSpec:
    """An item of `inputs`."""

    source: Annotated[RunReference, Key("source")]
    path: Annotated[str, Key("path")]
    """Normalized, and relative to the source's project. `.` selects all results."""
    target: Annotated[str, Key("target")]
    """Relative to the project. With a trailing slash, a file is put in that directory."""
    digest: Annotated[str, Key("digest")] = ""
    """The content that is required, from `compute_digest`. Empty if it is not known yet."""
    query: Annotated[str, Key("query")] = ""
    """JOB as the user wrote it."""

    @property
    def short_digest(self) -> str:
        return self.digest[:12]

    @property
    def label(self) -> str:
        suffix = "" if self.target == self.path else f":{self.target}"
        return f"{self.source.job_id}:{self.path}{suffix}"
