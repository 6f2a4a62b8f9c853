"""Each private behaviour of Ray that a node relies on, on every supported Ray version.

Some can be observed only in a complete job, and are checked in tests/integration/.
docs/reference/ray-internals.md names the test for each.
"""

from pathlib import Path

import pytest
from packaging.version import Version
from support.clusters import CURRENT_RAY, parametrize_ray_versions
from support.projects import Project, create_job_source

pytestmark = pytest.mark.slow

PROBE = """
    import pathlib, runpy, ray
    job_config = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])
    ray.init()
    session_directory = pathlib.Path(ray._private.worker.global_worker.node.get_session_dir_path())
    working_dir_name = job_config["runtime_env"]["working_dir"].rpartition("/")[2][:-len(".zip")]
    working_dir = session_directory / "runtime_resources/working_dir_files" / working_dir_name
    runpy.run_path(str(working_dir / ".rayjob/__main__.py"), run_name="rayjob_task")
    from rayjob_node.node import ray_internals, uploads

    job_id = ray_internals.JobConfig.from_environment().job_id
    nonce = job_config["metadata"]["rayjob.run"]
    upload_uri = job_config["runtime_env"]["py_modules"][0]
    gcs_address = os.environ["RAY_ADDRESS"]
    store = ray_internals.KeyValueStore(gcs_address)
    store.put("gcs://rayjob_probe", b"content")
    fetched = uploads.fetch_upload(upload_uri, pathlib.Path("fetched").absolute(), gcs_address)
    report({
        "ray_version": ray.__version__,
        "ray_node_id": ray.get_runtime_context().get_node_id(),
        "ray_session_directory": str(session_directory),
        "driver_state_directory": os.environ["RAYJOB_JOB"],
        "worker_state_directory": ray.get(ray.remote(lambda: os.environ["RAYJOB_JOB"]).remote()),
        "session_directory": str(ray_internals.get_session_directory(working_dir)),
        "is_working_dir_recognized": ray_internals.is_unpacked_by_ray(str(working_dir)),
        "is_upload_unpacked": bool(uploads.find_unpacked_upload(upload_uri, session_directory)),
        "fetched_files": os.listdir(fetched),
        "node_id": ray_internals.get_node_id(),
        "node_address": ray_internals.get_node_address(),
        "is_head_node": ray_internals.is_head_node(),
        "worker_script": str(ray_internals.get_worker_script()),
        "log": (session_directory / f"logs/job-driver-{job_id}.log").read_text(),
        "upload_signature": store.get(upload_uri)[:2].decode(),
        "popped_upload": store.pop_upload("rayjob_probe").decode(),
        "node_ids": store.list_node_ids(),
        "job_record": json.loads(store.get("_ray_internal_job_info_" + job_id, b"job")),
        "is_job_running": ray_internals.JobStatusReader(gcs_address, nonce).is_running(),
        "is_unknown_job_running": ray_internals.JobStatusReader(gcs_address, "nonesuch").is_running(),
    })
"""
CURRENT_RAY_IN_ONE_GROUP = pytest.param(CURRENT_RAY, marks=pytest.mark.xdist_group("ray-internals"))


@pytest.fixture(scope="module", params=[CURRENT_RAY_IN_ONE_GROUP, *parametrize_ray_versions()[1:]])
def probe(request, clusters, tmp_path_factory):
    """The values that `PROBE` reports, from one job for each Ray version."""
    files = {"main.py": create_job_source(PROBE)}
    app = Project(tmp_path_factory.mktemp("probe"), "app", files=files).lock()
    return app.submit(clusters(request.param), "--", "python", "main.py").report


def test_ray_reads_job_config_from_environment(probe):
    assert probe["worker_state_directory"] == probe["driver_state_directory"]


def test_working_dir_is_three_levels_below_session_directory(probe):
    assert probe["session_directory"] == probe["ray_session_directory"]
    assert probe["is_working_dir_recognized"]


def test_py_modules_are_unpacked_under_a_known_name(probe):
    assert probe["is_upload_unpacked"]


def test_download_and_unpack_package_fetches_an_upload(probe):
    assert "index.json" in probe["fetched_files"]


def test_raylet_command_line_describes_the_node(probe):
    assert probe["node_id"] == probe["ray_node_id"]
    assert probe["node_address"] == "127.0.0.1"
    assert probe["is_head_node"]


def test_worker_script_is_at_the_known_path(probe):
    assert Path(probe["worker_script"]).is_file()


def test_entrypoint_is_logged_from_ray_2_52(probe):
    expected = Version(probe["ray_version"]) >= Version("2.52")
    assert ("Running entrypoint" in probe["log"]) == expected


def test_key_value_store_has_uploads_under_their_uris(probe):
    assert probe["upload_signature"] == "PK"
    assert probe["popped_upload"] == "content"


def test_gcs_client_lists_the_nodes(probe):
    assert probe["node_ids"] == [probe["ray_node_id"]]


def test_key_value_store_has_the_job_record_as_json(probe):
    assert probe["job_record"]["status"] == "RUNNING"


def test_job_record_can_be_found_by_nonce(probe):
    assert probe["is_job_running"]
    assert not probe["is_unknown_job_running"]
