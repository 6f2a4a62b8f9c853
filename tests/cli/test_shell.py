import socket
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clusters import CURRENT_RAY, wait_until
from support.projects import run_cli

import rayjob
from rayjob.errors import ConfigError
from rayjob.job.tunnel import listen_on_port, parse_port_mapping, reject_forwarding_loop
from rayjob.protocol.tunnel import get_network_id


@given(st.integers(0, 65535), st.integers(1, 65535))
def test_port_mapping_has_an_optional_local_port(local_port, remote_port):
    assert parse_port_mapping(f"{local_port}:{remote_port}") == (local_port, remote_port)
    assert parse_port_mapping(str(remote_port)) == (remote_port, remote_port)


@pytest.mark.parametrize("text", ["", "0", "1:0", "65536", "70000:1", ":1", "0.0.0.0:1:1", "1\n"])
def test_invalid_port_mapping_is_rejected(text):
    with pytest.raises(ConfigError, match=r"is not \[LOCAL:\]REMOTE"):
        parse_port_mapping(text)


def test_local_port_listens_only_on_loopback():
    with listen_on_port("0:6006").listener as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


def test_equal_ports_are_rejected_only_in_the_same_network_namespace():
    port = listen_on_port("0:6006")
    with port.listener:
        looping_port = replace(port, remote_port=port.local_port)
        reject_forwarding_loop([port], get_network_id())
        reject_forwarding_loop([looping_port], "another node")
        with pytest.raises(ConfigError, match="would be forwarded to itself"):
            reject_forwarding_loop([looping_port], get_network_id())


@pytest.mark.slow
def test_port_in_use_is_reported_before_connecting(tmp_path, closed_url):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        result = run_cli("shell", "--port", f"{port}:6006", "--address", closed_url, cwd=tmp_path)
    result.assert_failed(2, f"the local port {port} is in use", "--port LOCAL:6006")


@pytest.mark.slow
def test_sync_is_refused_if_only_the_build_of_the_bundle_knew_an_exclusion(job, ray, tmp_path):
    app = job("time.sleep(300)", files={"private/people.csv": ""}, exclude=["*.tmp"])
    bundle = rayjob.build(project=app.directory, exclude=["private/"], ray_version=CURRENT_RAY)
    flags = ["--no-wait", "--bundle", bundle.write(tmp_path)]
    job_id = app.submit(ray, *flags).ok.stdout.strip()
    try:
        wait_until(lambda: ray.get_json(f"/api/jobs/{job_id}")["status"] == "RUNNING")
        arguments = ["shell", "--in", job_id, "--sync", "--address", ray.url, "--", "true"]
        result = app.run_cli(*arguments, env=ray.env)
        result.assert_failed(2, f"which files {job_id} excludes", "built with another `exclude`")
        app.update_settings(exclude=["private/", "*.tmp"])
        assert app.run_cli(*arguments, env=ray.env).exit_code == 0
    finally:
        app.run_cli("stop", job_id, "--address", ray.url, env=ray.env)
