"""Runs the CLI in a real pseudo-terminal."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time
from contextlib import contextmanager, suppress

from support.projects import RAYJOB

_EXPECT_TIMEOUT_SECONDS = 90


class TerminalSession:
    """A rayjob process whose controlling terminal the test reads and writes."""

    def __init__(self, app, ray, argv):
        self._master_fd, self._slave_fd = os.openpty()
        self.resize(24, 80)
        self._initial_modes = termios.tcgetattr(self._slave_fd)
        self._search_offset = 0
        self.output = b""
        subcommand, *arguments = argv
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *RAYJOB, subcommand, "--address", ray.url, *arguments],
            cwd=app.directory,
            env={**os.environ, **ray.env, "TERM": "xterm-ghostty", "KEY": "hunter2"},
            stdin=self._slave_fd,
            stdout=self._slave_fd,
            stderr=self._slave_fd,
        )

    def resize(self, rows, columns):
        fcntl.ioctl(self._master_fd, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def send_keys(self, keys, expected=None):
        """Type `keys`, then wait for output that matches the regular expression `expected`."""
        os.write(self._master_fd, keys.encode())
        if expected:
            self.expect(expected)

    def expect(self, pattern):
        """Wait for output that matches `pattern`, after the end of the previous match."""
        regex = re.compile(pattern.encode())
        deadline = time.monotonic() + _EXPECT_TIMEOUT_SECONDS
        while not (match := regex.search(self.output, self._search_offset)):
            assert time.monotonic() < deadline, self.output[-2000:]
            self._read_output()
        self._search_offset = match.end()

    def wait_for_exit(self):
        """Return the exit code, after checking that the terminal's modes were restored."""
        while self.process.poll() is None:
            self._read_output()
        assert termios.tcgetattr(self._slave_fd) == self._initial_modes
        return self.process.returncode

    def _read_output(self):
        readable, _, _ = select.select([self._master_fd], [], [], 0.1)
        if readable:
            self.output += os.read(self._master_fd, 2**16)


@contextmanager
def open_terminal(app, ray, *argv):
    """Run `rayjob ARGV` in the project `app`, against the cluster `ray`."""
    session = TerminalSession(app, ray, argv)
    try:
        yield session
    finally:
        with suppress(ProcessLookupError):
            session.process.terminate()
