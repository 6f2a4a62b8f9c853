"""Object stores and RayJob manifests, with a local S3 server and a real Ray node."""

import io
import json
import re
import shlex
import subprocess
import sys
import time
import zipfile
from types import SimpleNamespace

import boto3
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.clusters import CURRENT_RAY, RayCluster, get_ray_venv, is_listening, wait_until
from support.projects import REPOSITORY, run_cli, run_command

from rayjob.cluster import object_store, watchdog
from rayjob.cluster.local import iter_free_ports
from rayjob.config.loader import Request
from rayjob.errors import ClusterError
from rayjob.history import remote
from rayjob.history.lookup import find_entry
from rayjob.history.rerun import create_rerun_request
from rayjob.job import records
from rayjob.job.output import write_stored_log
from rayjob.job.records import StoredRun
from rayjob.job.stored_jobs import find_stored_run, list_stored_jobs
from rayjob.kuberay.resources import dump_yaml
from rayjob.node.results import log_upload
from rayjob.protocol import codec
from rayjob.protocol.channel import get_start_marker
from rayjob.protocol.run_record import Attempt, RunRecord
from rayjob.protocol.spec import Spec

pytestmark = pytest.mark.xdist_group("object-store")

STORE_URL = "s3://bucket/team/uploads"
SHELL_METACHARACTERS = "a $HOME `id` \"d\" 'q' \\ && é"
JOB_SOURCE = """
    import ray
    def describe_environment():
        import helpers, six
        return [six.__version__, os.environ["KEY"], os.environ.get("TEXT"), open("data.txt").read()]
    ray.init()
    report({
        "arguments": sys.argv[1:],
        "driver": describe_environment(),
        "worker": ray.get(ray.remote(describe_environment).remote()),
    })
    open("data.txt", "w").write("rewritten")
"""
JOB_FILES = {"helpers.py": "", "data.txt": "data"}
REMOVE_METADATA = """
import json, sys
from ray._raylet import GcsClient
client = GcsClient(address=f"127.0.0.1:{sys.argv[1]}")
key = b"_ray_internal_job_info_app-2-works"
record = {**json.loads(client.internal_kv_get(key, b"job")), "metadata": {}}
client.internal_kv_put(key, json.dumps(record).encode(), True, b"job")
"""
TEMPLATE = """
kind: RayJob
metadata: {name: nightly, labels: {team: "1e3"}}
spec:
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: "env_vars: {FROM_TEMPLATE: value}"
  metadata: {from: template}
  entrypointNumGpus: 2
  entrypointResources: '{"disk": 3}'
  rayClusterSpec: {headGroupSpec: {template: {spec: {containers: [{name: head, image: ray}]}}}}
"""


@pytest.fixture(scope="module")
def s3_env():
    """Start an S3 server, and set and yield the environment variables that select it."""
    port = next(iter_free_ports())
    argv = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = watchdog.start_process(argv, subprocess.DEVNULL)
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        wait_until(lambda: is_listening(port))
        yield env
    watchdog.stop_process(server)


@pytest.fixture(scope="module")
def bucket(s3_env):
    return boto3.resource("s3").create_bucket(Bucket="bucket")


@pytest.fixture(scope="module")
def cluster(s3_env, bucket):
    """A cluster that can read the store, and has a secret in its nodes' environment."""
    venv = get_ray_venv(CURRENT_RAY, "boto3")
    with RayCluster(venv, env={**s3_env, "KEY": "from the pod"}) as ray:
        yield ray


@pytest.fixture(scope="module")
def templated_manifest(shared_project, bucket):
    app = shared_project(entrypoint="true", files={"t.yaml": TEMPLATE}, resources={"disk": 1})
    return run_manifest(app, "--template", "t.yaml", "--json").ok.json


def run_manifest(app, *arguments, env=None):
    return app.run_cli("manifest", "--store", STORE_URL, *arguments, env=env)


def read_objects(bucket):
    return {item.key: item.get()["Body"].read() for item in bucket.objects.all()}


def get_modification_times(bucket):
    return {item.key: item.last_modified for item in bucket.objects.all()}


def put_record(bucket, store_name, job_id):
    """Store the record of a running job whose run ID is `abcdef`, and return the store's URL."""
    record = RunRecord(format=1, run_id="abcdef", attempts=(Attempt(),))
    bucket.put_object(Key=f"{store_name}/outputs/{job_id}/listing", Body=codec.dumps(record))
    return f"s3://bucket/{store_name}"


def get_nonce(manifest):
    working_dir = yaml.safe_load(manifest["spec"]["runtimeEnvYAML"])["working_dir"]
    return re.search("[0-9a-f]{16}", working_dir)[0]


def submit_as_operator(cluster, spec, job_id, *flags):
    """Run the shell command that KubeRay builds for `spec`, and return its output."""
    # KubeRay quotes JSON as Go's strconv.Quote does, and inserts the entrypoint unquoted.
    runtime_env = json.dumps(json.dumps(yaml.safe_load(spec["runtimeEnvYAML"])))
    command = f"{cluster.venv}/bin/ray job submit --address {cluster.url} {' '.join(flags)}"
    command += f" --runtime-env-json {runtime_env} --submission-id {job_id}"
    command += f" --entrypoint-num-cpus {spec['entrypointNumCpus']:f} -- {spec['entrypoint']} ;"
    return run_command("bash", "-ce", command, env={**cluster.env, "RAY_AUTH_MODE": "token"})


@pytest.mark.slow
def test_store_receives_each_upload_once_and_no_secrets(job, bucket, cluster):
    clusters = {"c": {"address": cluster.url, "store": STORE_URL}}
    app = job(JOB_SOURCE, JOB_FILES, deps=["six==1.15.0"], secrets=["KEY"], clusters=clusters)
    env = {**cluster.env, "KEY": "hunter2"}
    report = app.run_cli("submit", env=env).report
    assert report["driver"] == ["1.15.0", "hunter2", None, "data"]
    assert report["worker"] == report["driver"]

    times_before = get_modification_times(bucket)
    assert app.run_cli("submit", env=env).exit_code == 0
    changed_keys = [key for key, _ in get_modification_times(bucket).items() - times_before.items()]
    upload_keys = [key for key in changed_keys if not re.search("/(history|outputs)/", key)]
    assert [key.rpartition("_")[0] for key in upload_keys] == ["team/uploads/rayjob_job"]
    job_id = cluster.list_jobs()[-1]["submission_id"]
    assert read_objects(bucket)[f"team/uploads/outputs/{job_id}/listing"]
    assert not any(b"hunter2" in content for content in read_objects(bucket).values())

    py_modules = cluster.list_jobs()[0]["runtime_env"]["py_modules"]
    (secrets_uri,) = [uri for uri in py_modules if uri.startswith("gcs://")]
    secrets_name = secrets_uri.removeprefix("gcs://")
    assert not any(key.endswith(secrets_name) for key in read_objects(bucket))


@pytest.mark.slow
def test_job_that_only_the_store_has_is_an_input_and_can_be_resumed(project, cluster):
    clusters = {"c": {"address": cluster.url, "store": STORE_URL}}
    jobs = {"write": {"entrypoint": "sh -c 'echo 1 >a; touch -d @1000 a b'", "outputs": ["a"]}}
    app = project(clusters=clusters, jobs=jobs).lock()
    job_id = app.run_cli("submit", "write", "--json", env=cluster.env).ok.json["id"]
    assert app.run_cli("delete", job_id, env=cluster.env).ok

    flags = ["--resume", "--input", "write:a:named", "--input", f"{job_id}:a:by-id"]
    script = "cat a named by-id; stat -c %Y a named"
    run = app.run_cli("rerun", *flags, "--", "sh", "-c", script, env=cluster.env).ok
    assert run.stdout.split() == ["1", "1", "1", "1000", "1000"]


@pytest.mark.slow
def test_scheduled_runs_are_read_from_the_store_alone(job, bucket, cluster, closed_url, tmp_path):
    source = (
        JOB_SOURCE
        + """
    open("id.txt", "w").write(os.environ["RAYJOB_ID"])
    print("last line")
    sys.exit(3 if os.environ["RAYJOB_ID"].endswith("fails") else 0)
    """
    )
    template = "spec: {metadata: {team: $ml}, runtimeEnvYAML: 'env_vars: {TEXT: unused, A: b}'}"
    app = job(
        source,
        {**JOB_FILES, "t.yaml": template},
        deps=["six==1.15.0"],
        secrets=["KEY"],
        env={"TEXT": SHELL_METACHARACTERS},
        num_cpus=0.25,
        outputs=["*.txt"],
    )
    flags = ["--ray-cluster", "shared", "--template", "t.yaml", "--schedule", "@daily"]
    argv = ["python", "main.py", SHELL_METACHARACTERS]
    manifest = run_manifest(app, *flags, "--", *argv, env={"KEY": "hunter2"}).ok.stdout
    assert "hunter2" not in manifest
    spec = yaml.safe_load(manifest)["spec"]["jobTemplate"]
    submit_as_operator(cluster, spec, "app-1-fails", "--no-wait")
    submit_as_operator(cluster, spec, "app-2-works")
    wait_until(lambda: cluster.get_json("/api/jobs/app-1-fails")["status"] == "FAILED")
    assert cluster.get_json("/api/jobs/app-2-works")["metadata"]["team"] == "$ml"

    # Another client's job has the ID of a job in the store.
    store_url = put_record(bucket, "foreign", "foreign")
    command = [f"{cluster.venv}/bin/ray", "job", "submit", "--address", cluster.url, "--no-wait"]
    env = {**cluster.env, "RAY_AUTH_MODE": "token"}
    run_command(*command, "--submission-id", "foreign", "--", "true", env=env)
    arguments = ["foreign", "--address", cluster.url, "--store", store_url]
    assert store_url not in app.run_cli("pull", *arguments, env=cluster.env).stderr

    # KubeRay 1.5 and 1.6 dropped the metadata of rayjob 0.2.0's manifests.
    run_command(f"{cluster.venv}/bin/python", "-c", REMOVE_METADATA, cluster._gcs_port, env=env)
    arguments = ["works", "--address", cluster.url, "--store", STORE_URL]
    assert app.run_cli("pull", *arguments, env=cluster.env).ok
    assert (app / "rayjob-runs/app-2-works/id.txt").read_text() == "app-2-works"

    # Another user, who has neither the project nor the cluster.
    def run_elsewhere(command, *arguments, address=closed_url):
        flags = ["--store", STORE_URL, *(["--address", address] if address else [])]
        env = {**cluster.env, "KEY": "local", "RAYJOB_HISTORY_DIR": str(tmp_path / "history")}
        return run_cli(command, *flags, *arguments, cwd=tmp_path, env=env)

    jobs = run_elsewhere("list", "--metadata", "team=$ml", "--json", address=None).ok.json
    exit_codes = {job["id"]: job["exit_code"] for job in jobs}
    assert exit_codes == {"app-1-fails": 3, "app-2-works": 0}
    status = run_elsewhere("status", "fails", "--json").ok.json
    assert (status["status"], shlex.split(status["command"])) == ("FAILED", argv)

    logs = run_elsewhere("logs", "app-2-works", address=None).ok
    assert logs.report["arguments"] == [SHELL_METACHARACTERS]
    assert logs.report["driver"] == ["1.15.0", "*" * 12, SHELL_METACHARACTERS, "data"]
    assert not any(b"from the pod" in content for content in read_objects(bucket).values())
    assert logs.report["worker"] == logs.report["driver"]
    assert logs.stdout.endswith("last line\n")
    assert run_elsewhere("logs", "fails", "--follow").exit_code == 3

    for job_id in exit_codes:
        assert run_elsewhere("pull", job_id).ok
        assert (tmp_path / "rayjob-runs" / job_id / "id.txt").read_text() == job_id

    run_elsewhere("rerun", "fails", address=None).assert_failed(2, "--cluster or --address")
    assert app.run_cli("delete", "app-1-fails", "--address", cluster.url, env=cluster.env).ok
    arguments = ["fails", "--resume", "--", "sh", "-c", "cat id.txt; echo $A $KEY"]
    rerun = run_elsewhere("rerun", *arguments, address=cluster.url).ok
    assert rerun.stdout == "app-1-failsb local\n"


@pytest.mark.slow
def test_store_has_the_output_so_far_of_a_run_without_an_end(job, cluster, closed_url):
    source = 'open("a.pt", "w").write("x"); print("started", flush=True); time.sleep(300)'
    app = job(source, num_cpus=1, outputs=["*.pt"])
    spec = run_manifest(app, "--ray-cluster", "shared", "--json").ok.json["spec"]
    submit_as_operator(cluster, spec, "unfinished", "--no-wait")

    def is_stored():
        run = StoredRun(STORE_URL, "unfinished", "")
        return run.record and run.record.files and b"started" in b"".join(run.read_log())

    try:
        wait_until(is_stored)
        arguments = ["unfinished", "--address", closed_url, "--store", STORE_URL]
        assert app.run_cli("status", *arguments, "--json").ok.json["status"] == "UNKNOWN"
        logs = app.run_cli("logs", *arguments).ok
        assert logs.stdout == "started\n"
        assert "may be incomplete" in logs.stderr
        app.run_cli("pull", *arguments).assert_failed(125, "never copied")
        assert (app / "rayjob-runs/unfinished/a.pt").read_text() == "x"
    finally:
        assert app.run_cli("stop", "unfinished", "--address", cluster.url, env=cluster.env).ok


@pytest.mark.slow
def test_outputs_of_a_stopped_job_are_not_attributed_to_a_job_that_reuses_its_id(job, cluster):
    source = """
        for name in sys.argv[1:]:
            open(name, "w").write("x")
        print("started")
        time.sleep(300 * len(sys.argv[1:]))
    """
    clusters = {"c": {"address": cluster.url, "store": STORE_URL}}
    app = job(source, outputs=["*.pt"], clusters=clusters)
    arguments = ["--cluster", "c", "--submission-id", "reused", "--", "--a.pt"]
    with app.start_submit(cluster, *arguments, address=False) as client:
        assert client.stdout.readline() == "started\n"
        assert app.run_cli("stop", "reused", env=cluster.env).exit_code == 0
        client.communicate()
    assert client.returncode == 143
    assert (app / "rayjob-runs/reused/--a.pt").read_text() == "x"

    first_run_id = cluster.get_json("/api/jobs/reused")["metadata"]["rayjob.run"][:6]
    assert app.run_cli("delete", "reused", env=cluster.env).exit_code == 0
    second_run = app.run_cli("submit", "--submission-id", "reused", env=cluster.env).ok
    assert "outputs  nothing" in second_run.stderr

    pull = app.run_cli("pull", f"reused@{first_run_id}", "-o", "first", env=cluster.env)
    assert pull.exit_code == 0
    assert (app / "first/--a.pt").read_text() == "x"


@pytest.mark.slow
def test_job_fails_if_its_outputs_cannot_be_stored(job, cluster):
    source = """
        import boto3
        open("model.pt", "w").write("x")
        bucket = boto3.resource("s3").Bucket("temporary")
        bucket.objects.all().delete()
        bucket.delete()
    """
    boto3.resource("s3").create_bucket(Bucket="temporary")
    clusters = {"c": {"address": cluster.url, "store": "s3://temporary", "provided": ["boto3"]}}
    result = job(source, outputs=["*.pt"], clusters=clusters).run_cli("submit", env=cluster.env)
    result.assert_failed(125, "failed  in outputs", "could not all be collected", "s3://temporary")


def test_manifest_preserves_the_template(templated_manifest):
    template = yaml.safe_load(TEMPLATE)
    spec = templated_manifest["spec"]
    assert templated_manifest["metadata"] == {"name": "nightly", "labels": {"team": "1e3"}}
    assert spec["rayClusterSpec"] == template["spec"]["rayClusterSpec"]
    assert yaml.safe_load(spec["runtimeEnvYAML"])["env_vars"]["FROM_TEMPLATE"] == "value"


def test_manifest_reserves_custom_resources(templated_manifest):
    assert json.loads(templated_manifest["spec"]["entrypointResources"]) == {"disk": 1}


def test_manifest_refers_to_uploads_in_the_store(templated_manifest, bucket):
    runtime_env = yaml.safe_load(templated_manifest["spec"]["runtimeEnvYAML"])
    uris = {runtime_env["working_dir"], *runtime_env["py_modules"]}
    assert uris <= {f"s3://bucket/{key}" for key in read_objects(bucket)}


def test_manifest_has_no_field_for_metadata(templated_manifest):
    assert "metadata" not in templated_manifest["spec"]


@pytest.mark.slow
def test_manifest_depends_only_on_the_job(project, bucket, tmp_path):
    app = project(backend="uv_build", entrypoint="true").lock()
    app.commit()
    manifest = run_manifest(app, "--ray-cluster", "c").ok.stdout
    keys = set(read_objects(bucket))

    clone = tmp_path / "elsewhere"
    app.run_git("clone", "-q", ".", clone)
    directories = {name: str(tmp_path / name) for name in ("XDG_DATA_HOME", "RAYJOB_CACHE_DIR")}
    arguments = ["manifest", "--store", STORE_URL, "--ray-cluster", "c"]
    env = {"LOGNAME": "other", "TZ": "Asia/Tokyo", **directories}
    assert run_cli(*arguments, cwd=clone, env=env).ok.stdout == manifest
    assert set(read_objects(bucket)) == keys

    changed = run_manifest(app, "--ray-cluster", "c", "--env", "A=1", "--json").ok.json
    assert changed["metadata"]["name"] not in manifest
    assert yaml.safe_load(changed["spec"]["runtimeEnvYAML"])["working_dir"] not in manifest


@pytest.mark.slow
def test_manifests_for_two_clusters_do_not_share_a_record(project, bucket):
    clusters = {name: {"address": f"http://{name}.invalid:8265"} for name in ("test", "live")}
    app = project(entrypoint="true", clusters=clusters).lock()
    flags = ["--ray-cluster", "c", "--json", "--cluster"]
    assert len({get_nonce(run_manifest(app, *flags, name).ok.json) for name in clusters}) == 2


def test_rerun_reserves_what_the_template_reserved(templated_manifest):
    key = remote.get_manifest_key(get_nonce(templated_manifest))
    with remote.download_entry(object_store.ObjectStore(STORE_URL), key) as entry:
        settings = create_rerun_request(entry, Request(), is_connected=True).config.settings
    spec = templated_manifest["spec"]
    assert settings.num_gpus == spec["entrypointNumGpus"] == 2
    assert settings.resources == json.loads(spec["entrypointResources"])


@pytest.mark.slow
def test_bundle_is_pinned_to_the_ray_of_the_template(project, bucket):
    template = "spec: {rayClusterSpec: {rayVersion: 2.60.0}}"
    app = project(deps=["ray"], entrypoint="true", files={"t.yaml": template}).lock()
    spec = run_manifest(app, "--template", "t.yaml", "--json").ok.json["spec"]
    uri = yaml.safe_load(spec["runtimeEnvYAML"])["working_dir"]
    with zipfile.ZipFile(io.BytesIO(read_objects(bucket)[uri.split("/", 3)[3]])) as archive:
        assert json.loads(archive.read(".rayjob.json"))["ray_version"] == "2.60.0"

    result = run_manifest(app, "--template", "t.yaml", "--ray-version", "2.61.0")
    result.assert_failed(2, "2.60.0", "2.61.0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "arguments", "expected"),
    [
        ({}, [], "--ray-cluster"),
        ({"resources": {"$(id)": 1}}, ["--ray-cluster", "c"], "shell"),
        ({"env_file": "t.yaml"}, ["--ray-cluster", "c"], "Kubernetes Secret"),
        ({"memory": "1GB"}, ["--ray-cluster", "c"], "no field for `memory`"),
    ],
)
def test_invalid_manifest_is_rejected_before_any_upload(job, bucket, settings, arguments, expected):
    objects_before = read_objects(bucket)
    app = job("pass", {"t.yaml": TEMPLATE}, **settings)
    run_manifest(app, *arguments).assert_failed(2, expected)
    assert read_objects(bucket) == objects_before


@pytest.mark.slow
def test_missing_bucket_error_names_the_bucket(job, s3_env):
    result = job("pass").run_cli("manifest", "--store", "s3://absent", "--ray-cluster", "c")
    result.assert_failed(125, "s3://absent", "fix:")


def test_run_of_a_manifest_in_format_1_opens(bucket):
    with zipfile.ZipFile(REPOSITORY / "tests/data/manifest-run-1.zip") as archive:
        for name in archive.namelist():
            bucket.put_object(Key=f"format-1/{name}", Body=archive.read(name))
        stored_record = json.loads(archive.read("outputs/app-x7k2p/listing"))

    run = find_stored_run("s3://bucket/format-1", "x7k2p")
    assert codec.to_plain(run.record) == stored_record
    assert (run.job.status, run.job.command[:5]) == ("SUCCEEDED", "sh -c")
    output = io.BytesIO()
    write_stored_log(run, output, last_lines=None)
    assert output.getvalue() == b"output\n"
    entry = find_entry("x7k2p", lambda: [run.store_url])
    assert (entry.id, entry.record.plan.spec.manifest_metadata) == (run.job.id, run.job.metadata)


def test_log_that_grows_past_several_parts_is_read_whole(bucket, tmp_path, monkeypatch):
    for module in (log_upload, records):
        monkeypatch.setattr(module, "LOG_PART_BYTES", 4)
    context = SimpleNamespace(run_id="abcdef", spec=Spec("abcdef", store_url="s3://bucket/parts"))
    put_record(bucket, "parts", "job")
    uploader = log_upload.LogUploader(context, "job", tmp_path / "log")
    for content in (b"ab", b"abcd", b"abcdefghi"):
        (tmp_path / "log").write_bytes(content)
        assert uploader.upload_new_output() == len(content)
        assert b"".join(StoredRun("s3://bucket/parts", "job", "").read_log()) == content


@pytest.fixture
def upload_log(bucket, tmp_path, monkeypatch):
    """Return a function that uploads a log as it grows, and returns each state of the copy."""

    def upload(secret, chunks):
        monkeypatch.setenv("TOKEN", secret)
        store_url = put_record(bucket, tmp_path.name, "job")
        spec = Spec("abcdef", store_url=store_url, node_secrets=("TOKEN?", "UNSET_TOKEN?"))
        context = SimpleNamespace(run_id="abcdef", spec=spec)
        uploader = log_upload.LogUploader(context, "job", tmp_path / "log")
        copies = []
        for count in range(1, len(chunks) + 1):
            (tmp_path / "log").write_bytes(b"".join(chunks[:count]))
            uploader.upload_new_output(is_final=count == len(chunks))
            copies.append(b"".join(StoredRun(store_url, "job", "").read_log()))
        return copies

    return upload


@pytest.mark.slow
def test_secret_is_masked_across_parts_and_uploads(upload_log, monkeypatch):
    for module in (log_upload, records):
        monkeypatch.setattr(module, "LOG_PART_BYTES", 6)
    copies = upload_log("hunter2\n", [b"a: hunt", b"er2, hun"])
    assert copies == [b"a: ", b"a: *******, hun"]


def test_each_line_of_a_secret_is_masked(upload_log):
    (copy,) = upload_log("{\n  private-key\n}", [b"(pid=1) {\n(pid=1)   private-key\n"])
    assert copy == b"(pid=1) {\n(pid=1)   ***********\n"


def test_short_secret_does_not_damage_the_start_marker(upload_log):
    marker = get_start_marker("abcdef")
    assert upload_log("a", [marker[:-9], marker[-9:] + b"cat"])[-1] == marker + b"c*t"


def test_part_of_an_id_does_not_select_another_job_in_a_store(bucket):
    store_url = put_record(bucket, "partial", "run-10")
    assert find_stored_run(store_url, "run-1") is None
    assert find_stored_run(store_url, "10").job_id == "run-10"


def test_damaged_record_is_an_error_and_does_not_hide_the_others(bucket):
    store_url = put_record(bucket, "damaged", "good")
    bucket.put_object(Key="damaged/outputs/bad/listing", Body=b'{"format": 1, "ru')
    with pytest.raises(ClusterError, match="record of bad"):
        find_stored_run(store_url, "bad")
    assert [job.id for job in list_stored_jobs(store_url)] == ["good"]


def test_finished_run_whose_log_is_not_in_the_store_is_reported(bucket):
    attempts = (Attempt(ended=1, exit_status=0),)
    record = RunRecord(1, "abcdef", metadata={"rayjob.command": "a"}, attempts=attempts, log_size=9)
    bucket.put_object(Key="expired/outputs/job/listing", Body=codec.dumps(record))
    with pytest.raises(ClusterError, match="only the first 0 bytes"):
        write_stored_log(StoredRun("s3://bucket/expired", "job", ""), io.BytesIO(), None)


def test_retaining_an_old_object_updates_its_modification_time(bucket, monkeypatch):
    store = object_store.ObjectStore(STORE_URL)
    store.put_object("old.zip", lambda: [b"data"], 4)
    upload_time = bucket.Object("team/uploads/old.zip").last_modified
    wait_until(lambda: time.time() > upload_time.timestamp() + 1)
    monkeypatch.setattr(object_store, "TOUCH_AFTER_SECONDS", 0)

    assert store.retain_object("old.zip")

    retained_object = bucket.Object("team/uploads/old.zip")
    assert retained_object.last_modified > upload_time
    assert retained_object.get()["Body"].read() == b"data"


def test_retaining_a_missing_object_returns_false(bucket):
    assert not object_store.ObjectStore(STORE_URL).retain_object("absent.zip")


@given(st.dictionaries(st.text(), st.text(), max_size=3))
def test_strings_survive_a_yaml_round_trip(mapping):
    assert yaml.safe_load(dump_yaml({"mapping": mapping})) == {"mapping": mapping}
