"""A failed check skips only the checks that depend on it."""

import pytest
from support.servers import HttpServer

from rayjob.config.loader import Request
from rayjob.doctor import run_checks


def list_outcomes(request):
    """Omit the `python` check, whose outcome depends on the installed interpreters."""
    findings = [finding for finding in run_checks(request) if finding.check != "python"]
    return [f"{finding.check}: {finding.level}" for finding in findings]


def test_invalid_config_skips_all_other_checks(project):
    app = project(no_such_setting=1)
    assert list_outcomes(Request(project=app.directory)) == ["config: error"]


def test_lock_is_checked_after_secrets_and_connection_fail(project):
    app = project(secrets=["UNSET_SECRET"]).lock()
    with HttpServer(lambda request: request.reply(403)) as server:
        outcomes = list_outcomes(Request(project=app.directory, address=server.url))
    assert outcomes == ["config: ok", "secrets: error", "connection: error", "lock: ok"]


def test_no_project_is_needed(tmp_path):
    with HttpServer(lambda request: request.reply(403)) as server:
        outcomes = list_outcomes(Request(project=tmp_path, address=server.url))
    assert outcomes == ["config: ok", "connection: error"]


def test_unmet_policy_is_an_error(project):
    app = project(clusters={"prod": {"require-clean": True}}).lock()
    assert list_outcomes(Request(project=app.directory))[-2:] == ["lock: ok", "policy: error"]


@pytest.mark.slow
def test_offline_node_passes_only_if_the_packages_are_vendored(project, ray, index, closed_url):
    index.add_wheel("dep")
    index.add_wheel("windowsdep")
    deps = ["dep", "windowsdep; sys_platform == 'win32'"]
    env = {"HTTP_PROXY": closed_url, "HTTPS_PROXY": closed_url, "PIP_CONFIG_FILE": "/dev/null"}
    app = project(deps=deps, uv=index.get_uv_settings(), env=env).lock()

    def run_doctor(**variables):
        return app.run_cli("doctor", "--address", ray.url, env=ray.env | variables)

    result = run_doctor()
    assert result.exit_code == 1
    assert f"cannot fetch from {index.host}" in result.stdout

    app.update_settings(secrets=["UV_INDEX_CORP_PASSWORD"])
    assert "sends no secrets" in run_doctor(UV_INDEX_CORP_PASSWORD="hunter2").ok.stdout

    app.update_settings(secrets=[], vendor=True)
    assert "cannot fetch" not in run_doctor().ok.stdout
