"""Runs the user's command as a child of the launcher."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ...protocol.events import TIMEOUT_STATUS, JobFinished, Notice, StopRequested
from .. import process_tag, ray_internals
from ..context import JobContext
from ..daemon import run_detached
from ..errors import SetupError
from .command import Invocation
from .process_tree import EXIT_DELAY_SECONDS, ProcessTree
from .resource_usage import UsageSampler

if TYPE_CHECKING:
    from .pty import InputForwarder
    from .tunnel import TunnelProcess


class CommandProcess:
    """The command's process tree, with its standard input, timeout and stop handling.

    Create it before the setup, which a stop then interrupts with SetupError. `output_reader` is the
    read end of the pipe that the command's output is written to.
    """

    def __init__(self, job: JobContext, output_reader: int) -> None:
        self._job = job
        self._output_reader = output_reader
        self._process: subprocess.Popen[bytes] | None = None
        self._group_leader: subprocess.Popen[bytes] | None = None
        self._input_forwarder: InputForwarder | None = None
        self._tunnel: TunnelProcess | None = None
        self._watchdog_writer: int | None = None
        self._timed_out = False
        self.stop_requested = False
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, self._handle_stop_signal)
        # Ray's supervisor blocks SIGINT, and the command would inherit that.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    def start(self, invocation: Invocation) -> None:
        if self.stop_requested:
            raise SetupError("the job was stopped")
        # Ray kills the launcher's process group with no grace period, so the command needs another.
        # It must not lead that group: `setsid` fails or forks in a leader.
        leader = subprocess.Popen(
            ["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE, preexec_fn=os.setpgrp
        )
        self._group_leader = leader
        try:
            # podman's helper processes, which other jobs share, would inherit a tag.
            tags = frozenset([] if invocation.in_container else [process_tag.create_tag()])
            self._tree = ProcessTree(leader.pid, tags)
            self._start_watchdog()
            self._process = self._start_process(invocation, leader.pid)
            # With an image, the tree has only the engine's client.
            self._sampler = UsageSampler(self._job, None if invocation.in_container else self._tree)
        finally:
            # Until `close` reaps it, no other process can get the group's ID.
            leader.kill()

    def wait(self) -> JobFinished:
        """Wait for the command or its timeout, and then terminate the rest of its process tree."""
        assert self._process
        timeout = min(self._job.spec.timeout or 0, threading.TIMEOUT_MAX)
        timer = threading.Timer(timeout, self._handle_timeout)
        if timeout:
            timer.start()
        # `Popen.wait` would discard the resource usage.
        _, wait_status, rusage = os.wait4(self._process.pid, 0)
        exit_status = self._process.returncode = os.waitstatus_to_exitcode(wait_status)
        timer.cancel()
        out_of_memory = self._sampler.stop()
        if timer.is_alive():
            timer.join()
        if not self._timed_out:
            self._terminate_remaining_processes()
        if self._input_forwarder:
            exit_status = self._input_forwarder.finish(exit_status)
        return JobFinished(
            TIMEOUT_STATUS if self._timed_out else exit_status,
            timed_out=self._timed_out,
            usage=self._sampler.get_final_usage(rusage),
            out_of_memory=out_of_memory,
        )

    def close(self) -> None:
        """End the tunnel and the watchdog, and release the process group's ID."""
        if self._tunnel:
            self._tunnel.close()
        if self._watchdog_writer is not None:
            os.close(self._watchdog_writer)
        if self._group_leader:
            self._group_leader.wait()

    def _handle_timeout(self) -> None:
        self._timed_out = True
        self._tree.terminate()

    def _terminate_remaining_processes(self) -> None:
        # After a stop, Ray has sent SIGTERM, and a second one could interrupt a checkpoint.
        stop_timeout = ray_internals.get_stop_timeout() if self.stop_requested else 0
        if self._tree.terminate(delay=stop_timeout + EXIT_DELAY_SECONDS):
            self._job.emit_event(Notice("terminated the processes that the command left running"))

    def _start_process(self, invocation: Invocation, group_id: int) -> subprocess.Popen[bytes]:
        def spawn(argv: Sequence[str], stdin: int, *, new_session: bool) -> subprocess.Popen[bytes]:
            def join_tree() -> None:
                for tag in self._tree.tags:
                    process_tag.set_tag(tag)
                if not new_session:
                    os.setpgid(0, group_id)

            process = subprocess.Popen(
                argv,
                env=invocation.env,
                cwd=invocation.cwd,
                stdin=stdin,
                start_new_session=new_session,
                preexec_fn=join_tree,
            )
            if new_session:
                self._tree = replace(self._tree, group=process.pid)
            return process

        stdin_spec = self._job.spec.stdin
        if not stdin_spec:
            return spawn(invocation.argv, subprocess.DEVNULL, new_session=False)

        from .pty import InputForwarder

        if stdin_spec.has_tunnel:
            from .tunnel import TunnelProcess

            self._tunnel = TunnelProcess(self._job)
        self._input_forwarder = InputForwarder(self._job, stdin_spec)
        return self._input_forwarder.start(invocation.argv, spawn)

    def _start_watchdog(self) -> None:
        """Start a process that terminates the process tree if the launcher is killed.

        It inherits every descriptor, so whatever waits for the launcher's exit, such as the last
        collection of `outputs`, also waits for the grace period.
        """
        reader, writer = os.pipe()

        def copy_output() -> None:
            # With no reader, a `print` in the command's SIGTERM handler would raise.
            while data := os.read(self._output_reader, 2**16):
                os.write(1, data)

        def terminate_after_launcher() -> None:
            os.close(writer)
            os.read(reader, 1)
            if self._tree.has_processes():
                threading.Thread(target=copy_output, daemon=True).start()
                self._tree.terminate()

        self._watchdog_writer = writer
        all_descriptors = range(sys.maxsize)
        run_detached(terminate_after_launcher, self._job.state.log_file, pass_fds=all_descriptors)
        os.close(reader)

    def _handle_stop_signal(self, *_: object) -> None:
        """Record the stop. Ray signals each descendant of the launcher, so nothing is forwarded."""
        if self.stop_requested:
            return
        self.stop_requested = True
        self._job.emit_event(StopRequested())
        if self._process is None:
            raise SetupError("the job was stopped")
