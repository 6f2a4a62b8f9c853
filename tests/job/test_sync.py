"""Both ends of `shell --sync`, on the directory of a job that ran on a node without Ray."""

import errno
import os
import socket
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.clusters import wait_until
from support.projects import Project, run_command

from rayjob.bundle.builder import build_bundle
from rayjob.bundle.submit_config import load_submit_config
from rayjob.bundle.target import Target
from rayjob.config.loader import Request
from rayjob.errors import ConfigError
from rayjob.job.sync import FileSync, validate_sync
from rayjob.node.context import JobContext
from rayjob.node.results.job_directory import JobDirectory
from rayjob.node.results.scan import scan_results
from rayjob.node.run.sync import SyncedDirectory
from rayjob.protocol.job_record import JobRecord

pytestmark = pytest.mark.slow


class SyncSession:
    def __init__(self, node, app, caplog):
        result = node.run_job(app, "true").ok
        name = f"rayjob_job_{result.plan.spec.nonce}"
        working_dir = node.session_directory / "runtime_resources/working_dir_files" / name
        self.job = JobContext(working_dir, name, "")
        self.remote = result.project_directory
        self.nodes = ["head"]
        self._target = Target(python=node.python_version)
        self._app = app
        self._caplog = caplog

    @contextmanager
    def connect(self, job=None):
        def load_config():
            request = Request(argv=["true"], project=self._app.directory)
            return load_submit_config(request, None), self._target

        client_socket, node_socket = socket.socketpair()
        directory = SyncedDirectory(self.job, logs_changes=bool(job))
        server = threading.Thread(target=directory.serve, args=[node_socket, lambda _: None])
        server.start()
        cluster = SimpleNamespace(list_live_nodes=lambda: self.nodes)
        FileSync(cluster, load_config, build_bundle(*load_config()), job).start(client_socket)
        try:
            yield
        finally:
            node_socket.shutdown(socket.SHUT_RD)
            server.join()

    def save(self, files):
        """Write `files`, and wait until the last of them is on the node."""
        self._app.write(files)
        name, content = list(files.items())[-1]
        path = self.remote / name
        wait_until(lambda: path.is_file() and path.read_text() == content)

    def wait_for_warning(self, text):
        wait_until(lambda: text in self._caplog.text)

    def list_results(self):
        results = scan_results(JobDirectory(self.job.private_directory))
        return sorted(local.file.path for local in results.files)


def describe_tree(directory):
    def describe_path(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_file() and (path.read_bytes(), path.stat().st_mode & 0o100)

    return {path.relative_to(directory): describe_path(path) for path in directory.rglob("*")}


def test_synced_directory_equals_that_of_a_new_job(project, node, caplog):
    files = {"a.py": "A = 1", "old/b.py": "", "run.sh": "", "becomes_directory": "", "d/file": ""}
    app = project(files={**files, ".gitignore": "*.log\n", "later.txt": ""}, exclude=["*.tmp"])
    session = SyncSession(node, app.lock(), caplog)
    import_command = [sys.executable, "-c", "import a, old.b; print(a.A)"]
    assert run_command(*import_command, cwd=session.remote) == "1\n"
    with session.connect():
        # Each edit has the same size, and most have the same mtime in seconds.
        for value in "234":
            session.save({"a.py": f"A = {value}"})
            assert run_command(*import_command, cwd=session.remote) == f"{value}\n"

        (app / "old").rename(app / "new")
        (app / "run.sh").chmod(0o755)
        (app / "becomes_directory").unlink()
        (app / "d/file").unlink()
        (app / "d").rmdir()
        (app / "empty").mkdir()
        (app / "link").symlink_to("a.py")
        app.write({"becomes_directory/ü ñ": "", "d": "", "large.bin": os.urandom(3 * 10**6)})
        app.write({"a.log": "", "a.tmp": "", ".env": "KEY=1", ".gitignore": "*.log\nlater.txt\n"})
        expected = describe_tree(node.run_job(app, "true").project_directory)
        assert Path("link") in expected and Path(".env") not in expected
        run_command("rm", "-rf", session.remote / "__pycache__")
        wait_until(lambda: describe_tree(session.remote) == expected)
    session.wait_for_warning("--sync has stopped")
    assert session.list_results() == []
    assert "is not synced" not in caplog.text and "cannot apply" not in caplog.text


def test_sync_leaves_what_the_session_changed(project, node, caplog, tmp_path):
    names = ["edited", "deleted", "linked", "directory/file"]
    for name in ("outside", "storage"):
        (tmp_path / name).mkdir()
    app = project(files=dict.fromkeys(names, "original"), links={"mount": f"{tmp_path}/storage"})
    session = SyncSession(node, app.lock(), caplog)
    remote = session.remote
    for name in ("edited", "deleted", "created"):
        (remote / name).write_text("session")
    run_command("rm", "-r", remote / "linked", remote / "directory")
    (remote / "linked").symlink_to(tmp_path / "outside/file")
    (remote / "directory").symlink_to(tmp_path / "outside")
    session.nodes.append("worker")

    with session.connect():
        (app / "deleted").unlink()
        saved_names = ["edited", "created", "linked", "directory/file", "mount/file", ".gitignore"]
        for content in ("first", "second"):
            session.save(dict.fromkeys([*saved_names, "other"], content))
        session.wait_for_warning("tasks and actors on other nodes")
        for name in ("edited", "deleted", "created"):
            assert (remote / name).read_text() == "session"
        for name in ("edited", "deleted", "created", "linked", "directory/file", ".gitignore"):
            assert caplog.text.count(f"{name} is not synced") == 1
        assert [*tmp_path.glob("outside/*"), *tmp_path.glob("storage/*")] == []

        (remote / "edited").unlink()
        session.save({"edited": "second"})
    assert session.list_results() == ["created", "deleted", "directory", "linked"]


def test_sync_reports_what_it_cannot_apply(project, node, caplog, monkeypatch):
    monkeypatch.setenv("KEY", secret := "hf_" + os.urandom(16).hex())
    app = project(deps=["lib"], uv={"sources": {"lib": {"path": "lib"}}}, secrets=["KEY"])
    Project(app / "lib", backend="hatchling", uv={"cache-keys": [{"file": "src/**/*.py"}]})
    session = SyncSession(node, app.lock(), caplog)
    with session.connect():
        app.write({"leak.py": f"KEY = {secret!r}"})
        session.wait_for_warning("leak.py")
        assert not (session.remote / "leak.py").exists() and secret not in caplog.text
        session.save({"leak.py": "KEY = None"})

        app.write({"lib/src/lib/__init__.py": "NAME = 'changed'"})
        session.wait_for_warning("a local package that is not editable")
        app.update_settings(env={"SEED": "2"})
        session.wait_for_warning("cannot apply a change to variables")

        app.data["project"]["version"] = "2.0"
        app.save()
        session.wait_for_warning("a new job would not start from these files")
        session.save({"main.py": "# The outdated lock does not block this."})

        app.update_settings(clusters={"prod": {"address": "head", "require-clean": True}})
        app.write({"main.py": "# uncommitted"})
        session.wait_for_warning("`require-clean` is set")
        assert "uncommitted" not in (session.remote / "main.py").read_text()


def test_sync_into_another_job_lists_its_changes_and_keeps_unknown_files(project, node, caplog):
    app = project(files={"a.py": "1", "only_there.py": ""}).lock()
    session = SyncSession(node, app, caplog)
    (app / "only_there.py").unlink()
    # The second session starts from what the first has synced.
    for content in ("2", "1"):
        app.write({"a.py": content})
        with session.connect(JobRecord("job-1", "RUNNING")):
            session.save({"a.py": content})
    assert (session.remote / "only_there.py").exists()
    assert "which your checkout lacks: only_there.py" in caplog.text
    assert session.list_results() == ["rayjob-synced.txt"]
    lines = (session.remote / "rayjob-synced.txt").read_text().splitlines()
    assert [line.split("\t")[1] for line in lines] == ["a.py", "a.py"]


def test_require_clean_rejects_sync(project):
    app = project(clusters={"prod": {"address": "head", "require-clean": True}})
    config = load_submit_config(Request(project=app.directory), None)
    with pytest.raises(ConfigError, match="--sync would send uncommitted changes"):
        validate_sync(config)


def test_build_is_retried_after_an_os_error(project, node, caplog, monkeypatch):
    app = project(files={"a.py": ""}).lock()
    session = SyncSession(node, app, caplog)
    errors = [OSError(errno.EIO, "Input/output error")]

    def build_after_error(*arguments):
        if errors:
            (app / "empty").mkdir()  # Only a complete build finds an empty directory.
            raise errors.pop()
        return build_bundle(*arguments)

    monkeypatch.setattr("rayjob.job.sync.build_bundle", build_after_error)
    with session.connect():
        wait_until((session.remote / "empty").is_dir)
        session.save({"a.py": "A = 1"})
    assert "will retry a failed build" in caplog.text
