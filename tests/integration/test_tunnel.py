"""`shell --port` and `shell --sync` on Ray."""

import hashlib
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.clusters import wait_until
from support.projects import run_command
from support.servers import FaultProxy, create_random_faults
from support.terminals import open_terminal

pytestmark = pytest.mark.slow

ECHO_SERVER = """
    import socketserver

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            while data := self.request.recv(2**16):
                self.request.sendall(data)

    socketserver.ThreadingTCPServer.request_queue_size = 100
    with socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler) as server:
        server.daemon_threads = True
        print("listening")
        server.serve_forever()
"""
LIST_MESSAGES = """
import sys
from ray._raylet import GcsClient
print(len(GcsClient(address=sys.argv[1]).internal_kv_keys(sys.argv[2].encode(), None)))
"""


def find_local_ports(terminal):
    return [int(port) for port in re.findall(rb"127\.0\.0\.1:(\d+) is forwarded", terminal.output)]


def assert_echoed(port, data):
    with socket.create_connection(("127.0.0.1", port)) as sock, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (sock.sendall(data), sock.shutdown(socket.SHUT_WR)))
        echo = b"".join(iter(lambda: sock.recv(2**20), b""))
    assert hashlib.sha256(echo).digest() == hashlib.sha256(data).digest()


def test_port_forwards_intact_bytes_through_unreliable_connection(job, ray, closed_url):
    app = job(ECHO_SERVER)
    remote_port, closed_port = ray.get_free_port(), closed_url.rpartition(":")[2]
    arguments = ["--port", f"0:{remote_port}", "--port", f"0:{closed_port}"]
    arguments += ["--", "python", "main.py", str(remote_port)]
    inject_fault = create_random_faults(seed=7)
    rng = random.Random(3)
    token = rng.randbytes(16).hex()
    with (
        FaultProxy(
            ray, lambda request: inject_fault(request) if "tunnel" in request.path else None
        ) as proxy,
        open_terminal(app, proxy, "shell", *arguments) as terminal,
    ):
        terminal.expect("listening")
        port, other_port = find_local_ports(terminal)
        payloads = [rng.randbytes(size) for size in [0, 3 * 10**6, *[50_000] * 30]]
        with ThreadPoolExecutor(len(payloads)) as pool:
            list(pool.map(lambda data: assert_echoed(port, data), payloads))
        with pytest.raises(ConnectionResetError):
            assert_echoed(other_port, b"")
        terminal.expect(rf"nothing listens on the node's port {closed_port} [^\n]*\r\n")

        # Delivered bytes are removed while the shell is still running.
        assert_echoed(port, token.encode())
        logs = ray.directory / "ray/session_latest/logs"
        wait_until(lambda: run_command("sh", "-c", 'grep -rlsF "$0" "$1"; true', token, logs) == "")
        (output_file,) = logs.glob("rayjob/*/tunnel")
        terminal.send_keys("\x03")
        terminal.wait_for_exit()

    assert not output_file.exists()
    prefix = f"gcs://rayjob_message_{output_file.parent.name}_tunnel"
    address = (ray.directory / "ray/ray_current_cluster").read_text()
    argv = [ray.venv / "bin/python", "-c", LIST_MESSAGES, address, prefix]
    wait_until(lambda: run_command(*argv, env={**ray.env, "RAY_AUTH_MODE": "token"}) == "0\n")


def test_port_is_not_forwarded_to_itself(job, ray):
    port = ray.get_free_port()
    result = job("pass").run_cli("shell", "--port", port, "--address", ray.url, env=ray.env)
    result.assert_failed(2, f"port {port} would be forwarded to itself", "--port LOCAL:REMOTE")


def test_sync_reaches_a_live_python_and_is_not_a_result(job, oldest_or_current_ray):
    ray = oldest_or_current_ray
    app = job("pass", files={"model.py": "RATE = 1"})
    reload_source = "import importlib, model, time; exec('while importlib.reload(model).RATE < 2: time.sleep(0.05)')"
    with open_terminal(app, ray, "shell", "--sync", "--", "python") as terminal:
        terminal.expect(">>> ")
        terminal.send_keys(f"{reload_source}; print(model.RATE * 21, 'x')\r")
        app.write({"model.py": "RATE = 2"})
        terminal.expect("42 x")
        terminal.send_keys("open('own.txt', 'w').close(); exit()\r")
        assert terminal.wait_for_exit() == 0
    assert re.search(rb"wrote\S*  own.txt; fetch", terminal.output)


def test_port_and_sync_work_in_a_running_job(job, ray, monkeypatch, tmp_path):
    app = job(ECHO_SERVER, files={"model.py": "RATE = 1", "private/people.csv": ""})
    app.commit()
    remote_port = ray.get_free_port()
    secret = "hf_" + random.Random(5).randbytes(16).hex()
    monkeypatch.setitem(ray.env, "API_KEY", secret)
    flags = ["--no-wait", "--secret", "API_KEY", "--runtime-env-json", '{"excludes":["private/"]}']
    job_id = app.submit(ray, *flags, "--", "python", "main.py", remote_port).ok.stdout.strip()

    def run_on_job(subcommand):
        return app.run_cli(subcommand, job_id, "--address", ray.url, env=ray.env)

    def get_dirty_tag():
        return ray.get_json(f"/api/jobs/{job_id}")["metadata"]["rayjob.dirty"]

    try:
        wait_until(lambda: "listening" in run_on_job("logs").stdout)
        assert get_dirty_tag() == "false"
        app.write({"model.py": "RATE = 2"})
        arguments = ["--in", job_id, "--sync", "--port", f"0:{remote_port}"]
        with open_terminal(app, ray, "shell", *arguments) as terminal:
            terminal.expect("no longer has the files that it was submitted with: model.py")
            assert_echoed(find_local_ports(terminal)[0], b"request")
            app.write({"leak.py": f"KEY = {secret!r}"})
            terminal.expect("edits are not being synced")
            terminal.send_keys(
                "cat model.py; test ! -e private -a ! -e leak.py; exit\r", "RATE = 2"
            )
            assert terminal.wait_for_exit() == 0
        env = {**ray.env, "RAYJOB_HISTORY_DIR": str(tmp_path / "other-history")}
        result = app.run_cli("shell", "--in", job_id, "--sync", "--address", ray.url, env=env)
        result.assert_failed(2, f"--sync cannot tell which files {job_id} excludes")
        assert get_dirty_tag() == "true"
    finally:
        assert run_on_job("stop").exit_code == 0
    assert "rayjob-synced.txt lists them" in run_on_job("wait").stderr
