"""The typed options that commands receive, and the parsing of their flags' values."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayjob.cli.flags import CommandCallback, Decorator
from rayjob.errors import ConfigError

if TYPE_CHECKING:
    from rayjob.config.loader import Request
    from rayjob.job.control import JobFilter

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    """The flags that select a project, job and cluster, or override a setting.

    A field keeps its default if the command has no such flag.
    """

    job: str | None = None
    argv: Sequence[str] = ()
    """The arguments after `--`."""
    project: Path | None = None
    package: str | None = None
    working_dir: Path | None = None

    cluster: str | None = None
    address: str | None = None
    headers: str | None = None
    verify: str | None = None
    store: str | None = None

    extras: Sequence[str] = ()
    groups: Sequence[str] = ()
    packages: Sequence[str] = ()
    files: Sequence[str] = ()
    ray_version: str | None = None

    env: Sequence[str] = ()
    secrets: Sequence[str] = ()
    num_cpus: float | None = None
    num_gpus: float | None = None
    memory: str | None = None
    resources: str | None = None
    labels: str | None = None
    metadata: Sequence[str] = ()
    timeout: str | None = None
    outputs: Sequence[str] = ()
    inputs: Sequence[str] = ()
    retries: int | None = None
    wait: bool | None = None
    start_timeout: float | None = None
    after: Sequence[str] = ()
    sweep: Sequence[str] = ()
    max_concurrent: int | None = None

    def to_request(self, base_settings: Mapping[str, Any] | None = None) -> "Request":
        """Create the request, with the flags applied on top of `base_settings`."""
        from rayjob.config.layers import merge_values
        from rayjob.config.loader import Request
        from rayjob.config.sweep import create_sweep, parse_sweep_flags

        base_settings = base_settings or {}
        sweep = None
        if self.sweep or self.max_concurrent is not None:
            sweep = create_sweep(parse_sweep_flags(self.sweep), self.max_concurrent)
        return Request(
            job=self.job,
            argv=self.argv,
            project=self.project,
            package=self.package,
            cluster=self.cluster,
            address=self.address,
            flags=merge_values(base_settings, self._parse_settings(base_settings)),
            working_dir=self.working_dir,
            after=self.after,
            sweep=sweep,
        )

    def _parse_settings(self, base_settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings whose flags were passed, by their keys in [tool.rayjob]."""
        scalars = {
            "ray-version": self.ray_version,
            "num-cpus": self.num_cpus,
            "num-gpus": self.num_gpus,
            "memory": self.memory,
            "store": self.store,
            "start-timeout": self.start_timeout,
            "retries": self.retries,
        }
        lists = {
            "extras": self.extras,
            "groups": self.groups,
            "packages": self.packages,
            "secrets": self.secrets,
            "outputs": self.outputs,
            "inputs": self.inputs,
        }
        json_objects = {"headers": self.headers, "resources": self.resources, "labels": self.labels}

        settings: dict[str, Any] = {
            key: value for key, value in scalars.items() if value is not None
        }
        for key, items in lists.items():
            if items:
                settings[key] = [*base_settings.get(key, []), *items]
        for key, text in json_objects.items():
            if text:
                settings[key] = parse_json_object(text, f"--{key}")
        if self.env:
            fix = "to forward a variable from your environment, use --secret NAME"
            settings["env"] = _parse_assignments(self.env, "--env", fix)
        if self.metadata:
            settings["metadata"] = _parse_metadata(self.metadata)
        if self.files:
            settings["additional-files"] = [_parse_file_mapping(text) for text in self.files]
        if self.timeout:
            is_number = self.timeout.replace(".", "", 1).isdigit()
            settings["timeout"] = float(self.timeout) if is_number else self.timeout
        if self.verify:
            settings["verify"] = _BOOLEANS.get(self.verify.lower(), self.verify)
        if self.wait is not None:
            settings["wait"] = self.wait
        return settings


@dataclass(frozen=True, kw_only=True)
class StartOptions:
    """The flags that control how a job is started, and are not settings."""

    interactive: bool = False
    submission_id: str | None = None
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class FilterOptions:
    """The flags that select jobs by their properties rather than by ID."""

    mine: bool = False
    statuses: Sequence[str] = ()
    required_metadata: Sequence[str] = ()
    all_users: bool = False

    @property
    def is_active(self) -> bool:
        """Whether any of these flags was passed."""
        return bool(self.mine or self.statuses or self.required_metadata or self.all_users)

    def to_job_filter(self, *, mine_by_default: bool) -> "JobFilter":
        from rayjob.job.control import JobFilter

        mine = self.mine or (mine_by_default and not self.all_users)
        return JobFilter(mine, self.statuses, _parse_metadata(self.required_metadata))


def pass_options(**option_classes: type[Any]) -> Decorator:
    """Group a command's click parameters into dataclasses, by field name.

    With `@pass_options(filters=FilterOptions)`, the command receives one `filters` argument
    instead of `mine`, `statuses` and so on. Other parameters are passed through.
    """

    def decorate(callback: CommandCallback) -> CommandCallback:
        @functools.wraps(callback)
        def wrapper(**parameters: Any) -> Any:
            grouped = {}
            for argument_name, option_class in option_classes.items():
                names = parameters.keys() & {field.name for field in fields(option_class)}
                values = {name: parameters.pop(name) for name in names}
                grouped[argument_name] = option_class(**values)
            return callback(**parameters, **grouped)

        return wrapper

    return decorate


def parse_json_object(text: str, flag: str) -> dict[str, Any]:
    with suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, dict):
            return value
    raise ConfigError(f"{flag} is not a JSON object", """write it like '{"name": "value"}'""")


def _parse_metadata(items: Sequence[str]) -> dict[str, Any]:
    """Merge the values of --metadata, each of which is NAME=VALUE or a JSON object."""
    metadata: dict[str, Any] = {}
    for item in items:
        if item.lstrip().startswith("{"):
            metadata |= parse_json_object(item, "--metadata")
        else:
            metadata |= _parse_assignments([item], "--metadata", "write team=ml")
    return metadata


def _parse_assignments(items: Sequence[str], flag: str, fix: str) -> dict[str, str]:
    if not all("=" in item for item in items):
        raise ConfigError(f"{flag} takes NAME=VALUE", fix)
    return dict(item.split("=", 1) for item in items)


def _parse_file_mapping(text: str) -> str | dict[str, str]:
    """Convert SRC[:TARGET] to an item of `additional-files`.

    Without a target, a path under the current directory is preserved, and any other path is
    reduced to its base name.
    """
    source = text
    target = ""
    if ":" in text and not os.path.lexists(text):
        source, _, target = text.rpartition(":")
    is_outside = source.startswith(("/", "~")) or ".." in source.split("/")
    if is_outside and not target:
        target = "." if "*" in source else os.path.basename(os.path.abspath(source))
    return {"source": source, "target": target} if target else source
