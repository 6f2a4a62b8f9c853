"""The project layouts under test. Each creates a project, and describes how to probe it."""

import io
import tarfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from support.projects import BACKENDS, Project, create_wheel

PROBE = Path(__file__).with_name("probe.py").read_text()
LAYOUTS = {}
QUICK_LAYOUTS = {"uv_build-src", "workspace", "path_sources", "script_in_a_subdirectory"}
MORE_BACKENDS = {
    "pdm": {"requires": ["pdm-backend"], "build-backend": "pdm.backend"},
    "poetry": {"requires": ["poetry-core>=2"], "build-backend": "poetry.core.masonry.api"},
}


@dataclass
class Layout:
    project: Project
    modules: list
    command: list = field(default_factory=lambda: ["python", "probe.py"])
    flags: list = field(default_factory=list)
    """For `uv run`, on both sides."""
    start_directory: str = ""
    uv_only_flags: list = field(default_factory=list)
    excluded_patterns: list = field(default_factory=list)
    """Patterns for this layout's files that the bundle excludes."""


def register_layout(create):
    LAYOUTS[create.__name__] = create
    return create


def create_package(directory, backend="uv_build", flat=False, files=None, **options):
    """Create a package with a module, a data file, a console script and a path relative to itself."""
    name = options.get("name") or directory.name
    module_directory = name if flat else f"src/{name}"
    default_files = {
        f"{module_directory}/__init__.py": f"VALUE = {directory.name!r}\ndef main(): print(VALUE)\n",
        f"{module_directory}/paths.py": "from pathlib import Path\n"
        f"VALUE = [*map(Path.read_text, Path(__file__).parents[{2 - flat}].glob('assets/*'))]\n",
        f"{module_directory}/conf/model.yaml": "layers: 2\n",
        "assets/words.txt": f"words of {name}",
    }
    project = Project(directory, files=default_files | (files or {}), **options)
    project.data["build-system"] = {**(BACKENDS | MORE_BACKENDS)[backend]}
    project.data["project"]["scripts"] = {f"{name}-tool": f"{name}:main"}
    if flat and backend == "uv_build":
        project.data["tool"]["uv"]["build-backend"] = {"module-root": ""}
    if flat and backend == "setuptools":
        project.data["tool"]["setuptools"] = {"packages": [name]}
    return project.save()


def create_dependent_app(directory, sources, uv=None, **options):
    return Project(
        directory / "app", deps=sources, uv={"sources": sources, **(uv or {})}, **options
    )


def create_standalone_layout(backend, flat, directory, index):
    return Layout(create_package(directory / "app", backend, flat), ["app", "app.paths"])


def create_sibling_layout(backend, flat, directory, index):
    Project(directory / "root", uv={"workspace": {"members": ["m/*"]}})
    create_package(directory / "root/m/lib", backend, flat, files={"notebooks/a.ipynb": "{}"})
    return Layout(
        create_dependent_app(directory / "root/m", {"lib": {"workspace": True}}),
        ["lib", "lib.paths"],
    )


for backend in [*BACKENDS, *MORE_BACKENDS]:
    for style in ("src", "flat"):
        LAYOUTS[f"{backend}-{style}"] = partial(create_standalone_layout, backend, style == "flat")
        LAYOUTS[f"{backend}-{style}-sibling"] = partial(
            create_sibling_layout, backend, style == "flat"
        )


@register_layout
def no_package(directory, index):
    files = {"tools/x.py": "VALUE = 1", "run.sh": "#!/bin/sh", "café menu.txt": "soup"}
    app = Project(directory / "app", deps=["six"], files=files)
    (app / "run.sh").chmod(0o755)
    (app / "link.sh").symlink_to("run.sh")
    return Layout(app, ["six", "tools.x"])


@register_layout
def workspace(directory, index):
    sources = {name: {"workspace": True} for name in ("root", "lib", "virtual")}
    create_package(directory / "root", uv={"workspace": {"members": ["m/*"]}, "sources": sources})
    create_package(directory / "root/m/lib", deps=["root"])
    create_package(directory / "root/m/unused")
    Project(directory / "root/m/virtual", deps=["six"], uv={"package": False})
    app = create_package(directory / "root/m/app", deps=["lib", "virtual"])
    return Layout(app, ["app.paths", "lib.paths", "root.paths", "six", "unused"])


@register_layout
def workspace_root(directory, index):
    uv = {"workspace": {"members": ["m/*"]}, "sources": {"lib": {"workspace": True}}}
    create_package(directory / "app/m/lib")
    return Layout(
        create_package(directory / "app", deps=["lib"], uv=uv), ["app", "lib", "lib.paths"]
    )


@register_layout
def path_sources(directory, index):
    sources = {
        "live": {"path": "../live", "editable": True},
        "fixed": {"path": "../fixed"},
        "inner": {"path": "libs/inner", "editable": True},
        "packed": {
            "path": str(
                create_wheel(directory / "app/wheels", "packed").relative_to(directory / "app")
            )
        },
    }
    for path in ("live", "fixed", "app/libs/inner"):
        create_package(directory / path)
    return Layout(
        create_dependent_app(directory, sources),
        [*sources, "live.paths", "fixed.paths", "inner.paths"],
    )


@register_layout
def member_that_is_not_editable(directory, index):
    Project(directory / "root", uv={"workspace": {"members": ["m/*"]}})
    create_package(directory / "root/m/lib")
    sources = {"lib": {"workspace": True, "editable": False}}
    return Layout(create_dependent_app(directory / "root/m", sources), ["lib", "lib.paths"])


@register_layout
def with_editable(directory, index):
    create_package(directory / "lib")
    app = create_package(directory / "app")
    return Layout(
        app,
        ["lib", "lib.paths"],
        flags=["--with-editable=../lib"],
        excluded_patterns=["distributions .*", "python .*"],
    )


@register_layout
def no_editable(directory, index):
    return Layout(
        create_package(directory / "app"),
        ["app", "app.paths"],
        flags=["--no-editable"],
    )


@register_layout
def git_sources(directory, index):
    remote = create_package(directory / "far", "hatchling")
    for name in ("one", "two"):
        create_package(remote / f"libs/{name}")
    source = {"git": remote.directory.as_uri(), "rev": remote.commit()}
    remote.write({"src/far/__init__.py": "VALUE = 'too new'"}).commit()
    sources = {"far": source, **{x: source | {"subdirectory": f"libs/{x}"} for x in ("one", "two")}}
    return Layout(create_dependent_app(directory, sources), [*sources])


@register_layout
def git_sources_built_on_the_node(directory, index):
    layout = git_sources(directory, index)
    layout.project.update_settings(build_on_node=["one", "two"])
    return layout


@register_layout
def urls_and_indexes(directory, index):
    create_wheel(directory / "flat", "listed")
    index.add_wheel("six", "0.1")
    sources = {
        "direct": {"url": f"{index.url}/files/{index.add_wheel('direct').name}"},
        "six": {"index": "test"},
        "listed": {"index": "flat"},
    }
    indexes = index.get_uv_settings(explicit=True)["index"]
    indexes += [{"name": "flat", "url": "../flat", "format": "flat", "explicit": True}]
    return Layout(create_dependent_app(directory, sources, {"index": indexes}), [*sources])


@register_layout
def source_archives(directory, index):
    for name, out in (("served", index.directory), ("local", directory)):
        project = create_package(directory / "sources" / name, "hatchling")
        with tarfile.open(out / f"{name}-1.0.tar.gz", "w:gz") as archive:
            archive.add(project.directory, f"{name}-1.0")
            info = tarfile.TarInfo(f"{name}-1.0/PKG-INFO")
            text = f"Metadata-Version: 2.2\nName: {name}\nVersion: 1.0\n".encode()
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text))
    sources = {
        "served": {"url": f"{index.url}/files/served-1.0.tar.gz"},
        "local": {"path": "../local-1.0.tar.gz"},
    }
    return Layout(create_dependent_app(directory, sources), [*sources])


@register_layout
def markers(directory, index):
    for name, version in (("dep", "1.0"), ("dep", "2.0"), ("winonly", "1.0")):
        index.add_wheel(name, version)
    create_package(directory / "never")
    deps = ["dep==1; python_version < '3.11'", "dep==2; python_version >= '3.11'"]
    deps += [f"{name}; sys_platform == 'win32'" for name in ("winonly", "never")]
    uv = index.get_uv_settings() | {"sources": {"never": {"path": "../never", "editable": True}}}
    return Layout(Project(directory / "app", deps=deps, uv=uv), ["dep", "winonly", "never"])


def create_app_with_marker_sources(directory, first, second):
    first["marker"], second["marker"] = "sys_platform == 'win32'", "sys_platform != 'win32'"
    return create_dependent_app(directory, {"lib": [first, second]})


@register_layout
def one_version_from_two_directories(directory, index):
    for path in ("a", "b"):
        create_package(directory / path, name="lib")
    sources = ({"path": f"../{path}", "editable": True} for path in "ab")
    return Layout(create_app_with_marker_sources(directory, *sources), ["lib"])


@register_layout
def one_version_from_two_wheels(directory, index):
    wheels = (create_wheel(directory / x, "lib", files={"lib.py": f"VALUE = {x!r}"}) for x in "ab")
    sources = ({"path": f"../{wheel.relative_to(directory)}"} for wheel in wheels)
    return Layout(create_app_with_marker_sources(directory, *sources), ["lib"])


@register_layout
def conflicting_extras_and_groups(directory, index):
    for name, version in (("dep", "1.0"), ("dep", "2.0"), ("lint", "1.0"), ("debug", "1.0")):
        index.add_wheel(name, version)
    uv = index.get_uv_settings() | {"conflicts": [[{"extra": "old"}, {"extra": "new"}]]}
    app = Project(directory / "app", uv=uv)
    app.data["project"]["optional-dependencies"] = {"old": ["dep==1"], "new": ["dep==2"]}
    app.data["dependency-groups"] = {"checks": ["lint"], "dev": ["debug"]}
    return Layout(app.save(), ["dep", "lint", "debug"], flags=["--extra=old", "--group=checks"])


@register_layout
def overrides(directory, index):
    index.add_wheel("top", requires=["dep<2"])
    for version in ("1.0", "2.0"):
        index.add_wheel("dep", version)
    uv = index.get_uv_settings() | {"override-dependencies": ["dep==2"]}
    return Layout(Project(directory / "app", deps=["top"], uv=uv), ["top", "dep"])


@register_layout
def namespace_package(directory, index):
    index.add_wheel("c", files={"space/c.py": "VALUE = 'c'"})
    for name in "ab":
        files = {f"src/space/{name}/__init__.py": f"VALUE = {name!r}"}
        uv = {"build-backend": {"module-name": f"space.{name}"}}
        Project(directory / name, backend="uv_build", files=files, uv=uv)
    sources = {name: {"path": f"../{name}", "editable": True} for name in "ab"}
    app = create_dependent_app(
        directory, sources | {"c": {"index": "test"}}, index.get_uv_settings(explicit=True)
    )
    return Layout(app, ["space", "space.a", "space.b", "space.c"])


@register_layout
def single_modules(directory, index):
    lib = Project(
        directory / "lib", files={"lib.py": "import aid\nVALUE = 1", "aid.py": "VALUE = 2"}
    )
    lib.data["build-system"] = BACKENDS["setuptools"]
    lib.data["tool"]["setuptools"] = {"py-modules": ["lib", "aid"]}
    lib.save()
    return Layout(
        create_dependent_app(directory, {"lib": {"path": "../lib", "editable": True}}),
        ["lib", "aid"],
    )


@register_layout
def renamed_package_directory(directory, index):
    app = Project(directory / "app", files={"lib/__init__.py": "VALUE = 1", "lib/a.yaml": ""})
    app.data["build-system"] = BACKENDS["setuptools"]
    app.data["tool"]["setuptools"] = {"packages": ["app"], "package-dir": {"app": "lib"}}
    return Layout(app.save(), ["app"])


@register_layout
def only_setup_py(directory, index):
    setup = "from setuptools import setup\nsetup(name='lib', version='1', packages=['lib'])"
    lib = Project(directory / "lib", files={"setup.py": setup, "lib/__init__.py": "VALUE = 1"})
    (lib / "pyproject.toml").unlink()
    return Layout(
        create_dependent_app(directory, {"lib": {"path": "../lib", "editable": True}}), ["lib"]
    )


@register_layout
def version_file_from_git(directory, index):
    app = create_package(directory / "app", "hatchling", files={".gitignore": "_version.py"})
    del app.data["project"]["version"]
    app.data["project"]["dynamic"] = ["version"]
    app.data["build-system"]["requires"] = ["hatchling", "hatch-vcs"]
    hooks = {"vcs": {"version-file": "src/app/_version.py"}}
    app.data["tool"]["hatch"] = {"version": {"source": "vcs"}, "build": {"hooks": hooks}}
    app.save().commit()
    app.run_git("tag", "v2.0")
    return Layout(app, ["app", "app._version"])


@register_layout
def force_included_files(directory, index):
    files = {"etc/a.cfg": "a", "vocab/b.txt": "b", "hook.pth": "import os; os.environ['PTH'] = '1'"}
    app = create_package(directory / "app", "hatchling", files=files)
    wheel = {
        "force-include": {"vocab": "vocab", "hook.pth": "hook.pth"},
        "shared-data": {"etc": "etc/app"},
    }
    app.data["tool"]["hatch"] = {"build": {"targets": {"wheel": wheel}}}
    return Layout(app.save(), ["app"])


EXTENSION = """#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast"};
PyMODINIT_FUNC PyInit_fast(void) {
    PyObject *result = PyModule_Create(&module);
    PyModule_AddIntConstant(result, "VALUE", 42);
    return result;
}
"""


def create_compiled_package(directory, flat=False):
    name = directory.name
    project = create_package(
        directory, "setuptools", flat, files={"fast.c": EXTENSION, ".gitignore": "*.so"}
    )
    modules = [{"name": f"{name}.fast", "sources": ["fast.c"]}]
    project.data["tool"].setdefault("setuptools", {})["ext-modules"] = modules
    return project.save()


@register_layout
def compiled_project(directory, index):
    return Layout(create_compiled_package(directory / "app"), ["app", "app.fast", "app.paths"])


@register_layout
def compiled_dependency(directory, index):
    create_compiled_package(directory / "lib")
    return Layout(create_dependent_app(directory, {"lib": {"path": "../lib"}}), ["lib", "lib.fast"])


@register_layout
def compiled_flat_project(directory, index):
    app = create_compiled_package(directory / "app", flat=True)
    return Layout(app, ["app", "app.fast", "app.paths"])


@register_layout
def worktree_in_the_project(directory, index):
    app = create_package(directory / "app")
    app.commit()
    app.run_git("worktree", "add", ".worktrees/feature")
    return Layout(app, ["app", "app.paths"])


@register_layout
def dev_mode_dirs(directory, index):
    app = create_package(directory / "app", "hatchling", files={"plugins/extra.py": "VALUE = 1"})
    app.data["tool"]["hatch"] = {"build": {"dev-mode-dirs": ["src", "plugins"]}}
    return Layout(app.save(), ["app", "extra"])


@register_layout
def sibling_with_unpackaged_modules(directory, index):
    Project(directory / "root", uv={"workspace": {"members": ["m/*"]}})
    files = {"config.py": "VALUE = 'aid'", "unpackaged.py": "VALUE = 1"}
    create_package(directory / "root/m/aid", "setuptools", flat=True, files=files)
    app = create_package(
        directory / "root/m/app",
        files={"src/config.py": "VALUE = 'app'"},
        deps=["aid"],
        uv={"sources": {"aid": {"workspace": True}}},
    )
    return Layout(app, ["aid", "config", "unpackaged"])


REWRITING_SETUP_PY = """\
from pathlib import Path
from setuptools import setup
from setuptools.command.build_py import build_py

class RewritingBuildPy(build_py):
    def run(self):
        super().run()
        for path in Path(self.build_lib).rglob("core.py"):
            path.write_text("VALUE = 'rewritten by build_py'")

setup(cmdclass={"build_py": RewritingBuildPy})
"""


@register_layout
def file_that_build_py_rewrites(directory, index):
    files = {"setup.py": REWRITING_SETUP_PY, "src/app/core.py": "VALUE = 'source'"}
    return Layout(create_package(directory / "app", "setuptools", files=files), ["app.core"])


@register_layout
def strict_editable_mode(directory, index):
    """setuptools creates a tree of links in build/, and puts that on `sys.path`."""
    uv = {"config-settings": {"editable_mode": "strict"}}
    app = create_package(directory / "app", "setuptools", files={".gitignore": "build/"}, uv=uv)
    app.commit()
    return Layout(app, ["app", "app.paths"])


@register_layout
def pdm_import_hook(directory, index):
    app = create_package(directory / "app", "pdm", deps=["editables"])
    app.data["tool"]["pdm"] = {"build": {"editable-backend": "editables"}}
    return Layout(app.save(), ["app", "app.paths"])


@register_layout
def ignored_top_level_package(directory, index):
    files = {".gitignore": "generated/", "src/generated/__init__.py": "VALUE = 1"}
    app = create_package(directory / "app", "setuptools", files=files)
    app.commit()
    return Layout(app, ["app", "generated"])


@register_layout
def dependency_in_an_ignored_directory(directory, index):
    sources = {"lib": {"path": "external/lib", "editable": True}}
    app = create_dependent_app(directory, sources, files={".gitignore": "/external/"})
    create_package(app / "external/lib")
    app.commit()
    return Layout(app, ["lib", "lib.paths"])


@register_layout
def import_hooks_with_unusual_paths(directory, index):
    """One path is a prefix of the other, and needs escapes in a string literal."""
    paths = {"one": 'it\'s \\ "lib"', "two": 'it\'s \\ "lib"2'}
    for name, path in paths.items():
        create_package(directory / path, "setuptools", flat=True, name=name)
    sources = {name: {"path": f"../{path}", "editable": True} for name, path in paths.items()}
    return Layout(create_dependent_app(directory, sources), [*sources])


def create_linked_source_layout(path, target, directory, index):
    app = create_package(directory / "app")
    (app / path).rename(app / "real")
    (app / path).symlink_to(target)
    return Layout(app, ["app", "app.paths"])


LAYOUTS["src_is_a_link"] = partial(create_linked_source_layout, "src", "real")
LAYOUTS["package_is_a_link"] = partial(create_linked_source_layout, "src/app", "../real")


@register_layout
def dependency_is_a_link(directory, index):
    create_package(directory / "elsewhere/lib")
    app = create_dependent_app(directory, {"lib": {"path": "libs/lib", "editable": True}})
    (app / "libs").mkdir()
    (app / "libs/lib").symlink_to("../../elsewhere/lib")
    return Layout(app, ["lib", "lib.paths"])


@register_layout
def member_is_a_link(directory, index):
    root = Project(directory / "root", uv={"workspace": {"members": ["m/*"]}})
    create_package(root / "real/lib")
    app = create_dependent_app(root / "m", {"lib": {"workspace": True}})
    (root / "m/lib").symlink_to("../real/lib")
    return Layout(app, ["lib", "lib.paths"])


@register_layout
def console_script_with_a_shadowing_module(directory, index):
    files = {"six.py": "VALUE = 'impostor'", "src/app/probe.py": PROBE}
    app = create_package(directory / "app", deps=["six"], files=files)
    app.data["project"]["scripts"]["look"] = "app.probe:main"
    return Layout(app.save(), ["six", "app"], command=["look"])


@register_layout
def module_as_the_command(directory, index):
    app = create_package(directory / "app", "hatchling", flat=True, files={"app/probe.py": PROBE})
    return Layout(app, ["app", "app.paths"], command=["python", "-m", "app.probe"])


@register_layout
def script_in_a_subdirectory(directory, index):
    files = {
        "examples/x/probe.py": PROBE,
        "examples/x/near.py": "VALUE = 1",
        "near.py": "VALUE = 2",
    }
    return Layout(
        create_package(directory / "app", files=files),
        ["near", "app"],
        start_directory="examples/x",
    )


@register_layout
def env_files(directory, index):
    files = {"a.env": 'HOST=db\nURL=pg://$HOST/x\nKEPT="a\\$b"\nWHO=a', "b.env": "WHO='b c' # Who"}
    flags = ["--env-file=../a.env", "--env-file=../b.env"]
    for name, text in files.items():
        (directory / name).write_text(text)
    return Layout(Project(directory / "app"), [], flags=flags)


def create_script_layout(locked, directory, index):
    """Create a script inside a project that pins another version and sets the index."""
    for version in ("1.0", "2.0"):
        index.add_wheel("dep", version)
    header = """\
# /// script
# dependencies = ["dep>1", "lib"]
# tool.uv.sources.lib = { path = "../lib", editable = true }
# ///
"""
    files = {
        "tools/job.py": f"{header}import near\n{PROBE}",
        "tools/near.py": "from kit import VALUE",
        "tools/kit/__init__.py": "VALUE = 1",
        "tools/kit/data.txt": "data",
    }
    app = Project(directory / "app", deps=["dep<2"], uv=index.get_uv_settings(), files=files)
    create_package(app / "lib")
    if locked:
        app.run_uv("lock", "--script", "tools/job.py")
    index.add_wheel("dep", "3.0")
    excluded = [r"cwd (probe\.py|pyproject\.toml|uv\.lock)"]
    return Layout(
        app, ["dep", "near", "kit", "lib.paths"], ["tools/job.py"], excluded_patterns=excluded
    )


LAYOUTS["script_with_a_header"] = partial(create_script_layout, False)
LAYOUTS["script_with_a_lock"] = partial(create_script_layout, True)
