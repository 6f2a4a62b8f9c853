"""Jobs on a single node: arguments, output, secrets, runtime environments and job commands."""

import hashlib
import io
import json
import os
import signal
import threading
import time

import pytest
from support.clusters import wait_until
from support.jobs import get_dashboard
from support.projects import create_job_source, run_command
from support.servers import FaultProxy

import rayjob

pytestmark = pytest.mark.slow

SPECIAL_ARGUMENTS = ["--cfg", "{'a': {'b': 1}}", "$HOME", ";", "", "a\nb", "`id`", "é"]
SHELL_METACHARACTERS = "a$HOME ${PATH} ${NOPE} `id` 'q' \"d\" \\ \n é"


def run_on_cluster(app, cluster, *arguments, env=None):
    """Run `rayjob ARGUMENTS` in the project `app`, with the address and token of `cluster`."""
    return app.run_cli(*arguments, "--address", cluster.url, env={**cluster.env, **(env or {})})


# Arguments, variables and output


def test_arguments_and_variables_reach_the_job_unchanged(job, oldest_or_current_ray):
    body = r"""
        import ray
        ray.init(logging_level="error", log_to_driver=False)
        task = ray.remote(lambda: os.environ["TEXT"])
        overriding_task = task.options(runtime_env={"env_vars": {"TEXT": "overridden"}})
        report({
            "arguments": sys.argv[1:],
            "driver": os.environ["TEXT"],
            "task": ray.get(task.remote()),
            "overriding_task": ray.get(overriding_task.remote()),
        })
    """
    app = job(body, env={"TEXT": SHELL_METACHARACTERS})
    result = app.submit(oldest_or_current_ray, "--", "python", "main.py", *SPECIAL_ARGUMENTS)
    assert result.report == {
        "arguments": SPECIAL_ARGUMENTS,
        "driver": SHELL_METACHARACTERS,
        "task": SHELL_METACHARACTERS,
        "overriding_task": "overridden",
    }


def test_variables_that_would_break_rays_supervisor_or_the_worker_stub_reach_the_job(job, ray):
    body = """
        import ray
        names = sys.argv[1:]
        def probe():
            import helper
            return {
                "hash_randomization": sys.flags.hash_randomization,
                **{name: os.environ[name] for name in names},
                "PATH": os.environ["PATH"].partition(":")[2],
            }
        ray.init()
        report([probe(), ray.get(ray.remote(probe).remote())])
    """
    env_file = "PYTHONHASHSEED=0\nPYTHONPATH=lib\n"
    if ray.token:
        env_file += f"RAY_AUTH_TOKEN={ray.token}"
    stub_variables = ["temp_dir", "working_dir", "session", "python", "uri", "arg"]
    env = {"HOME": "/proc", "PATH": "/x:$PATH", **dict.fromkeys(stub_variables, "job's")}
    app = job(body, {"vars": env_file, "lib/helper.py": ""}, env_file="vars", env=env)

    driver, worker = app.submit(ray, "--", "python", "main.py", *env).report

    assert driver == worker == {"hash_randomization": 0, **env}
    all_metadata = [record["metadata"] or {} for record in ray.list_jobs()]
    assert any(metadata.get("rayjob.env.HOME") == "/proc" for metadata in all_metadata)


def test_client_returns_the_commands_raw_output_and_exit_status(job, ray):
    app = job(r"os.write(1, b'\xff 10%\r20%\r\nend'); sys.exit(7)")
    result = app.submit(ray).assert_failed(7, "failed  in command", "status 7")
    assert result.stdout_bytes == b"\xff 10%\r20%\r\nend"


def test_client_reports_the_signal_that_killed_the_command(job, ray):
    job("pass").submit(ray, "--", "sh", "-c", "kill -9 $$").assert_failed(137, "SIGKILL")


def test_client_exits_with_sigpipe_status_if_stdout_is_closed(job, ray):
    with job("print('unread')").start_submit(ray) as client:
        client.stdout.close()
        assert "Traceback" not in client.stderr.read()
    assert client.returncode == 141


def test_json_flag_redirects_the_jobs_output_to_stderr(job, ray):
    result = job("print('hello'); sys.exit(3)").submit(ray, "--json")
    assert result.exit_code == 3
    assert result.json["status"] == "FAILED"
    assert result.json["exit_code"] == 3
    assert "hello" in result.stderr


def test_escape_codes_in_file_names_and_arguments_are_escaped(job, ray):
    result = job("open(sys.argv[1], 'w')").submit(ray, "--", "python", "main.py", "\x1b[2Jx").ok
    assert "\x1b" not in result.stderr
    assert result.stderr.count(r"\x1b[2Jx") == 2


# Setup


def test_unknown_program_is_a_setup_failure(job, ray):
    result = job("pass").submit(ray, "--json", "--", "trian").assert_failed(125, "`trian`")
    assert result.json["failed_in"] == "set-up"


def test_stalled_index_fails_at_the_setup_timeout_and_can_be_retried(job, ray, index):
    def stall_download(request):
        if "Range" not in request.headers:
            time.sleep(20)

    index.add_wheel("stalled")
    app = job("import stalled", deps=["stalled"], uv=index.get_uv_settings(), setup_timeout=2)
    index.before_file = stall_download
    expected_message = f"no progress for 2 s while installing from {index.host}"
    app.submit(ray).assert_failed(125, expected_message, "setup-timeout")

    index.before_file = lambda request: None
    assert "+ stalled==1.0" in app.submit(ray).ok.stderr


def test_index_that_becomes_private_is_probed_again_after_a_failure(job, ray, index):
    index.add_wheel("closing")
    app = job("import closing", deps=["closing"], uv=index.get_uv_settings())
    credentials = {"UV_INDEX_TEST_USERNAME": "me", "UV_INDEX_TEST_PASSWORD": "pw"}
    assert app.submit(ray, "--dry-run", env=credentials).exit_code == 0

    index.login = "me:pw"
    failed = run_on_cluster(app, ray, "submit", env=credentials).assert_failed(125, "401")
    assert failed.stderr.count("401 Unauthorized") == 1
    assert app.submit(ray, env=credentials).exit_code == 0


def test_driver_and_task_install_into_their_own_caches_without_a_writable_home(job, ray, tmp_path):
    body = """
        import ray
        ray.init()
        def get_module_path():
            import mdurl
            return mdurl.__file__
        runtime_env = {"env_vars": {"RAYJOB_NODE_CACHE": os.environ["TASK_CACHE"]}}
        task = ray.remote(get_module_path).options(runtime_env=runtime_env)
        report([get_module_path(), ray.get(task.remote())])
    """
    env = {
        "HOME": "/proc",  # Not even root can write there.
        "RAYJOB_NODE_CACHE": f"{tmp_path}/driver",
        "TASK_CACHE": f"{tmp_path}/task",
    }
    driver_path, task_path = job(body, deps=["mdurl==0.1.1"], env=env).submit(ray).report
    assert driver_path.startswith(f"{tmp_path}/driver/")
    assert task_path.startswith(f"{tmp_path}/task/")


# Secrets


def test_missing_secret_is_rejected(job, ray):
    job("pass", secrets=["TOKEN", "OPTIONAL?"]).submit(ray).assert_failed(2, "TOKEN", "not set")


def test_secrets_reach_driver_and_workers_and_nothing_else(job, oldest_or_current_ray, tmp_path):
    body = """
        import hashlib, ray, subprocess
        def probe():
            values = [os.environ["TOKEN"], os.environ["FROM_FILE"], open("keys/gcp.json").read()]
            command_lines = subprocess.getoutput("ps -Aww -o args")
            return {
                "hashes": [hashlib.md5(value.encode()).hexdigest() for value in values],
                "in_command_line": any(value[:12] in command_lines for value in values),
                "has_optional": "OPTIONAL" in os.environ,
            }
        ray.init()
        report([probe(), ray.get(ray.remote(probe).remote())])
    """
    suffixes = (SHELL_METACHARACTERS, "${HOME}", "")
    secrets = [f"hunter2-{os.urandom(4).hex()}-{suffix}" for suffix in suffixes]
    token, env_file_value, key_file_content = secrets
    files = {
        "vars.txt": f"\ufeff# c\r\nexport FROM_FILE='{env_file_value}'\r\n",
        "keys/gcp.json": key_file_content,
    }
    app = job(
        body,
        files,
        secrets=["TOKEN", "OPTIONAL?"],
        env_file="vars.txt",
        secret_files=["keys/gcp.json"],
    )

    result = app.submit(oldest_or_current_ray, env={"TOKEN": token})

    driver, worker = result.report
    hashes = [hashlib.md5(secret.encode()).hexdigest() for secret in secrets]
    assert driver == worker == {"hashes": hashes, "in_command_line": False, "has_optional": False}
    assert "secrets  FROM_FILE, TOKEN, keys/gcp.json" in result.stderr

    log_paths = (oldest_or_current_ray.directory / "ray/session_latest/logs").rglob("*")
    texts = {
        "output": result.stderr + result.stdout,
        "job records": json.dumps(oldest_or_current_ray.list_jobs()),
        "bundle": app.build_bundle().write(tmp_path).read_text("latin-1"),
        **{path: path.read_text("latin-1") for path in log_paths if path.is_file()},
    }
    leaks = [name for name, text in texts.items() if any(secret[:16] in text for secret in secrets)]
    assert leaks == []


def test_rays_working_dir_upload_contains_no_secret_or_linked_storage(
    job, oldest_or_current_ray, tmp_path
):
    body = """
        import ray
        ray.init(runtime_env={"working_dir": "."})
        def probe():
            open("out/written", "w").close()
            return [os.getcwd(), open("keys/a [1].json").read()]
        report(ray.get(ray.remote(probe).remote()))
    """
    storage = tmp_path / "storage"
    storage.mkdir()
    (storage / "huge").write_text("data")
    files = {"keys/a [1].json": "hunter2"}
    app = job(body, files, secret_files=["keys/a [1].json"], links={"out": str(storage)})

    task_directory, secret = app.submit(oldest_or_current_ray).report

    assert "_ray_pkg_" in task_directory
    assert secret == "hunter2"
    assert os.path.islink(f"{task_directory}/keys/a [1].json")
    assert sorted(os.listdir(storage)) == ["huge", "written"]


# Runtime environments in the job's own code


def test_a_tasks_own_runtime_env_is_added_to_the_jobs_or_rejected(job, oldest_or_current_ray):
    body = """
        import ray, tempfile
        from ray._private.runtime_env import packaging
        ray.init()
        directory = tempfile.mkdtemp()
        open(directory + "/uploaded.py", "w").close()
        uri = f"gcs://uploaded_{os.getpid()}.zip"
        parameters = packaging.upload_package_if_needed.__code__.co_varnames
        options = {"include_gitignore": False} if "include_gitignore" in parameters else {}
        packaging.upload_package_if_needed(uri, tempfile.mkdtemp(), directory, **options)
        packaging.pin_runtime_env_uri(uri)

        @ray.remote
        def probe():
            import helpers, six, uploaded
            return {"six": six.__version__, "runs_in_upload": os.path.exists("uploaded.py")}
        def run_probe(**runtime_env):
            try:
                return ray.get(probe.options(runtime_env=runtime_env).remote())
            except RuntimeError as error:
                return str(error)
        report({
            "working_dir": run_probe(working_dir=uri),
            "py_modules": run_probe(py_modules=[uri]),
            # The effect of Ray's `pip` field on a worker. These nodes have no pip.
            "pip": run_probe(env_vars={"VIRTUAL_ENV": "/session/runtime_resources/pip/1/virtualenv"}),
        })
    """
    report = (
        job(body, {"helpers.py": ""}, deps=["six==1.15.0"]).submit(oldest_or_current_ray).report
    )
    assert report["working_dir"] == {"six": "1.15.0", "runs_in_upload": True}
    assert report["py_modules"] == {"six": "1.15.0", "runs_in_upload": False}
    assert "uv add" in report["pip"]


def test_a_task_under_a_profiler_gets_the_environment_and_one_with_uv_is_rejected(job, ray):
    body = """
        import ray
        ray.init()
        @ray.remote
        def probe():
            import six
            return [six.__version__, os.environ["KEY"]]
        # The effect of Ray's `nsight` field on a worker, without the profiler.
        report(ray.get(probe.options(runtime_env={"py_executable": "env python"}).remote()))
        ray.get(probe.options(runtime_env={"uv": ["six"]}).remote())
    """
    result = job(body, deps=["six==1.15.0"], secrets=["KEY"]).submit(ray, env={"KEY": "k"})
    assert 'REPORT ["1.15.0", "k"]' in result.stdout
    assert "uv add" in result.stderr


def test_runtime_env_passed_to_ray_init_takes_precedence(job, oldest_or_current_ray):
    body = """
        import ray
        open("late.txt", "w").write("written by the driver")
        def setup_hook():
            os.environ["HOOK"] = "called"
        env_vars = {**os.environ, "SOURCE": "script"}
        ray.init(runtime_env={"working_dir": ".", "env_vars": env_vars, "worker_process_setup_hook": setup_hook})
        def probe():
            import six
            return {
                "six": six.__version__,
                "SOURCE": os.environ["SOURCE"],
                "HOOK": os.environ["HOOK"],
                "late.txt": open("late.txt").read(),
            }
        report(ray.get(ray.remote(probe).remote()))
    """
    app = job(body, deps=["six==1.15.0"], env={"SOURCE": "settings"})
    assert app.submit(oldest_or_current_ray).report == {
        "six": "1.15.0",
        "SOURCE": "script",
        "HOOK": "called",
        "late.txt": "written by the driver",
    }


def test_detached_actor_restarts_in_its_own_environment(job, ray):
    create_actor = """
        import ray
        ray.init(namespace="detached")
        @ray.remote(max_restarts=1, max_task_retries=-1)
        class Actor:
            def probe(self):
                import six
                return {"six": six.__version__, "secret": os.environ["KEY"], "pid": os.getpid()}
        actor = Actor.options(name="actor", lifetime="detached").remote()
        report(ray.get(actor.probe.remote()))
    """
    restart_actor = """
        import ray, six
        ray.init(namespace="detached")
        os.kill(int(sys.argv[1]), 9)
        actor = ray.get_actor("actor")
        report([six.__version__, ray.get(actor.probe.remote())])
        ray.kill(actor)
    """
    first_app = job(create_actor, deps=["six==1.14.0"], secrets=["KEY"])
    original_pid = first_app.submit(ray, env={"KEY": "k"}).report["pid"]

    second_app = job(restart_actor, deps=["six==1.15.0"])
    result = second_app.submit(ray, "--", "python", "main.py", str(original_pid))

    driver_six_version, restarted_actor = result.report
    assert driver_six_version == "1.15.0"
    assert restarted_actor["pid"] != original_pid
    assert restarted_actor["six"] == "1.14.0"
    assert restarted_actor["secret"] == "k"


# Commands and flags


def test_ctrl_c_detaches_and_a_later_stop_sends_one_sigterm(job, ray):
    body = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: (print("saving"), time.sleep(0.3), sys.exit(0)))
        print("ready"); time.sleep(300)
    """
    app = job(body)
    with app.start_submit(ray) as client:
        assert client.stdout.readline() == "ready\n"
        client.send_signal(signal.SIGINT)
        assert "rayjob stop app-" in client.stderr.read()
    assert client.returncode == 130
    assert run_on_cluster(app, ray, "status", "--json").json["status"] == "RUNNING"
    usage = wait_until(lambda: run_on_cluster(app, ray, "status", "--json").json["usage"])
    assert 0 < usage["memory_bytes"] <= usage["peak_memory_bytes"]

    threading.Timer(1.5, run_on_cluster, args=(app, ray, "stop")).start()
    logs = run_on_cluster(app, ray, "logs", "-f").assert_failed(143, "stopped")
    assert logs.stdout == "ready\nsaving\n"


def test_job_commands_work_on_a_job_submitted_without_rayjob(project, oldest_or_current_ray):
    ray = oldest_or_current_ray
    argv = [ray.venv / "bin/ray", "job", "submit", "--address", ray.url, "--no-wait"]
    argv += ["--submission-id", "foreign", "--", "sh", "-c", "echo hello; exit 4"]
    auth_mode = "token" if ray.token else "disabled"
    run_command(*argv, env={**ray.env, "RAY_AUTH_MODE": auth_mode})
    app = project()

    def run_rayjob(*arguments):
        return run_on_cluster(app, ray, *arguments)

    assert run_rayjob("wait", "foreign").exit_code == 4
    assert "hello\n" in run_rayjob("logs", "foreign").ok.stdout
    assert "exit code  4" in run_rayjob("status", "foreign").ok.stdout
    assert "foreign" in run_rayjob("list").ok.stdout
    assert run_rayjob("list", "--json", "-n", "1").json[0]["exit_code"] == 4
    assert run_rayjob("stop", "foreign", "--json").ok.json["status"] == "FAILED"


def test_status_of_an_unknown_job_fails(project, oldest_or_current_ray):
    run_on_cluster(project(), oldest_or_current_ray, "status", "nonesuch").assert_failed(
        125, "knows no job"
    )


def test_the_same_submission_id_attaches_only_to_an_identical_job(job, ray):
    app = job("print(time.time())")
    assert app.submit(ray, "--submission-id", "once", "--no-wait").ok.stdout == "once\n"

    attached = app.submit(ray, "--submission-id", "once").ok
    assert "attaching" in attached.stderr
    assert attached.stdout == run_on_cluster(app, ray, "logs", "once").stdout

    with FaultProxy(ray) as proxy:
        result = app.submit(proxy, "--submission-id", "once", "--env", "A=1")
    result.assert_failed(2, "other settings")
    assert {method for method, *_ in proxy.requests} == {"GET"}

    app.write({"main.py": "pass"})
    app.submit(ray, "--submission-id", "once").assert_failed(2, "another bundle")


def test_submission_id_with_a_slash_is_rejected(job, ray):
    job("pass").submit(ray, "--submission-id", "../x").assert_failed(2, "submission ID")


def test_flags_of_ray_job_submit_are_supported(job, ray):
    body = """
        import six
        report({"A": os.environ["A"], "directory": os.path.basename(os.getcwd()), "files": os.listdir()})
    """
    files = {
        "sub/run.py": create_job_source(body),
        "sub/skip.txt": "",
        "env.yaml": "env_vars: {A: 'x${NOPE}'}\npip: [six]\nexcludes: [skip.txt]",
    }
    flags = ["--working-dir", "sub", "--runtime-env", "env.yaml", "--job-id", "migrated", "-v"]
    flags += ["--metadata-json", '{"team": "ml"}', "--entrypoint-memory", "1000000"]
    flags += ["--log-style", "record"]
    result = job("pass", files).submit(ray, *flags, "--", "python", "run.py")
    assert result.report == {"A": "x", "directory": "sub", "files": ["run.py"]}
    assert ray.get_json("/api/jobs/migrated")["metadata"]["team"] == "ml"


def test_parameter_sweep_uploads_its_bundle_once(job, ray, monkeypatch):
    job_count = 4
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.token)
    app = job("print(int(sys.argv[1]) ** 2)", {"unique.txt": os.urandom(8)})
    uploaded_names = []
    with rayjob.connect(address=ray.url, project=app.directory) as cluster:
        bundle = app.build_bundle(cluster=cluster)
        dashboard = get_dashboard(cluster)
        put_object = dashboard.put_object

        def record_upload(name, *arguments):
            uploaded_names.append(name)
            return put_object(name, *arguments)

        monkeypatch.setattr(dashboard, "put_object", record_upload)
        jobs = [
            rayjob.submit(args=[str(number)], bundle=bundle, cluster=cluster)
            for number in range(job_count)
        ]

        output = io.BytesIO()
        assert jobs[0].wait(output).exit_code == 0
        assert output.getvalue() == b"0\n"
        assert [job.wait().status for job in jobs] == ["SUCCEEDED"] * job_count
        listed_ids = [job.id for job in cluster.jobs(mine=True, status="succeeded")]
        assert listed_ids[-job_count:] == [job.id for job in jobs]
        assert [int(job.logs()) for job in jobs] == [number**2 for number in range(job_count)]
    assert len(uploaded_names) == len(set(uploaded_names))
    assert sum(name.startswith("rayjob_job") for name in uploaded_names) == job_count


def test_doctor_reports_on_the_project_and_each_node(job, ray):
    app = job("pass", deps=["six==1.15.0"])
    output = run_on_cluster(app, ray, "doctor", env={"RAY_CONTAINER_RUNTIME": "docker"}).ok.stdout
    assert "lock: up to date" in output
    assert "(127.0.0.1): Python 3." in output
    assert "free" in output
    assert "reaches" in output
    assert "jobs' files take" in output
    assert "RAY_CONTAINER_RUNTIME is set, but Ray has no such variable" in output


def test_doctor_gives_a_fix_for_each_problem(job, ray):
    app = job("pass", deps=["six==1.15.0"])
    app.data["project"]["dependencies"] = []
    app.update_settings(secrets=["ABSENT"], image="nonesuch", container_engine="docker")
    result = run_on_cluster(app, ray, "doctor")
    assert result.exit_code == 1
    assert "fix: export ABSENT" in result.stdout
    assert "fix: run `uv lock`" in result.stdout
    assert "docker" in result.stdout
