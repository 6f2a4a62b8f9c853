"""Resolves `packages` with `uv pip compile`, if it has lines that a pyproject.toml cannot hold."""

import re
import sys
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import tomli_w

from rayjob import cache
from rayjob.bundle.lock.export import ExportedPin, deduplicate_pins, parse_pylock
from rayjob.bundle.lock.lock_file import is_final_release
from rayjob.bundle.lock.model import RequirementsFile
from rayjob.bundle.target import Target
from rayjob.bundle.uv_config import TomlTable, UvConfig
from rayjob.bundle.wheels import wheel_file
from rayjob.bundle.wheels.sources import LocalSource
from rayjob.config.project import get_requirement_name
from rayjob.config.requirements import (
    COMMAND_LINE_OPTION,
    expand_includes,
    expand_variables,
    is_specifier,
    list_option_values,
)
from rayjob.errors import ConfigError
from rayjob.process import find_uv, run_command
from rayjob.protocol.environment import DistributionFile, Pin
from rayjob.urls import remove_logins

_INDEX_ANNOTATION = re.compile(r"(?m)^([\w.-]+)==([^\s;]+).*\n\s+# from (\S+)")
_DEPENDENCY_KEYS = ("constraint-dependencies", "override-dependencies", "exclude-dependencies")
_HASH_OPTION = re.compile(r"\s--hash[\s=]+(\w+):(\w+)")


def resolve_requirements_file(
    file: RequirementsFile, pins: Sequence[ExportedPin], uv_config: UvConfig, target: Target
) -> list[ExportedPin]:
    """Return every package that `file` needs on the Python version of `target`.

    As with packages that are already installed, its options do not apply to those in `pins`.
    """
    locked_pins = _select_applicable(pins, target)
    pin_counts = Counter(pin.name for pin in locked_pins)
    constraints = []
    for pin in locked_pins:
        marker = f" ; {pin.marker}" if pin_counts[pin.name] > 1 else ""
        constraints.append(f"{pin.name} @ {_format_url(pin, target)}{marker}")
    if is_final_release(target.ray) and all(pin.name != "ray" for pin in locked_pins):
        constraints.append(f"ray=={target.ray}")
    pyproject = _format_pyproject(file, pin_counts.keys(), uv_config, target)
    pylock, annotated = _compile_requirements(file, constraints, pyproject, target)
    indexes = {(name, version): url for name, version, url in _INDEX_ANNOTATION.findall(annotated)}

    resolved: list[ExportedPin] = []
    for pin in parse_pylock(pylock, file.directory):
        matches = [locked for locked in locked_pins if locked.name == pin.name]
        if len(matches) > 1:  # Their markers select one for each platform.
            resolved += matches
        elif matches:
            resolved.append(replace(matches[0], marker=pin.marker))
        elif isinstance(pin, Pin) and not pin.archive:
            resolved.append(replace(pin, index=remove_logins(indexes[pin.name, pin.version])))
        else:
            resolved.append(pin)
    return [_enforce_hashes(pin, file.expanded_lines) for pin in resolved]


def merge_pins(
    pins: Sequence[ExportedPin], added_pins: Sequence[ExportedPin], target: Target
) -> list[ExportedPin]:
    """Return the union of `pins` and `added_pins`, as far as the nodes may need them."""
    return deduplicate_pins(_select_applicable([*pins, *added_pins], target))


def _select_applicable(pins: Sequence[ExportedPin], target: Target) -> list[ExportedPin]:
    assumed_target = replace(target, python=target.assumed_python)
    return [pin for pin in pins if assumed_target.find_node(pin.marker)]


def _format_url(pin: ExportedPin, target: Target) -> str:
    """Return the locked source of `pin`. As a constraint, no index option can replace it."""
    fragments: dict[str, str | None] = {}
    if isinstance(pin, Pin):
        node = target.find_node(pin.marker) or target.default_node
        file = node.select_file(pin) or pin.files[0]
        url = file.url or Path(str(file.path)).as_uri()
        # With the hash, uv does not download the file to compute it.
        fragments = {"sha256": file.hashes.get("sha256"), "subdirectory": file.subdirectory}
    elif pin.git:
        url = f"git+{pin.git.url}@{pin.git.commit}"
        fragments = {"subdirectory": pin.git.subdirectory}
    else:
        url = Path(str(pin.directory)).as_uri()
    fragment = "&".join(f"{key}={value}" for key, value in fragments.items() if value)
    return f"{url}#{fragment}" if fragment else url


def _compile_requirements(
    file: RequirementsFile, constraints: list[str], pyproject: str, target: Target
) -> tuple[str, str]:
    """Return the resolution as a pylock.toml, and as requirements that name each one's index."""
    options = list(filter(COMMAND_LINE_OPTION.fullmatch, file.expanded_lines))
    text = "\n".join(line for line in file.lines if not COMMAND_LINE_OPTION.fullmatch(line))
    with cache.create_temporary_directory() as directory:
        (directory / "pyproject.toml").write_text(pyproject, "utf-8")
        (directory / "constraints.txt").write_text("\n".join(constraints), "utf-8")
        (directory / "excludes.txt").write_text("rayjob", "utf-8")
        command = [find_uv(), "pip", "compile", "-", f"{directory}/pyproject.toml"]
        command += [f"--project={directory}", "--universal", "--quiet"]
        command += [f"--python={sys.executable}", f"--python-version={target.assumed_python}"]
        command += [f"--{name}={directory}/{name}.txt" for name in ("constraints", "excludes")]
        command += [f"--exclude-newer-package={name}=false" for name in ("ray", "rayjob")]
        command += [re.sub(r"[\s=]+", "=", option, count=1) for option in dict.fromkeys(options)]
        run_compile = partial(
            run_command,
            *command,
            cwd=file.directory,
            env=_create_index_variables(file, directory),
            stdin=text,
            failure="cannot resolve `packages` with the locked versions",
            fix="fix what uv reports above, or change the lock with `uv add`",
        )
        pylock = run_compile("--format=pylock.toml")
        return pylock, run_compile("--no-annotate", "--emit-index-annotation")


def _create_index_variables(file: RequirementsFile, directory: Path) -> dict[str, str]:
    # uv may build a package to read its metadata, and that build may require rayjob.
    env = wheel_file.create_rayjob_index(directory / "index")
    # uv ignores a file's `--index-url` if its own settings have a default index.
    for url in list_option_values(file.expanded_lines, "index-url"):
        env["UV_DEFAULT_INDEX"] = url
    return env


def _select_sourced_requirements(
    file: RequirementsFile, uv_config: UvConfig, locked_names: Container[str]
) -> tuple[list[str], TomlTable]:
    """Return the specifiers in `file` to which `tool.uv.sources` applies, and those sources."""
    sources: TomlTable = {}
    for pyproject in uv_config.project.pyprojects:
        sources |= uv_config.get_sources(pyproject, with_conditional=False)
    requirements = []
    for line in expand_includes(file.lines, file.directory, "", with_constraints=False):
        line = _HASH_OPTION.sub("", expand_variables(line))
        name = get_requirement_name(line)
        has_source = sources.get(name) and name not in locked_names
        if has_source and is_specifier(line) and "@" not in line:
            requirements.append(line)
    return requirements, {name: sources[name] for name in map(get_requirement_name, requirements)}


def _format_pyproject(
    file: RequirementsFile, locked_names: Container[str], uv_config: UvConfig, target: Target
) -> str:
    """Return the project's uv settings, limited to the nodes' Python and operating system."""
    root_settings = uv_config.project.root.get_table("tool", "uv")
    settings = {key: root_settings[key] for key in _DEPENDENCY_KEYS if key in root_settings}
    # uv applies sources only to the dependencies of a project.
    dependencies, settings["sources"] = _select_sourced_requirements(file, uv_config, locked_names)
    settings["index"] = uv_config.add_named_indexes(uv_config.project_settings.get("index", []))
    # The user's uv.toml may have other defaults for `uv pip`.
    settings["pip"] = dict.fromkeys(("generate-hashes", "no-deps", "no-strip-extras"), False)
    systems = {
        "darwin" if re.search("darwin|macos", name) else "linux" for name in target.platforms
    }
    settings["environments"] = [
        f"python_version == '{target.python_minor_version}' and sys_platform == '{system}'"
        for system in sorted(systems or {"linux"})
    ]
    settings["workspace"] = {"members": []}
    metadata = {"name": "rayjob-additions", "version": "0", "dependencies": dependencies}
    settings = {**uv_config.project_settings, **settings}
    return tomli_w.dumps({"project": metadata, "tool": {"uv": settings}})


def _enforce_hashes(pin: ExportedPin, lines: Sequence[str]) -> ExportedPin:
    """Return `pin` with only the files that `--hash` allows, which `uv pip compile` ignores."""
    pin_lines = (line for line in lines if _is_line_for(line, pin))
    hashes = {pair for line in pin_lines for pair in _HASH_OPTION.findall(line)}
    if not hashes and "--require-hashes" not in lines:
        return pin

    def is_allowed(file: DistributionFile | None) -> bool:
        return file is not None and not hashes.isdisjoint(file.hashes.items())

    if isinstance(pin, LocalSource) or not any(map(is_allowed, pin.files)):
        raise ConfigError(
            f"`packages`: no file of {pin.name} {pin.version or ''} matches a `--hash`",
            "list the sha256 hash of one, as `uv pip compile --generate-hashes` does",
        )
    wheels = tuple(filter(is_allowed, pin.wheels))
    return replace(pin, wheels=wheels, sdist=pin.sdist if is_allowed(pin.sdist) else None)


def _is_line_for(line: str, pin: ExportedPin) -> bool:
    """Return whether `line` has the name of `pin`, or is the path or URL of its archive."""
    archive = pin.archive if isinstance(pin, Pin) else None
    has_filename = archive is not None and archive.filename in unquote(line)
    return has_filename or get_requirement_name(line) == pin.name
