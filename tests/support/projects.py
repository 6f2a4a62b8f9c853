"""Real projects, repositories and wheels, created for tests."""

import base64
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import textwrap
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tomli
import tomli_w
from uv import find_uv_bin

import rayjob

REPOSITORY = Path(__file__).parents[2]
UV = find_uv_bin()
RAYJOB = [sys.executable, "-m", "rayjob"]
EXCLUDE_NEWER = tomli.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["uv"][
    "exclude-newer"
]
BACKENDS = {
    "hatchling": {"requires": ["hatchling"], "build-backend": "hatchling.build"},
    "uv_build": {"requires": ["uv_build"], "build-backend": "uv_build"},
    "setuptools": {"requires": ["setuptools>=70"], "build-backend": "setuptools.build_meta"},
    "flit": {"requires": ["flit_core"], "build-backend": "flit_core.buildapi"},
}
# A child inherits its parent's peak memory, so this small process runs between pytest and rayjob.
PEAK_MEMORY_WRAPPER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""


def run_command(*command, cwd=None, env=None, stdin=None):
    completed = subprocess.run(
        [*map(str, command)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=stdin,
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, f"{command}\n{completed.stdout}\n{completed.stderr}"
    return completed.stdout + completed.stderr


@dataclass
class CommandResult:
    exit_code: int
    stdout_bytes: bytes
    stderr: str

    @property
    def stdout(self):
        return self.stdout_bytes.decode()

    @property
    def json(self):
        return json.loads(self.stdout_bytes)

    @property
    def ok(self):
        assert self.exit_code == 0, (
            f"{self.stdout_bytes[-3000:].decode(errors='replace')}\n{self.stderr}"
        )
        return self

    @property
    def report(self):
        """The last value that the job passed to `report`."""
        # Ray's log thread may be in the middle of a line.
        lines = re.findall(r"REPORT (.*)", self.ok.stdout)
        assert lines, f"no REPORT line in:\n{self.stdout[-3000:]}\n{self.stderr}"
        return json.loads(lines[-1])

    def assert_failed(self, exit_code, *fragments):
        assert self.exit_code == exit_code, self.stderr
        assert "Traceback" not in self.stderr, self.stderr
        for fragment in fragments:
            assert fragment in self.stderr, self.stderr
        return self


def run_cli(*arguments, cwd, env=None, command=RAYJOB):
    completed = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
    )
    return CommandResult(
        completed.returncode, completed.stdout, completed.stderr.decode(errors="replace")
    )


def create_job_source(body):
    """Return a job's source, in which `report(value)` passes a value to the test."""
    prelude = "import json, os, sys, time\ndef report(value): print('REPORT ' + json.dumps(value) + chr(10), end='')\n"
    return prelude + textwrap.dedent(body)


class Project:
    def __init__(
        self,
        directory,
        name=None,
        deps=(),
        backend=None,
        files=None,
        uv=None,
        python=">=3.10",
        **settings,
    ):
        self.directory = Path(directory)
        self.name = name or self.directory.name
        self.data = {
            "project": {
                "name": self.name,
                "version": "1.0",
                "description": "A test project.",
                "requires-python": python,
                "dependencies": list(deps),
            },
            "tool": {
                "uv": {"exclude-newer": EXCLUDE_NEWER, **(uv or {})},
                "rayjob": {key.replace("_", "-"): value for key, value in settings.items()},
            },
        }
        if backend:
            self.data["build-system"] = dict(BACKENDS[backend])
            if not any(path.endswith("__init__.py") for path in files or {}):
                self.write({f"src/{self.name}/__init__.py": f"NAME = {self.name!r}\n"})
        self.save().write(files or {})

    def __truediv__(self, name):
        return self.directory / name

    def write(self, files):
        for name, content in files.items():
            path = self.directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def save(self):
        return self.write({"pyproject.toml": tomli_w.dumps(self.data)})

    def update_settings(self, **settings):
        self.data["tool"]["rayjob"] |= {k.replace("_", "-"): v for k, v in settings.items()}
        return self.save()

    def with_hook(self):
        """Add the hook as `init --hook` does. It runs the `rayjob` on PATH."""
        system = self.data["build-system"]
        if system["build-backend"] == "hatchling.build":
            build = self.data["tool"].setdefault("hatch", {}).setdefault("build", {})
            build["hooks"] = {"custom": {"path": ".rayjob-tools/rayjob_hook.py"}}
        else:
            self.data["tool"]["rayjob"]["build-backend"] = system["build-backend"]
            system |= {"build-backend": "rayjob_hook", "backend-path": [".rayjob-tools"]}
        hook = (REPOSITORY / "src/rayjob/plugin/backend.py").read_text()
        ignores = ".venv\n__pycache__\n"
        self.write({".rayjob-tools/rayjob_hook.py": hook, ".rayjob-tools/.gitignore": ignores})
        return self.save()

    def with_conflicting_extras(self, old, new):
        self.data["project"]["optional-dependencies"] = {"old": [old], "new": [new]}
        self.data["tool"]["uv"]["conflicts"] = [[{"extra": "old"}, {"extra": "new"}]]
        return self.save()

    def run_uv(self, *arguments, env=None):
        return run_command(UV, *arguments, cwd=self.directory, env=env)

    def lock(self, env=None):
        self.run_uv("lock", env=env)
        return self

    def run_git(self, *arguments):
        return run_command("git", *arguments, cwd=self.directory).strip()

    def commit(self):
        if not (self / ".git").exists():
            self.run_git("init", "-q", "-b", "main")
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "--allow-empty", "-m", "A change")
        return self.run_git("rev-parse", "HEAD")

    def run_cli(self, *arguments, env=None):
        return run_cli(*arguments, cwd=self.directory, env=env)

    def submit(self, ray, *arguments, env=None):
        return self.run_cli(
            "submit", "-v", "--address", ray.url, *arguments, env={**ray.env, **(env or {})}
        )

    @contextmanager
    def start_submit(self, ray, *arguments, env=None, stdin=None, address=True):
        client = subprocess.Popen(
            [*RAYJOB, "submit", *(["--address", ray.url] if address else []), *arguments],
            cwd=self.directory,
            env={**os.environ, **ray.env, **(env or {})},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        with client:
            try:
                yield client
            except BaseException:
                client.kill()
                raise

    def build_bundle(self, job=None, **options):
        return rayjob.build(job, project=self.directory, **options)

    def list_bundled_files(self, **options):
        names = self.build_bundle(**options).entries
        return {name.removeprefix("files/") for name in names if name.startswith("files/")}

    def take_snapshot(self):
        paths = (p for p in self.directory.rglob("*") if p.is_file() and ".git" not in p.parts)
        return {path: path.read_bytes() for path in paths}


def get_pinned_versions(bundle):
    return {pin.name: pin.version for pin in bundle.environment.pins}


def read_wheel_files(bundle, name):
    (path,) = (package.wheel for package in bundle.environment.packages if package.name == name)
    with zipfile.ZipFile(io.BytesIO(bundle.entries[path].read())) as archive:
        return {entry: archive.read(entry) for entry in archive.namelist()}


def create_wheel(
    directory, name, version="1.0", requires=(), tag="py3-none-any", files=None, scripts=""
):
    info = f"{name}-{version}.dist-info"
    requirement_lines = "".join(f"Requires-Dist: {item}\n" for item in requires)
    content = {
        **(files or {f"{name}/__init__.py": f"VERSION = {version!r}\n"}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirement_lines}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{scripts}\n",
    }
    record = ""
    for path, text in content.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
        record += f"{path},sha256={digest.decode()},{len(text.encode())}\n"
    Path(directory).mkdir(parents=True, exist_ok=True)
    wheel = Path(directory, f"{name}-{version}-{tag}.whl")
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in {**content, f"{info}/RECORD": f"{record}{info}/RECORD,,\n"}.items():
            archive.writestr(path, text)
    return wheel
