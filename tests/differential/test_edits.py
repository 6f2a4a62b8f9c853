"""No cache is stale: after each edit to a generated project, the job sees what `uv run` sees."""

import os
import random
from pprint import pformat

import pytest
from differential.comparison import find_differences
from differential.layouts import Layout, create_package
from support.projects import Project

from rayjob import cache


class GeneratedProject:
    """A workspace member with a sibling, two path dependencies and one from an index."""

    def __init__(self, seed, directory, index):
        self.rng = rng = random.Random(seed)
        for version in ("1.0", "2.0"):
            index.add_wheel("dep", version)
        self.root = Project(
            directory / "root", uv={"workspace": {"members": ["m/*"]}, **index.get_uv_settings()}
        )
        sources = {
            "lib": {"workspace": True},
            "live": {"path": "../../../live", "editable": True},
            "fixed": {"path": "../../../fixed"},
        }
        paths = {"app": "root/m/app", "lib": "root/m/lib", "live": "live", "fixed": "fixed"}
        self.packages, self.module_directories = {}, {}
        for name, path in paths.items():
            flat = rng.random() < 0.5
            backend = rng.choice(["uv_build", "hatchling", "hatchling", "flit"])
            self.packages[name] = package = create_package(directory / path, backend, flat)
            self.module_directories[name] = package / (name if flat else f"src/{name}")
        self.app = self.packages["app"]
        self.app.data["project"]["dependencies"] = ["dep==1.0", *sources]
        self.app.data["tool"]["uv"]["sources"] = sources
        self.app.save()
        if rng.random() < 0.5:
            self.root.commit()

    @property
    def layout(self):
        modules = [f"{name}{part}" for name in self.packages for part in ("", ".paths", ".extra")]
        # uv itself would keep the wheel of a directory whose pyproject.toml has not changed.
        return Layout(self.app, [*modules, "dep"], uv_only_flags=["--reinstall-package=fixed"])

    def shuffle_changes(self):
        changes = [name for name in dir(self) if name.startswith("change_")]
        return self.rng.sample(changes, len(changes))

    def edit(self, change):
        name = self.rng.choice([*self.packages])
        getattr(self, change)(name, self.rng.randrange(100, 1000))
        return f"{change} {name}"

    def change_code(self, name, number):
        (self.module_directories[name] / "__init__.py").write_text(
            f"VALUE = {number}\ndef main(): print(VALUE)"
        )

    def change_data_and_keep_its_size_and_time(self, name, number):
        path = self.module_directories[name] / "conf/model.yaml"
        before = path.stat()
        path.write_text(str(number).ljust(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def change_which_modules_exist(self, name, number):
        path = self.module_directories[name] / "extra.py"
        if path.exists():
            path.unlink()
        else:
            path.write_text(f"VALUE = {number}")

    def change_mode(self, name, number):
        path = self.module_directories[name] / "conf/model.yaml"
        path.chmod(path.stat().st_mode ^ 0o111)

    def change_assets(self, name, number):
        self.packages[name].write({"assets/words.txt": str(number)})

    def change_version_and_scripts(self, name, number):
        table = self.packages[name].data["project"]
        table |= {"version": f"1.{number}", "scripts": {f"{name}{number}-tool": f"{name}:main"}}
        self.packages[name].save()

    def change_pin(self, name, number):
        dependencies = self.app.data["project"]["dependencies"]
        dependencies[0] = "dep==2.0" if dependencies[0] == "dep==1.0" else "dep==1.0"
        self.app.save()

    def change_what_is_editable(self, name, number):
        source = self.app.data["tool"]["uv"]["sources"]["fixed"]
        source["editable"] = not source.get("editable")
        self.app.save()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_job_follows_every_edit(seed, tmp_path, index, node, monkeypatch):
    # Files that were just written are otherwise never cached, so no cache would be tested.
    monkeypatch.setattr(cache, "is_stable", lambda status: True)
    project, history = GeneratedProject(seed, tmp_path / "checkout", index), []
    assert find_differences(project.layout, node) == {}
    for change in project.shuffle_changes():
        history.append(project.edit(change))
        differences = find_differences(project.layout, node)
        assert not differences, pformat([history, differences])
