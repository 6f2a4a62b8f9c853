"""`shell --sync` and `shell --port`."""

import os
import re
import time
import urllib.request
from functools import partial

from support.terminals import open_terminal

from benchmark.harness import measure_seconds

PROMPT = "rayjob:.*[$#] "
IDLE_SECONDS = 1.5
"""The pause before each save, in which the previous one's background build ends."""


def measure_sync(harness):
    app = harness.create_project("synced", [], "return 0", members=20, modules=250)
    modules = iter(sorted(app.directory.glob("libs/*/src/*/m*.py")))
    edited_module = next(modules)

    def measure_save(save):
        content = f"VALUE = '{os.urandom(8).hex()}'\n"
        time.sleep(IDLE_SECONDS)
        start_time = time.perf_counter()
        remote_path = os.path.join(remote_directory, save(content).relative_to(app.directory))
        while not has_content(remote_path, content):
            assert time.perf_counter() - start_time < 60, f"{remote_path} was not synced"
            time.sleep(0.003)
        return time.perf_counter() - start_time

    def write_file(path, content):
        path.write_text(content)
        return path

    def replace_file(content):
        return write_file(edited_module.with_suffix(".py~"), content).replace(edited_module)

    saves = {
        "the same file again": partial(write_file, edited_module),
        "another file": lambda content: write_file(next(modules), content),
        "a save by renaming": replace_file,
        "a new file": lambda content: write_file(next(modules).with_suffix(".new.py"), content),
    }
    with open_terminal(app, harness.ray, "shell", "--sync") as terminal:
        terminal.expect(PROMPT)
        terminal.send_keys('echo "<$PWD>"\r', "</.*>")
        remote_directory = re.search(rb"<(/.*)>", terminal.output)[1].decode()
        variants = {name: partial(measure_save, save) for name, save in saves.items()}
        yield "shell --sync, 5,000 files, save to node (s)", harness.measure_alternately(variants)
        terminal.send_keys("exit\r")
        assert terminal.wait_for_exit() == 0


def has_content(path, content):
    try:
        with open(path) as file:
            return file.read() == content
    except FileNotFoundError:
        return False


def measure_port(harness):
    remote_port = harness.ray.get_free_port()
    directory = harness.directory / "served"
    directory.mkdir()
    server = ["python", "-m", "http.server", "-b", "127.0.0.1", "-d", directory, remote_port]
    arguments = ["--port", f"0:{remote_port}", "--", *map(str, server)]

    def download_file(port):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/file") as response:
            assert response.read() == content

    with open_terminal(harness.small, harness.ray, "shell", *arguments) as terminal:
        terminal.expect("Serving")
        local_port = int(re.search(rb":(\d+) is forwarded", terminal.output)[1])
        for name, size in {"1 kB": 1000, "50 MB": 50 * 10**6}.items():
            content = os.urandom(size)
            (directory / "file").write_bytes(content)
            variants = {
                "shell --port": partial(measure_seconds, download_file, local_port),
                "on the node": partial(measure_seconds, download_file, remote_port),
            }
            yield f"An HTTP request for {name} (s)", harness.measure_alternately(variants)


SCENARIOS = {"sync": measure_sync, "port": measure_port}
