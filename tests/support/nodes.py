"""A node without Ray, which runs the real launcher on a plan's real uploads."""

import io
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rayjob.bundle.builder import build_bundle
from rayjob.bundle.submit_config import load_submit_config
from rayjob.bundle.target import Target
from rayjob.config.loader import Request
from rayjob.job import secrets, uploads
from rayjob.job.plan import create_plan
from rayjob.protocol import channel, events
from support.projects import UV, CommandResult, create_wheel, run_command

_INHERITED_VARIABLES = ("LANG", "SSL_CERT_FILE", "SSL_CERT_DIR", "UV_SYSTEM_CERTS", "TMPDIR")


@dataclass
class LauncherResult(CommandResult):
    """A finished job. `stdout` is the command's output, and `stderr` is the setup's."""

    plan: object = None
    events: list = ()
    session_directory: Path = None

    def get_event(self, event_type):
        """Return the last event of `event_type`, which must exist."""
        event = events.find_last_event(self.events, event_type)
        assert event is not None, f"no {event_type.__name__} in {self.events}\n{self.stderr}"
        return event

    @property
    def project_directory(self):
        """The job's own copy of the project."""
        return Path(self.get_event(events.JobFinished).project_directory)

    @property
    def private_directory(self):
        """The directory that contains all of the job's files."""
        return (self.session_directory / "rayjob/runs" / self.plan.spec.nonce).readlink()


class FakeNode:
    """A node whose Python has `packaging` and an empty `ray` package. Its jobs share one cache."""

    def __init__(self, directory, python=sys._base_executable, packaging="packaging", env=None):
        self.directory = Path(directory)
        self.session_directory = self.directory / "ray/session"
        self.cache_directory = self.directory / f"ray/rayjob-{os.getuid()}"
        (self.session_directory / "logs").mkdir(parents=True)

        self.venv = self.directory / "venv"
        run_command(UV, "venv", "--python", python, self.venv)
        ray_wheel = create_wheel(self.directory, "ray", "2.61.0")
        run_command(UV, "pip", "install", "--python", self.venv, ray_wheel, packaging, cwd="/")
        self.python_version = run_command(self.venv / "bin/python", "-V").split()[1]

        tools_directory = self.directory / "tools"
        tools_directory.mkdir()
        (tools_directory / "uv").symlink_to(UV)
        self.env = {
            **{name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
            "HOME": str(self.directory),
            "PIP_CONFIG_FILE": os.devnull,
            "PATH": f"{self.venv}/bin:{tools_directory}:/usr/bin:/bin",
            **(env or {}),
        }

    def close(self):
        """Stop the fork servers by deleting their sockets, as there is no raylet whose exit would."""
        for socket_path in self.cache_directory.glob("preload/*.socket"):
            socket_path.unlink()

    def run_job(self, project, *argv, **options):
        """Run a job to its end. The arguments are those of `create_plan`."""
        plan, bundle_uploads = self.create_plan(project, *argv, **options)
        launcher = self.start_launcher(plan, bundle_uploads)
        return self.wait_for_launcher(plan, launcher)

    def create_plan(self, project, *argv, job=None, bundle=None, start=None, **settings):
        """Return the plan and uploads of `rayjob submit -- ARGV`, run in the subdirectory `start`."""
        directory = getattr(project, "directory", project)
        flags = {name.replace("_", "-"): value for name, value in settings.items()}
        request = Request(job, argv, project=directory, flags=flags, flags_directory=directory)
        if start:
            request = replace(request, working_dir=directory / start)
        config = load_submit_config(request, bundle)
        bundle = bundle or build_bundle(config, Target(python=self.python_version))
        plan, bundle_uploads = create_plan(config, bundle, secrets.collect_secrets(config))
        return replace(plan, spec=replace(plan.spec, ray_version=None)), bundle_uploads

    def start_launcher(self, plan, bundle_uploads):
        """Start the launcher as Ray's runtime env agent and supervisor do, and return its process."""
        resources = self.session_directory / "runtime_resources"
        py_modules = [_unpack(upload, resources / "py_modules_files") for upload in bundle_uploads]
        launcher_upload = uploads.create_launcher_upload(plan.spec)
        working_dir = _unpack(launcher_upload, resources / "working_dir_files")

        request = plan.create_request(time.time(), 1)
        job_config = {
            "runtime_env": request["runtime_env"],
            "metadata": {**request["metadata"], "job_submission_id": plan.id},
        }
        env = {
            **self.env,
            **request["runtime_env"]["env_vars"],
            "PYTHONPATH": os.pathsep.join(map(str, [*py_modules, working_dir])),
            "PYTHONUNBUFFERED": "1",
            "RAY_ADDRESS": "127.0.0.1:9",
            "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job_config),
        }
        with self.get_log_path(plan).open("ab", buffering=0) as log:
            log.write(b"Running entrypoint for job \n")
            return subprocess.Popen(
                request["entrypoint"],
                shell=True,
                cwd=working_dir,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop_launcher(self, launcher, signal_number=signal.SIGTERM):
        """Signal the launcher and then each of its descendants, as Ray's supervisor does."""
        for pid in _list_process_tree(launcher.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)

    def wait_for_launcher(self, plan, launcher):
        """Wait for the launcher's process, and return a `LauncherResult`."""
        status = launcher.wait()
        log = self.get_log_path(plan).read_bytes()
        setup_output, _, command_output = log.partition(channel.get_start_marker(plan.spec.nonce))
        events_path = self.session_directory / "logs" / channel.get_events_file(plan.spec.nonce)
        event_lines = events_path.read_bytes().splitlines() if events_path.exists() else []
        return LauncherResult(
            exit_code=128 - status if status < 0 else status,
            stdout_bytes=command_output,
            stderr=setup_output.decode(errors="replace"),
            plan=plan,
            events=[events.decode_event(line) for line in event_lines],
            session_directory=self.session_directory,
        )

    def get_log_path(self, plan):
        return self.session_directory / "logs" / channel.get_log_file(plan.id)


def _unpack(upload, parent):
    directory = parent / upload.name.removesuffix(".zip")
    if not directory.exists():
        archive = io.BytesIO()
        upload.write_archive(archive)
        zipfile.ZipFile(archive).extractall(directory)
    return directory


def _list_process_tree(root_pid):
    """Return `root_pid` and its descendants, breadth first."""
    rows = [row.split() for row in run_command("ps", "-Ao", "pid=,ppid=").splitlines()]
    pids = [root_pid]
    for parent_pid in pids:
        pids += [int(pid) for pid, ppid in rows if int(ppid) == parent_pid]
    return pids
