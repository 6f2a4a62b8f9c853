"""Reduces the CPU time of Ray's own processes on a test node. A .pth file executes this module.

Ray starts each worker with setup_worker.py, which imports all of Ray only to compute the arguments
of `execvp`. Here, a fork of `ray start` runs that script, unchanged, and returns those arguments to
the process that the raylet started. The worker gets the same command line, variables and parent.

The head also starts without the services that rayjob never calls.
"""

import _socket
import gc
import marshal
import os
import sys

SOCKET_PATH = os.environ["TEST_NODE_STARTUP_FILE"] + ".socket"
DASHBOARD_MODULES = "JobHead,NodeHead,ReportHead,StateHead"


def request_exec_arguments():
    """Return the arguments for `os.execvpe`, or None if this process must run the script itself."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(SOCKET_PATH)
        with open(connection.fileno(), "r+b", buffering=0, closefd=False) as stream:
            connection.sendall(marshal.dumps((sys.orig_argv[1:], dict(os.environ))))
            return marshal.loads(stream.readall())
    except (OSError, EOFError):
        return None
    finally:
        connection.close()


def run_setup_script(connection):
    import runpy

    def send_exec_arguments(file, args, env=os.environ):
        connection.sendall(marshal.dumps((file, args, dict(env))))
        os._exit(0)

    sys.argv, env = marshal.load(connection.makefile("rb"))
    os.environ.clear()
    os.environ.update(env)
    os.execvp = os.execvpe = send_exec_arguments
    runpy.run_path(sys.argv[0], run_name="__main__")


def start_server():
    """Fork a process that runs setup_worker.py for each connection, and ends with the node."""
    import socketserver

    # `ray start` imports this anyway, and has no threads yet.
    import ray._private.runtime_env.context  # noqa: F401

    class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
        def finish_request(self, request, client_address):
            run_setup_script(request)

    with Server(SOCKET_PATH, None) as server:
        if os.fork() == 0:
            try:
                server.serve_forever(poll_interval=5)
            finally:
                os._exit(1)


# With the default threshold, a tenth of the time of `import ray` is garbage collection.
gc.set_threshold(100_000)
script, *arguments = sys.orig_argv[1:] or [""]
if script.endswith("/setup_worker.py"):
    if exec_arguments := request_exec_arguments():
        os.execvpe(*exec_arguments)
elif script.endswith("/default_worker.py") and os.environ.get("RAY_worker_niceness") == "0":  # noqa: SIM112
    # A job's supervisor. Ray imports these only if they are installed, for the dashboard's routes.
    sys.modules.update(aiohttp=None, pydantic=None)
elif script.endswith("/dashboard/dashboard.py"):
    sys.argv.insert(1, f"--modules-to-load={DASHBOARD_MODULES}")
elif arguments[:1] == ["ray.util.client.server"]:
    os.execvp("sleep", ["sleep", str(2**31 - 1)])  # `ray start` stops the node if this exits.
elif script.endswith("/bin/ray") and arguments[:1] == ["start"] and not os.path.exists(SOCKET_PATH):
    start_server()
