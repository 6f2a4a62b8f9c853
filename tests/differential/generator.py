"""Generates a checkout from a seed: projects, links, ignore rules and decoy directories."""

import os
import random
import shutil
from itertools import cycle, islice
from pathlib import Path

from differential.backends import CONFIGURATIONS, Package
from differential.layouts import PROBE, Layout
from support.projects import Project, run_command

_WORKSPACE_KINDS = ("virtual root", "none", "root package", "member of a root package")
_REPOSITORY_KINDS = ("workspace", "checkout", "none")
_COMMAND_KINDS = ("script", "link to a script", "console script", "module", "subdirectory")
_FEATURE_PROBABILITY = 0.3
_SUBMODULE_NAMES = (
    "core",
    "paths",
    "sub",
    "sub.deep",
    "alias",
    "linked",
    "local",
    "untracked",
    "scratch",
)
_TOP_LEVEL_NAMES = ("config", "tests", "space")
_UNUSUAL_NAMES = (
    "a b.txt",
    "café/日本語.txt",
    "re\u0301sume\u0301",
    "a[1]*",
    'it\'s "x"',
    "-rf",
    "#1",
)


class GeneratedCheckout:
    """The checkout for `seed`, created in `directory`.

    The workspace, repository, command and backends cycle with `seed`, so that a few consecutive
    seeds cover all of them. Everything else is random.
    """

    def __init__(self, seed, directory, configurations=tuple(CONFIGURATIONS)):
        self._rng = random.Random(seed)
        self._configurations = islice(cycle(configurations), seed * 3, None)
        self._workspace_kind = _WORKSPACE_KINDS[seed % len(_WORKSPACE_KINDS)]
        self._repository_kind = _REPOSITORY_KINDS[seed % len(_REPOSITORY_KINDS)]
        self._command_kind = _COMMAND_KINDS[seed % len(_COMMAND_KINDS)]
        self._start_directory = ""
        self._features = {}
        self._forced_paths = []
        self._submodule_directories = []

        self.directory = directory
        self.packages = []
        self._create_projects()
        self._create_command()
        self._apply_features("add_")
        for package in self.packages:
            package.project.save()
        self._create_repository()
        self._apply_features("change_")
        self.app.project.lock()

    @property
    def tree_root(self):
        """The deepest directory that contains the workspace and every installed package."""
        directories = [package.directory for package in self.packages if package.is_installed]
        return Path(os.path.commonpath([self.root.directory, *directories]))

    @property
    def layout(self):
        modules = [*_TOP_LEVEL_NAMES]
        for package in self.packages:
            modules += [package.import_name, f"{package.name}_extra", f"{package.name}_unpackaged"]
            modules += [f"{package.import_name}.{name}" for name in _SUBMODULE_NAMES]
        depth = len((self.app.project / self._start_directory).relative_to(self.tree_root).parts)
        command = [*self._command, f"--levels-up={depth}"]
        return Layout(self.app.project, modules, command, start_directory=self._start_directory)

    def describe(self):
        lines = [
            f"checkout: {self.directory}",
            f"workspace: {self._workspace_kind}; repository: {self._repository_kind}",
            f"command: {' '.join(self._command)}, in app's ./{self._start_directory}",
        ]
        for package in self.packages:
            mode = "editable" if package.is_editable else "not editable"
            lines += [
                f"{package.name} in {package.directory.relative_to(self.directory)}/",
                f"  {package.configuration or 'not a package'}, {package.layout} layout, "
                f"{mode if package.is_installed else 'unused'}",
                f"  exclude: {package.project.data['tool']['rayjob'].get('exclude', [])}",
                f"  features: {', '.join(self._features.get(package.name, []))}",
            ]
        return "\n".join(lines)

    # Projects

    def _create_projects(self):
        root_directory = self._choose_directory(self.directory, "repo")
        if self._workspace_kind in ("none", "root package"):
            self.root = self.app = self._create_package("app", root_directory)
        else:
            is_package = self._workspace_kind != "virtual root"
            self.root = self._create_package("root", root_directory, is_package)
            self.app = self._create_member("app")
            self.root.is_installed = is_package and self._rng.random() < 0.5
            if self.root.is_installed:
                self._add_dependency(self.app, self.root, {"workspace": True})

        if self._workspace_kind != "none":
            self.root.project.data["tool"]["uv"]["workspace"] = {"members": ["packages/*"]}
            sibling = self._create_member("sibling")
            sibling.is_editable = self._rng.random() < 0.8
            source = {"workspace": True, "editable": sibling.is_editable}
            self._add_dependency(self.app, sibling, source)
            if self._rng.random() < 0.7:
                self._create_member("unused").is_installed = False
        path_count = 2 if self._workspace_kind == "none" else self._rng.randrange(2)
        for name in ("first", "second")[:path_count]:
            self._create_path_dependency(name)
        self._write_files(self.directory, "outside.txt")
        self._write_files(self.root.directory, "conf/base.yaml", "conf/env/prod.yaml")

    def _create_member(self, name):
        directory = self._choose_directory(self.root.directory / "packages", name)
        return self._create_package(name, directory)

    def _create_path_dependency(self, name):
        parent = self._rng.choice([self.directory, self.app.directory / "libs", self.app.directory])
        package = self._create_package(name, self._choose_directory(parent, name))
        package.is_editable = self._rng.random() < 0.6
        path = os.path.relpath(package.directory, self.app.directory)
        self._add_dependency(self.app, package, {"path": path, "editable": package.is_editable})

    def _create_package(self, name, directory, has_backend=True):
        package = Package(Project(directory, name))
        self.packages.append(package)
        self._write_files(directory, "assets/words.txt", "data/rows.csv", "tests/test_a.py")
        if not has_backend:
            return package

        package.configuration = "uv_build" if name == "unused" else next(self._configurations)
        configure, layouts = CONFIGURATIONS[package.configuration]
        package.layout = self._rng.choice(layouts)
        configure(package)
        module_names = ("__init__.py", "core.py", "sub/__init__.py", "sub/deep.py")
        self._write_module_files(package, *module_names, "data/table.csv")
        depth = len(package.module_directory.parts)
        source = (
            "from pathlib import Path\n"
            f"directory = Path(__file__).resolve().parents[{depth}]\n"
            "VALUE = sorted(path.name for path in directory.glob('assets/*'))\n"
        )
        package.project.write({package.module_directory / "paths.py": source})
        return package

    def _choose_directory(self, parent, name):
        return parent / self._rng.choice([name, name, f"{name}-dir", f"my {name}", f"{name}-é日"])

    def _add_dependency(self, dependent, package, source):
        data = dependent.project.data
        data["project"]["dependencies"].append(package.name)
        data["tool"]["uv"].setdefault("sources", {})[package.name] = source

    def _create_command(self):
        project = self.app.project
        if self._command_kind == "script":
            project.write({"probe.py": PROBE})
            self._command = ["python", "probe.py"]
        elif self._command_kind == "link to a script":
            project.write({"exp/v2/train.py": PROBE})
            self._write_files(project.directory, "config.py", "exp/v2/config.py")
            self._create_link(project / "train.py", project / "exp/v2/train.py")
            self._command = ["python", "train.py"]
        elif self._command_kind == "subdirectory":
            project.write({"scripts/probe.py": PROBE})
            self._start_directory = "scripts"
            self._command = ["python", "probe.py"]
        elif self._command_kind == "module":
            project.write({self.app.module_directory / "probe.py": PROBE})
            self._command = ["python", "-m", f"{self.app.import_name}.probe"]
        else:
            project.write({self.app.module_directory / "probe.py": PROBE})
            project.data["project"]["scripts"] = {"probe": f"{self.app.import_name}.probe:main"}
            self._command = ["probe"]

    def _create_repository(self):
        directories = {"workspace": self.root.directory, "checkout": self.directory}
        self._repository = directories.get(self._repository_kind)
        if self._repository:
            self._commit_repository(self._repository)

    def _commit_repository(self, repository):
        """Commit the directory `repository`, after the submodules in it."""
        _run_git(repository, "init")
        nested = [path for path in self._submodule_directories if repository in path.parents]
        submodules = [path for path in nested if set(path.parents).isdisjoint(nested)]
        for submodule in submodules:
            self._commit_repository(submodule)
            path = submodule.relative_to(repository)
            _run_git(repository, "submodule", "add", f"./{path}", path)
            _run_git(repository, "submodule", "absorbgitdirs")
        for path in self._forced_paths:
            if repository in path.parents and set(path.parents).isdisjoint(submodules):
                _run_git(repository, "add", "--force", path)
        _run_git(repository, "add", "--all")
        _run_git(repository, "commit", "--message=Generated")

    def _apply_features(self, prefix):
        """Call a random subset of the methods whose names start with `prefix` for each project."""
        for package in self.packages:
            for name in dir(type(self)):
                is_selected = name.startswith(prefix) and self._rng.random() < _FEATURE_PROBABILITY
                if is_selected and (package.configuration or "package" not in name):
                    getattr(self, name)(package)
                    self._features.setdefault(package.name, []).append(name)

    # Features that precede the commit. Those with "package" in their names need an import package.

    def add_file_links(self, package):
        """Add a link, a link to that link, and a link with an absolute target."""
        directory = package.directory
        self._create_link(directory / "links/words.txt", directory / "assets/words.txt")
        self._create_link(directory / "chained.txt", directory / "links/words.txt")
        (directory / "links/absolute.txt").symlink_to(directory / "assets/words.txt")

    def add_directory_links(self, package):
        """Add a link to a directory, a link through that link, and a link to a parent."""
        directory = package.directory
        self._write_files(directory, "versions/v2/model.txt")
        self._create_link(directory / "latest", directory / "versions/v2")
        self._create_link(directory / "model.txt", directory / "latest/model.txt")
        self._create_link(directory / "versions/v2/all", directory / "versions")

    def add_dangling_link(self, package):
        self._create_link(package.directory / "last.txt", package.directory / "runs/last.txt")

    def add_links_across_projects(self, package):
        other = self._rng.choice(self.packages)
        self._create_link(package.directory / "shared", other.directory / "assets")
        self._create_link(package.directory / "base.yaml", self.root.directory / "conf/base.yaml")

    def add_package_links(self, package):
        directory = package.directory / package.module_directory
        self._create_link(directory / "alias.py", directory / "core.py")
        # Poetry cannot build a wheel with a link to a file outside the source root.
        if package.configuration != "poetry":
            self._create_link(directory / "words.txt", package.directory / "assets/words.txt")

    def add_linked_subpackage(self, package):
        """uv_build and Poetry cannot put it in a wheel, so this skips a package that needs one."""
        has_ignored_files = "add_ignored_package_files" in self._features.get(package.name, [])
        if package.is_editable and not has_ignored_files:
            self._write_files(package.directory, "common/__init__.py")
            path = package.directory / package.module_directory / "linked"
            self._create_link(path, package.directory / "common")

    def add_ignore_rules(self, package):
        """Add negated and anchored patterns, and a nested .gitignore that overrides them."""
        directory = package.directory
        _append_lines(directory / ".gitignore", "*.log", "!keep.log", "/output/", "/caché *")
        _append_lines(directory / "notes/.gitignore", "!*.log", "draft*")
        self._write_files(directory, "run.log", "keep.log", "output/a.txt", "caché 1/a.txt")
        self._write_files(directory, "notes/a.log", "notes/draft.txt", "notes/output/a.txt")
        self._create_link(directory / "link.log", directory / "keep.log")

    def add_placeholder_directory(self, package):
        _append_lines(package.directory / "results/.gitignore", "*", "!.gitignore")
        self._write_files(package.directory, "results/old/metrics.json")

    def add_force_added_file(self, package):
        _append_lines(package.directory / ".gitignore", "/fixtures/")
        self._write_files(package.directory, "fixtures/forced.txt", "fixtures/ignored.txt")
        self._forced_paths.append(package.directory / "fixtures/forced.txt")

    def add_ignored_package_files(self, package):
        _append_lines(package.directory / ".gitignore", "local.py", "*.local.yaml")
        self._write_module_files(package, "local.py", "settings.local.yaml")

    def add_tracked_build_directories(self, package):
        self._write_files(package.directory, "build/Dockerfile", "dist/app.js", ".cache/vocab.txt")

    def add_exclude_setting(self, package):
        """Exclude names that other projects also have."""
        patterns = ["*.ckpt", "scratch.py"] if package is self.root else ["data/", "/tests"]
        package.project.update_settings(exclude=patterns)
        for other in self.packages:
            self._write_files(other.directory, "model.ckpt")
            if other.configuration:
                self._write_module_files(other, "scratch.py")

    def add_file_modes(self, package):
        for mode in (0o755, 0o700, 0o600, 0o444):
            self._write_files(package.directory, f"bin/{mode:o}.sh")
            (package.directory / f"bin/{mode:o}.sh").chmod(mode)

    def add_executable_package_file(self, package):
        self._write_module_files(package, "data/run.sh")
        (package.directory / package.module_directory / "data/run.sh").chmod(0o755)

    def add_empty_directories(self, package):
        for name in ("empty", "assets/nested/empty"):
            (package.directory / name).mkdir(parents=True)

    def add_unusual_names(self, package):
        self._write_files(package.directory / "assets", *_UNUSUAL_NAMES)

    def add_submodule(self, package):
        """The parent's ignore rules do not apply in a submodule."""
        directory = package.directory / "vendor/module"
        _append_lines(package.directory / ".gitignore", "*.out")
        _append_lines(directory / ".gitignore", "*.o")
        self._write_files(directory, "source.txt", "expected.out", "source.o")
        self._submodule_directories.append(directory)

    def add_own_repository(self, package):
        """Make the project a submodule."""
        self._submodule_directories.append(package.directory)

    def add_top_level_modules(self, package):
        self._write_files(package.directory, "config.py", f"{package.name}_unpackaged.py")

    def add_package_copies(self, package):
        """Add identical copies, at paths that sort before and after the original."""
        source = package.directory / package.module_directory
        for parent in self._rng.sample(["_backup", "build/lib", "old/src", "zz copy"], 2):
            shutil.copytree(source, package.directory / parent / package.import_path)

    # Features that follow the commit

    def change_working_tree(self, package):
        self._write_files(package.directory, "untracked.txt", "new directory/untracked.txt")
        (package.directory / "tests/test_a.py").rename(package.directory / "tests/test_b.py")

    def change_package_modules(self, package):
        self._write_module_files(package, "untracked.py")
        package.project.write({package.module_directory / "core.py": "VALUE = 'not committed'"})

    def change_info_exclude(self, package):
        self._write_files(package.directory, "personal.txt", "new notes/personal.txt")
        self._write_files(package.directory, "new notes/shared.txt")
        if self._repository:
            _append_lines(self._repository / ".git/info/exclude", "personal.txt")

    def change_worktrees(self, package):
        if self._repository and package.directory.is_relative_to(self._repository):
            _run_git(
                self._repository, "worktree", "add", "--detach", package.project / ".worktrees/a"
            )
            if self._rng.random() < 0.3:
                _append_lines(package.directory / ".gitignore", ".worktrees/")

    # Files

    def _write_files(self, directory, *names):
        """Write files whose content is their path, as a Python module."""
        for name in names:
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"VALUE = {str(path.relative_to(self.directory))!a}\n")

    def _write_module_files(self, package, *names):
        self._write_files(package.directory / package.module_directory, *names)

    def _create_link(self, path, target):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))


def _append_lines(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def _run_git(directory, *arguments):
    run_command("git", *arguments, cwd=directory)
