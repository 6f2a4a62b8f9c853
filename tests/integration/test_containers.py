"""The `image` setting, with real rootless podman and a real Docker daemon."""

import json
import os
import pwd
import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.clusters import (
    CURRENT_RAY,
    OLDER_RAYS,
    RayCluster,
    find_python,
    get_ray_venv,
    is_listening,
    wait_until,
)
from support.images import import_image
from support.projects import (
    UV,
    Project,
    create_job_source,
    create_wheel,
    run_command,
)
from support.terminals import open_terminal

from rayjob.cluster import watchdog
from rayjob.node.errors import SetupError
from rayjob.node.install import containers
from rayjob.protocol.spec import Image

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.xdist_group("containers")]

SYSTEM_PYTHON = "/usr/bin/python3"
IMAGE = "localhost/rayjob-test:good"
UNUSED_RAY_FILES = ("jars", "rllib", "llm", "*.map", "cryptography*")
PODMAN_CONFIG = """
[containers]
netns = "host"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""
one_engine = pytest.mark.parametrize("engine", ["podman"], indirect=True)
OTHER_ENGINE = {"podman": "docker", "docker": "podman"}
DESCRIBE_PROCESSES = """
    import ray

    def describe_process():
        import helpers, imagelib, six
        return {
            "locked_version": six.__version__,
            "provided_version": imagelib.VERSION,
            "project_value": helpers.VALUE,
            "secret": os.environ["KEY"],
            "option_variable": os.environ["EXTRA"],
            "driver_variable": os.environ["LATE"],
            "in_image": os.path.exists("/in-image"),
            "uid": os.getuid(),
        }

    @ray.remote(num_gpus=1)
    def describe_task():
        return {"task": describe_process(), "task_gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}

    os.environ["LATE"] = "set by the driver"
    ray.init()
    report({"driver": describe_process(), **ray.get(describe_task.remote())})
"""


@dataclass
class Engine:
    """A container engine with private storage, and the user who runs it."""

    name: str
    argv: list[str]
    env: dict[str, str]
    uid: int = 0
    user_prefix: tuple[str, ...] = ()

    def run(self, *arguments):
        return run_command(*self.argv, *arguments, cwd="/")

    def is_available(self):
        return subprocess.run([*self.argv, "info"], cwd="/", capture_output=True).returncode == 0

    def list_job_containers(self, *options):
        return self.run("ps", *options, "--quiet", "--filter=label=rayjob").split()


@contextmanager
def start_podman(directory):
    """Yield podman for an ordinary user: root cannot use `--userns=keep-id`. .ci/run adds one."""
    user = os.environ.get("RAYJOB_TEST_USER") if os.getuid() == 0 else None
    if not shutil.which("podman") or (os.getuid() == 0 and not user):
        pytest.skip("needs podman and, under root, an ordinary user in RAYJOB_TEST_USER")
    uid = pwd.getpwnam(user).pw_uid if user else os.getuid()
    user_prefix = ("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups") if user else ()
    config_path = directory / "containers.conf"
    config_path.write_text(PODMAN_CONFIG)
    home = directory / "home"
    home.mkdir(mode=0o700)
    os.chown(home, uid, -1)
    base_env = {f"XDG_{kind}": str(home) for kind in ("DATA_HOME", "CONFIG_HOME", "RUNTIME_DIR")}
    base_env["CONTAINERS_CONF"] = str(config_path)

    def create_engine(env):
        assignments = [f"{name}={value}" for name, value in env.items()]
        argv = [*user_prefix, "env", f"HOME={home}", f"TMPDIR={home}", *assignments, "podman"]
        return Engine("podman", argv, env, uid, user_prefix)

    # Debian's default storage driver, vfs, copies the entire image for each container.
    engine = create_engine({**base_env, "STORAGE_DRIVER": "overlay"})
    if not engine.is_available():
        engine = create_engine(base_env)
    try:
        yield engine
    finally:
        subprocess.run([*engine.argv, "system", "reset", "--force"], cwd="/", capture_output=True)


@contextmanager
def start_docker(directory):
    """Yield Docker with a private daemon, which does not change the machine's network."""
    if os.getuid() != 0 or not shutil.which("dockerd"):
        pytest.skip("needs root and dockerd")
    host = f"unix://{directory}/socket"
    daemon_argv = [
        "dockerd",
        f"--host={host}",
        f"--data-root={directory}/data",
        f"--exec-root={directory}/run",
        f"--pidfile={directory}/pid",
        "--bridge=none",
        "--iptables=false",
        "--ip-forward=false",
        "--ip-masq=false",
    ]
    engine = Engine("docker", ["env", f"DOCKER_HOST={host}", "docker"], {"DOCKER_HOST": host})
    log_path = directory / "log"
    with log_path.open("wb") as log:
        daemon = watchdog.start_process(daemon_argv, log)
    try:
        wait_until(lambda: daemon.poll() is not None or engine.is_available())
        if daemon.poll() is not None:
            pytest.skip(f"dockerd does not start: {log_path.read_text()[-300:]}")
        yield engine
    finally:
        if daemon.poll() is None:
            run_command("kill", (directory / "pid").read_text())
            daemon.wait()


@pytest.fixture(scope="module")
def public_directory():
    """A temporary directory that every user can read."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as path:
        os.chmod(path, 0o755)
        yield Path(path)


@pytest.fixture(scope="module")
def ray_venv(public_directory):
    venv = get_ray_venv(CURRENT_RAY, python=SYSTEM_PYTHON, parent=public_directory)
    # A container discards the bytecode that it writes, so compile what every worker imports.
    run_command(venv / "bin/python", "-c", "import ray._private.workers.default_worker", cwd="/")
    return venv


@pytest.fixture(scope="module", params=["podman", "docker"])
def engine(request, public_directory, ray_venv):
    """An engine that has `IMAGE`, with the node's Ray and the package imagelib."""
    directory = public_directory / request.param
    directory.mkdir()
    start_engine = {"podman": start_podman, "docker": start_docker}[request.param]
    with start_engine(directory) as engine:
        (node_packages,) = ray_venv.glob("lib/*/site-packages")
        image_packages = directory / "site-packages"
        ignore = shutil.ignore_patterns(*UNUSED_RAY_FILES)
        shutil.copytree(node_packages, image_packages, copy_function=os.link, ignore=ignore)
        # The cluster's user writes bytecode to these directories.
        for path, _, _ in os.walk(node_packages):
            os.chown(path, engine.uid, -1)
        wheel = create_wheel(directory, "imagelib", "2.8.0+image")
        run_command(UV, "pip", "install", "--target", image_packages, wheel)
        import_image(engine.argv, IMAGE, SYSTEM_PYTHON, image_packages)
        yield engine


@pytest.fixture(scope="module")
def cluster(engine, public_directory, ray_venv):
    """A cluster whose PATH has `engine`, and not the other engine."""
    bin_directory = public_directory / engine.name / "bin"
    bin_directory.mkdir()
    for program in [*Path("/usr/bin").iterdir(), *Path("/usr/sbin").glob("runc")]:
        link = bin_directory / program.name
        if program.name != OTHER_ENGINE[engine.name] and not link.is_symlink():
            link.symlink_to(program)
    env = {**engine.env, "PATH": f"{ray_venv}/bin:{bin_directory}"}
    options = {"prefix": list(engine.user_prefix), "owner": engine.uid, "in_memory": False}
    with RayCluster(ray_venv, "--num-gpus=1", env=env, **options) as cluster:
        yield cluster


def wait_until_ready(client):
    while client.stdout.readline() not in ("ready\n", ""):
        pass


def stop_job(app, cluster):
    assert app.run_cli("stop", "--address", cluster.url, env=cluster.env).exit_code == 0


def test_driver_and_workers_get_the_bundle_and_edits_without_reinstalling(job, engine, cluster):
    app = job(DESCRIBE_PROCESSES, deps=["six==1.15.0"], secrets=["KEY"], provided=["imagelib"])
    app.update_settings(image=IMAGE, container_options=["--env", "EXTRA=option"])
    for value, expects_install in [(1, True), (2, False)]:
        app.write({"helpers.py": f"VALUE = {value}"})
        result = app.submit(cluster, env={"KEY": "k $x"})
        expected = {
            "locked_version": "1.15.0",
            "provided_version": "2.8.0+image",
            "project_value": value,
            "secret": "k $x",
            "driver_variable": "set by the driver",
            "option_variable": "option",
            "in_image": True,
            "uid": engine.uid,
        }
        assert result.report["driver"] == expected
        assert result.report["task"] == expected
        assert result.report["task_gpus"] == "0"
        assert ("+ six==1.15.0" in result.stderr) == expects_install
    status = app.run_cli("status", "--json", "--address", cluster.url, env=cluster.env).json
    assert status["usage"] is None


@one_engine
def test_shell_in_an_image_gets_edits_and_connections(job, cluster):
    body = """
        import socket
        server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
        print("ready")
        while open("model.txt").read() != "edited":
            time.sleep(0.05)
        server.accept()[0].sendall(b"%d" % os.path.exists("/in-image"))
    """
    app = job(body, files={"model.txt": ""}, image=IMAGE)
    local_port, port = cluster.get_free_port(), str(cluster.get_free_port())
    arguments = ["--sync", "--port", f"{local_port}:{port}", "--", "python", "main.py", port]
    with open_terminal(app, cluster, "shell", *arguments) as terminal:
        terminal.expect("ready")
        app.write({"model.txt": "edited"})
        with socket.create_connection(("127.0.0.1", local_port)) as connection:
            assert connection.recv(1) == b"1"
        assert terminal.wait_for_exit() == 0


def test_stopping_a_job_removes_its_containers(job, engine, cluster):
    body = """
        import ray, signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ray.get(ray.remote(lambda: 1).remote())
        task = ray.remote(lambda: time.sleep(600)).remote()
        print("ready")
        time.sleep(600)
    """
    app = job(body, image=IMAGE)
    with app.start_submit(cluster) as client:
        wait_until_ready(client)
        assert len(engine.list_job_containers()) >= 2
        stop_job(app, cluster)
        client.communicate()
    assert client.returncode == 143
    wait_until(lambda: not engine.list_job_containers("--all"))


@pytest.mark.parametrize(("cause", "expected_exit_code"), [("timeout", 124), ("stop", 143)])
def test_python_under_a_shell_can_handle_sigterm(job, cluster, cause, expected_exit_code):
    body = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), print("saved"), sys.exit()))
        print("ready")
        time.sleep(600)
    """
    app = job(body, image=IMAGE, env={"RAY_JOB_STOP_WAIT_TIME_S": "20"})
    options = ["--timeout", "10"] if cause == "timeout" else []
    command = ["sh", "-c", "python main.py; echo next"]
    with app.start_submit(cluster, *options, "--", *command) as client:
        wait_until_ready(client)
        if cause == "stop":
            stop_job(app, cluster)
        assert client.stdout.read() == "saved\n"
    assert client.returncode == expected_exit_code


@one_engine
def test_tag_that_moves_to_another_ray_version_is_rejected(job, engine, cluster, public_directory):
    name = "localhost/rayjob-test:moving"
    engine.run("tag", IMAGE, name)
    app = job("pass", image=name)
    assert app.submit(cluster).exit_code == 0

    older_ray = OLDER_RAYS[0]
    site_packages = public_directory / "older"
    wheel = create_wheel(public_directory, "ray", older_ray)
    run_command(UV, "pip", "install", "--target", site_packages, wheel)
    import_image(engine.argv, name, SYSTEM_PYTHON, site_packages)
    app.submit(cluster).assert_failed(
        125, "(127.0.0.1)", f"has Ray {older_ray}", f"node has Ray {CURRENT_RAY}", "fix:"
    )
    doctor = app.run_cli("doctor", "--address", cluster.url, env=cluster.env)
    assert doctor.exit_code == 1
    assert f"has Ray {older_ray}" in doctor.stdout


@one_engine
def test_image_with_another_python_version_is_rejected(job, engine, cluster):
    name = "localhost/rayjob-test:other-python"
    import_image(engine.argv, name, find_python("3.10"))
    result = job("pass", image=name).submit(cluster)
    result.assert_failed(125, "on Python 3.10.", "the node has Ray")


def test_missing_image_is_reported(job, cluster):
    name = f"127.0.0.1:{cluster.get_free_port()}/missing"
    result = job("pass", image=name).submit(cluster)
    result.assert_failed(125, "(127.0.0.1)", f"pulling the image {name}", "fix:")


def test_missing_engine_is_reported(job, engine, cluster):
    missing_engine = OTHER_ENGINE[engine.name]
    result = job("pass", image=IMAGE, container_engine=missing_engine).submit(cluster)
    result.assert_failed(125, f"needs {missing_engine}", f"the node has {engine.name}")


def test_image_is_found_in_the_second_engine(job, engine, cluster, public_directory, ray_venv):
    if engine.name == "podman" or not shutil.which("podman"):
        pytest.skip("needs a node with both engines")
    name = f"127.0.0.1:{cluster.get_free_port()}/only-docker"
    engine.run("tag", IMAGE, name)
    storage_config = public_directory / "storage.conf"
    storage_config.write_text(
        '[storage]\ndriver = "vfs"\n'
        f'graphroot = "{public_directory}/graph"\nrunroot = "{public_directory}/run"'
    )
    env = {
        **engine.env,
        "PATH": f"{ray_venv}/bin:/usr/bin:/usr/sbin:/bin",
        "CONTAINERS_STORAGE_CONF": str(storage_config),
    }
    app = job("print('ran')", image=name)
    with RayCluster(ray_venv, env=env, in_memory=False) as cluster_with_both:
        assert app.submit(cluster_with_both).ok.stdout == "ran\n"
        app.update_settings(container_engine="podman")
        app.submit(cluster_with_both).assert_failed(125, "but docker does", '"docker"')


@one_engine
def test_task_in_an_image_can_select_another_environment(job, cluster):
    body = """
        import ray

        @ray.remote(runtime_env={"env_vars": {"RAYJOB_ENVIRONMENT": "other"}})
        def describe_task():
            import six
            return {"version": six.__version__, "in_image": os.path.exists("/in-image")}

        report(ray.get(describe_task.remote()))
    """
    app = job(body, image=IMAGE, environments={"other": {"packages": ["six==1.14.0"]}})
    assert app.submit(cluster).report == {"version": "1.14.0", "in_image": True}


def test_stdin_and_outputs_work_in_an_image(job, cluster):
    app = job("open('model.pt', 'w').write(sys.stdin.read())", image=IMAGE, outputs=["*.pt"])
    with app.start_submit(cluster, "-i", stdin=subprocess.PIPE) as client:
        _, stderr = client.communicate("weights")
    contents = [path.read_text() for path in app.directory.glob("rayjob-runs/*/model.pt")]
    assert contents == ["weights"], stderr


@dataclass
class MovedTag:
    """A `latest` tag in a registry, which was pushed first with one image and then another."""

    image: Image
    old_id: str
    new_id: str


@pytest.fixture
def moved_tag(engine, cluster, tmp_path, monkeypatch):
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed")
    if engine.name == "podman":
        pytest.skip("podman requires TLS, even for a registry on loopback")
    monkeypatch.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
    port = cluster.get_free_port()
    config = {
        "version": "0.1",
        "http": {"addr": f"127.0.0.1:{port}"},
        "storage": {"filesystem": {"rootdirectory": str(tmp_path)}},
    }
    config_path = tmp_path / "registry.yml"
    config_path.write_text(json.dumps(config))
    image = Image(f"127.0.0.1:{port}/moving:latest", "docker")

    def push_image(content):
        (tmp_path / "file").write_text(content)
        run_command("tar", "cf", "layer.tar", "file", cwd=tmp_path)
        image_id = engine.run("import", tmp_path / "layer.tar", image.name)
        engine.run("push", image.name)
        return image_id.strip().removeprefix("sha256:")

    registry_argv = ["docker-registry", "serve", str(config_path)]
    registry = watchdog.start_process(registry_argv, subprocess.DEVNULL)
    try:
        wait_until(lambda: is_listening(port))
        yield MovedTag(image, old_id=push_image("old"), new_id=push_image("new"))
    finally:
        watchdog.stop_process(registry)


def test_latest_tag_is_pulled_again(engine, moved_tag):
    engine.run("tag", moved_tag.old_id, moved_tag.image.name)
    assert containers.resolve_image(moved_tag.image, [], timeout=60).id == moved_tag.new_id


def test_other_nodes_pull_the_image_of_the_driver_by_digest(engine, moved_tag):
    old_id = moved_tag.old_id
    driver_image = containers.resolve_image(Image(old_id, "docker"), [old_id], timeout=60)
    engine.run("rmi", "--force", old_id)
    driver_references = [driver_image.id, *driver_image.digests]
    assert containers.resolve_image(moved_tag.image, driver_references, timeout=60).id == old_id


def test_image_that_differs_from_that_of_the_driver_is_rejected(moved_tag):
    with pytest.raises(SetupError, match="a different image on this node"):
        containers.resolve_image(moved_tag.image, ["0" * 64], timeout=60)


@one_engine
def test_input_is_available_in_the_image(job, engine, cluster):
    app = job("open('model', 'w').write('weights')")
    source = f"{app.submit(cluster, '--json').ok.json['id']}:model"
    app.update_settings(image=IMAGE)
    arguments = ["--input", source, "--", "sh", "-c", 'read x <model; echo "$x"']
    assert app.submit(cluster, *arguments).ok.stdout == "weights\n"


@pytest.fixture
def gpu_node(engine, public_directory):
    """Make the cluster's node look like one with NVIDIA's driver, and no CDI file."""
    program = public_directory / engine.name / "bin/nvidia-smi"
    program.symlink_to("/usr/bin/true")
    yield
    program.unlink()


@one_engine
def test_only_processes_with_a_gpu_fail_if_the_engine_cannot_pass_it(job, cluster, gpu_node):
    source = """
        import ray
        task = ray.remote(max_retries=0)(lambda: "ran")
        results = [ray.get(task.remote())]
        try:
            results.append(ray.get(task.options(num_gpus=1).remote()))
        except ray.exceptions.RayError as error:
            results.append(str(error))
        report(results)
    """
    app = job(source, image=IMAGE)
    cpu_result, gpu_result = app.submit(cluster).report
    assert cpu_result == "ran"
    assert "cannot pass the GPUs" in gpu_result
    app.submit(cluster, "--num-gpus=1").assert_failed(125, "cannot pass the GPUs", "CDI")


# `rayjob image`

DESCRIBE_PREPARED = """
    import ray

    def describe_process():
        import app, six
        return [app.VALUE, six.__version__, os.path.realpath(six.__file__)[:21], os.getuid()]

    report([describe_process(), ray.get(ray.remote(describe_process).remote())])
"""
# Ray's temporary directory is an empty volume, and the user has no entry in /etc/passwd.
RUN_NODE = """
    exec {podman} run --rm --network=host --pid=host --ipc=host --read-only --env-host \\
        --userns=keep-id:uid=12345,gid=12345 --user=12345:12345 --passwd=false --env TMPDIR=/tmp \\
        --env HOME="$HOME" \\
        --volume="$HOME:$HOME" --tmpfs="${{HOME%/*}}/ray:exec,mode=1777" --entrypoint=python \\
        {image} -c 'import sys; del sys.argv[1]; from ray.scripts.scripts import main; main()' "$@"
"""


@pytest.fixture(scope="module")
def prepared(engine, public_directory):
    """A project, and the image that `engine` has built from `rayjob image`."""
    files = {"main.py": create_job_source(DESCRIBE_PREPARED), "src/app/__init__.py": "VALUE = 1"}
    app = Project(
        public_directory / engine.name / "app",
        deps=["six==1.15.0"],
        backend="uv_build",
        files=files,
        entrypoint="python main.py",
    ).lock()
    context = public_directory / engine.name / "context"
    python_version = run_command(SYSTEM_PYTHON, "-V").split()[1]
    flags = ["--base", IMAGE, "--python-version", python_version, "-o", context]
    tag = app.run_cli("image", *flags).ok.stdout.strip()
    name = f"localhost/rayjob-test:{tag}"
    engine.run("build", "--network=host", "--tag", name, context)
    return app, name


def check_edited_job(app, cluster, uid, *flags):
    value = os.urandom(4).hex()
    result = app.write({"src/app/__init__.py": f"VALUE = {value!r}"}).submit(cluster, *flags)
    assert result.report == [[value, "1.15.0", "/opt/rayjob-packages/", uid]] * 2
    assert "installing" not in result.stderr
    assert "behind" not in result.stderr


@one_engine
def test_node_from_a_prepared_image_runs_an_edited_job_with_no_index(engine, prepared, closed_url):
    app, image = prepared
    script = RUN_NODE.format(podman=shlex.join(engine.argv[len(engine.user_prefix) :]), image=image)
    options = {"prefix": [*engine.user_prefix, "sh", "-c", script, "sh"], "owner": engine.uid}
    env = {"HTTPS_PROXY": closed_url}
    with RayCluster(Path("/opt/venv"), env=env, optimize=False, **options) as cluster:
        try:
            check_edited_job(app, cluster, 12345)
        finally:
            engine.run("kill", *engine.run("ps", "--quiet", f"--filter=ancestor={image}").split())


def test_job_with_a_prepared_image_installs_nothing(engine, prepared, cluster, closed_url):
    app, image = prepared
    flags = ["--runtime-env-json", json.dumps({"image_uri": image})]
    flags += ["--env", f"HTTPS_PROXY={closed_url}"]
    check_edited_job(app, cluster, engine.uid, *flags)
