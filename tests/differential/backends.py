"""The build backend configurations that generated packages use."""

from dataclasses import dataclass
from pathlib import Path

from differential.layouts import MORE_BACKENDS, REWRITING_SETUP_PY
from support.projects import BACKENDS, Project

SOURCE_ROOTS = {"src": "src", "flat": ".", "other root": "python", "namespace": "src"}
"""The directory of the top-level package, by layout."""
CONFIGURATIONS = {}
"""Maps a name to a function that configures a `Package`, and to the layouts that it supports."""


@dataclass
class Package:
    """A generated project. Without a `configuration`, uv installs only its dependencies."""

    project: Project
    configuration: str | None = None
    layout: str = "flat"
    is_installed: bool = True
    is_editable: bool = True

    @property
    def name(self):
        return self.project.name

    @property
    def directory(self):
        return self.project.directory

    @property
    def source_root(self):
        return SOURCE_ROOTS[self.layout]

    @property
    def import_name(self):
        return f"space.{self.name}" if self.layout == "namespace" else self.name

    @property
    def import_path(self):
        """The path of the import package in a wheel."""
        return Path(*self.import_name.split("."))

    @property
    def module_directory(self):
        """The path of the import package, relative to `directory`."""
        if self.configuration == "setuptools package-dir":
            return Path(self.source_root, "renamed")
        return self.source_root / self.import_path

    def set_backend(self, backend, tool_name, table):
        self.project.data["build-system"] = (BACKENDS | MORE_BACKENDS)[backend]
        self.project.data["tool"].setdefault(tool_name, {}).update(table)


def register_configuration(name, layouts=tuple(SOURCE_ROOTS)):
    def register(configure):
        CONFIGURATIONS[name] = (configure, layouts)
        return configure

    return register


@register_configuration("uv_build")
def configure_uv_build(package):
    table = {"module-root": package.source_root, "module-name": package.import_name}
    package.set_backend("uv_build", "uv", {"build-backend": table})


@register_configuration("hatchling")
def configure_hatchling(package, options=None):
    top_level = Path(package.source_root, package.import_path.parts[0])
    wheel = {"packages": [str(top_level)], **(options or {})}
    package.set_backend("hatchling", "hatch", {"build": {"targets": {"wheel": wheel}}})


@register_configuration("setuptools")
def configure_setuptools(package, options=None):
    """In a flat layout, the editable wheel has an import hook instead of a path."""
    find = {"where": [package.source_root], "include": [f"{package.import_path.parts[0]}*"]}
    table = {"packages": {"find": find}, "package-data": {"*": ["data/*"]}}
    package.set_backend("setuptools", "setuptools", table | (options or {}))


@register_configuration("flit", ["src", "flat", "namespace"])
def configure_flit(package):
    package.set_backend("flit", "flit", {"module": {"name": package.import_name}})


@register_configuration("hatchling dev-mode-dirs")
def configure_hatchling_directories(package):
    configure_hatchling(package, {"dev-mode-dirs": [package.source_root, "plugins"]})
    package.project.write({f"plugins/{package.name}_extra.py": "VALUE = 'dev-mode-dirs'"})


@register_configuration("setuptools package-dir", ["flat", "other root"])
def configure_setuptools_renamed(package):
    directories = {package.name: str(package.module_directory)}
    packages = [package.name, f"{package.name}.sub"]
    configure_setuptools(package, {"packages": packages, "package-dir": directories})


@register_configuration("pdm")
def configure_pdm(package):
    table = {"package-dir": package.source_root, "includes": [str(package.module_directory)]}
    package.set_backend("pdm", "pdm", {"build": table})


@register_configuration("hatchling dev-mode-exact", ["src", "flat", "other root"])
def configure_hatchling_exact(package):
    configure_hatchling(package, {"dev-mode-exact": True})
    # The import hook needs it, and uv does not lock the requirements of an editable wheel.
    package.project.data["project"]["dependencies"].append("editables")


@register_configuration("setuptools py-modules", ["flat"])
def configure_setuptools_modules(package):
    configure_setuptools(package, {"py-modules": [f"{package.name}_extra"]})
    package.project.write({f"{package.name}_extra.py": "VALUE = 'py-modules'"})


@register_configuration("poetry")
def configure_poetry(package):
    include = {"include": package.import_path.parts[0], "from": package.source_root}
    package.set_backend("poetry", "poetry", {"packages": [include]})


@register_configuration("setuptools build_py")
def configure_setuptools_rewriting(package):
    configure_setuptools(package)
    package.project.write({"setup.py": REWRITING_SETUP_PY})
