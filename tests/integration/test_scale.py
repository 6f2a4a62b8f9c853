"""Large files, many files, long locks and long logs."""

import hashlib
import os
import re
import subprocess
import sys

import pytest
from support.projects import PEAK_MEMORY_WRAPPER, RAYJOB

pytestmark = pytest.mark.slow


def measure_submit(app, ray, *arguments):
    """Submit a job; return the SHA-256 of its stdout, and the client's peak memory in MB."""
    command = [
        sys.executable,
        "-c",
        PEAK_MEMORY_WRAPPER,
        *RAYJOB,
        "submit",
        "--address",
        ray.url,
        *arguments,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, cwd=app.directory, env={**os.environ, **ray.env}, **pipes
    ) as client:
        digest = hashlib.sha256()
        while chunk := client.stdout.read(2**20):
            digest.update(chunk)
        stderr = client.stderr.read().decode()
    assert client.returncode == 0, stderr
    return digest.hexdigest(), int(stderr.split()[-1]) / 1000


def test_a_400_mib_file_is_uploaded_in_little_memory_and_only_once(job, ray):
    app, content = job("", additional_files=["big.bin"]), hashlib.sha256()
    with (app / "big.bin").open("wb") as file:
        for _ in range(400):
            content.update(chunk := os.urandom(2**20))
            file.write(chunk)
    stdout_sha256, megabytes = measure_submit(app, ray, "--", "sha256sum", "big.bin")
    assert stdout_sha256 == hashlib.sha256(f"{content.hexdigest()}  big.bin\n".encode()).hexdigest()
    assert megabytes < 200

    edited = app.write({"main.py": "print('edited')"}).submit(ray).ok
    assert edited.stdout == "edited\n"
    uploaded_kilobytes = int(re.search(r"\((\d+) kB uploaded", edited.stderr)[1])
    assert uploaded_kilobytes < 400  # Every job uploads the launcher, which is about 210 kB.
    (app / "big.bin").unlink()


def test_twenty_thousand_files_and_four_hundred_packages(job, ray, index):
    names = [f"pkg{number}" for number in range(400)]
    for name in names:
        index.add_wheel(name)
    files = {f"data/{number % 100}/{number}.txt": str(number) for number in range(20_000)}
    body = """
        import pathlib
        total = sum(int(path.read_text()) for path in pathlib.Path("data").rglob("*.txt"))
        report([total, {__import__(f"pkg{n}").VERSION for n in range(400)}.pop()])
    """
    app = job(body, files, deps=names, uv=index.get_uv_settings())
    assert app.submit(ray).report == [sum(range(20_000)), "1.0"]


def test_a_200_mb_log_is_followed_in_constant_memory(job, ray):
    app = job("for n in range(2000): os.write(1, b'%099d\\n' % n * 1000)")
    expected = hashlib.sha256()
    for number in range(2000):
        expected.update(b"%099d\n" % number * 1000)
    baseline_megabytes = measure_submit(app, ray, "--", "true")[1]
    stdout_sha256, megabytes = measure_submit(app, ray)
    assert stdout_sha256 == expected.hexdigest()
    assert megabytes < baseline_megabytes + 20
