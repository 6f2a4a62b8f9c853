import io
import json
import os
import platform
import zipfile

import pytest
from support.projects import Project
from support.servers import HttpServer

import rayjob
from rayjob.bundle.blob import Blob
from rayjob.bundle.model import Bundle, Manifest
from rayjob.config.loader import Request, load_config
from rayjob.history.recorder import Recorder
from rayjob.job.plan import Plan
from rayjob.protocol import codec
from rayjob.protocol.environment import Environment
from rayjob.protocol.spec import SPEC_FILE, Spec

FIXED_RESPONSES = {
    "/api/authentication_mode": {"authentication_mode": "disabled"},
    "/api/version": {"ray_version": "2.61.0"},
    "/api/v0/cluster_metadata": {"data": {"pythonVersion": platform.python_version()}},
    "/api/v0/nodes": {"data": {"result": {"result": []}}},
    "/api/jobs/": {"submission_id": "accepted"},
}


class FakeDashboard(HttpServer):
    """Accepts uploads and jobs, but runs nothing."""

    def __init__(self):
        self.uploads = {}
        self.jobs = {}
        super().__init__()

    def handle_request(self, request):
        name = request.path.rpartition("/")[2]
        if request.command == "PUT":
            self.uploads[name] = request.body
        elif request.command == "POST":
            job = json.loads(request.body)
            self.jobs[job["submission_id"]] = {**job, "status": "PENDING"}
        response = FIXED_RESPONSES.get(request.path.partition("?")[0]) or self.jobs.get(name)
        if (request.command, request.path) == ("GET", "/api/jobs/"):
            request.reply(200, json.dumps(list(self.jobs.values())).encode())
        elif response or name in self.uploads:
            request.reply(200, json.dumps(response).encode())
        else:
            request.reply(404, b"does not exist")

    def submit(self, app, job=None, **settings):
        if "cluster" not in settings:
            settings.setdefault("address", self.url)
        return rayjob.submit(job, project=app.directory, **settings)

    def read_spec(self, job):
        """Return the spec that was uploaded for `job`, which is a `Job` or an ID."""
        working_dir = self.jobs[getattr(job, "id", job)]["runtime_env"]["working_dir"]
        upload = self.uploads[working_dir.rpartition("/")[2]]
        return codec.loads(Spec, zipfile.ZipFile(io.BytesIO(upload)).read(SPEC_FILE))


@pytest.fixture(autouse=True)
def history_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYJOB_HISTORY_DIR", str(tmp_path / "history"))
    return tmp_path / "history"


@pytest.fixture
def measure_history(history_directory):
    """A function that returns the total size of the history's files."""
    return lambda: sum(
        path.stat().st_size for path in history_directory.rglob("*") if path.is_file()
    )


@pytest.fixture(scope="module")
def dashboard():
    with FakeDashboard() as server:
        yield server


@pytest.fixture(scope="module")
def other_dashboard():
    with FakeDashboard() as server:
        yield server


@pytest.fixture
def app(tmp_path):
    files = {"main.py": "print('first')\n"}
    return Project(tmp_path / "app", files=files, entrypoint="python main.py").lock()


@pytest.fixture
def record_job(tmp_path):
    """A function that records a job without building or submitting it, and returns its bundle."""
    config = load_config(Request(project=tmp_path, address="http://127.0.0.1:9"))

    def record_files(job_id, files, project_name="app", environment=None):
        blobs = {
            path: content if isinstance(content, Blob) else Blob.from_bytes(content)
            for path, content in files.items()
        }
        bundle = Bundle(Manifest(project_name, "1"), environment or Environment(), blobs)
        plan = Plan(job_id, Spec(os.urandom(8).hex()))
        with Recorder(config, extra_files={}).prepare(bundle, plan, []) as commit:
            commit()
        return bundle

    return record_files
