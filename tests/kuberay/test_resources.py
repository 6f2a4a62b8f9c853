"""Templates, names and the shape of RayJobs and RayCronJobs."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.errors import ConfigError
from rayjob.job.plan import Plan, create_id_prefix
from rayjob.kuberay.resources import ManifestOptions, Template, create_resource
from rayjob.protocol.spec import Spec

OWN_CLUSTER = "rayClusterSpec: {headGroupSpec: {}}"


def create_document(plan_id="app-abc123", job="", **options):
    plan = Plan(plan_id, Spec("nonce", store_url="s3://bucket"), metadata={"rayjob.job": job})
    return create_resource(Template.create(ManifestOptions(**options), None), plan)


@pytest.fixture
def write_template(tmp_path):
    def write(text):
        (tmp_path / "t.yaml").write_text(text)
        return tmp_path / "t.yaml"

    return write


def test_schedule_wraps_the_spec_of_the_ray_job():
    document = create_document(ray_cluster="c", schedule="0 3 * * *", time_zone="UTC")
    assert document["kind"] == "RayCronJob"
    job_spec = create_document(ray_cluster="c")["spec"]
    assert document["spec"] == {"schedule": "0 3 * * *", "timeZone": "UTC", "jobTemplate": job_spec}


def test_scheduled_runs_delete_their_clusters_by_default(write_template):
    document = create_document(
        template=write_template(f"spec: {{{OWN_CLUSTER}}}"), schedule="@daily"
    )
    assert document["spec"]["jobTemplate"]["shutdownAfterJobFinishes"]


@given(st.text("aZ9-_. ", max_size=70), st.sampled_from([(None, 47), ("@daily", 36)]))
def test_default_name_is_valid_and_changes_with_the_job_unless_scheduled(project_name, case):
    schedule, max_length = case
    plan_ids = [
        f"{create_id_prefix(project_name, None)}-{digest}" for digest in ("0a0a0a", "1b1b1b")
    ]
    documents = [create_document(each, ray_cluster="c", schedule=schedule) for each in plan_ids]
    name, next_name = (document["metadata"]["name"] for document in documents)
    assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name)
    assert len(name) <= max_length
    assert (name == next_name) == bool(schedule)


def test_schedules_of_two_jobs_with_long_names_have_different_names():
    first, second = (
        create_document(f"{'long' * 15}-abc123", job, ray_cluster="c", schedule="@daily")
        for job in ("train", "evaluate")
    )
    assert first["metadata"]["name"] != second["metadata"]["name"]


@pytest.mark.parametrize(
    ("text", "expected"), [("env_vars: {1: a}", {"env_vars": {"1": "a"}}), ("env_vars:", {})]
)
def test_runtime_env_of_a_template_is_read_as_kubernetes_reads_it(write_template, text, expected):
    options = ManifestOptions(write_template(f"spec: {{runtimeEnvYAML: '{text}'}}"), "c")
    assert Template.create(options, None).runtime_env == expected


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        (f"spec: {{{OWN_CLUSTER}}}", {}, "either"),
        ("kind: RayCronJob", {}, "kind: RayJob"),
        ("spec: [1]", {}, "mapping"),
        ("{}", {"name": "Not_Valid"}, "lower-case"),
        ("{}", {"name": "a" * 37, "schedule": "@daily"}, "36 at most"),
        (f"metadata: {{generateName: {'a' * 43}}}", {}, "47 at most"),
        ("{}", {"time_zone": "UTC"}, "--schedule"),
        ("spec: {jobId: fixed}", {}, "overwrite"),
        ("spec: {metadata: {count: 1}}", {}, "quotes"),
        ("spec: {metadata: {rayjob.submitted: '1'}}", {}, "rayjob's own"),
        ("spec: {runtimeEnvYAML: 'env_vars: [A]'}", {}, "env_vars"),
        ("spec: {runtimeEnvYAML: 'a: 2024-13-45'}", {}, "runtimeEnvYAML"),
        ("spec: {runtimeEnvYAML: 'config: {2024-01-01: a}'}", {}, "runtimeEnvYAML"),
        ("metadata: {annotations: {a: 2024-13-45}}", {}, "quotes"),
        ("metadata: {annotations: {2024-01-01: a}}", {}, "quotes"),
        ("spec: &a {x: *a}", {}, "Circular"),
        ("spec: {entrypointResources: disk}", {}, "entrypointResources"),
        ("spec: {entrypointNumGpus: one}", {}, "num-gpus"),
        ("spec: {activeDeadlineSeconds: 1h}", {}, "positive"),
        ("spec: {backoffLimit: 1}", {}, "`rayClusterSpec` for a `backoffLimit`"),
        ("spec: {rayClusterSpec: {rayVersion: 2.50}}", {"ray_cluster": None}, "full version"),
        ("spec: {rayClusterSpec: {rayVersion: 2.9.0}}", {"ray_cluster": None}, "2.47.0"),
    ],
)
def test_invalid_template_is_rejected(write_template, template, options, expected):
    with pytest.raises(ConfigError) as raised:
        create_document(template=write_template(template), **{"ray_cluster": "c", **options})
    assert expected in f"{raised.value.message} {raised.value.fix}"
