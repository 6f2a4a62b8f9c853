"""Copies the log of a manifest's run to the store, as KubeRay may delete its cluster any time."""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path

from ...protocol.channel import get_start_marker
from ...protocol.run_record import LOG_PART_BYTES, get_log_part_name
from ..context import JobContext
from ..remote_tasks import log_error
from .transfer import StoreClient

_UPLOAD_INTERVAL_SECONDS = 5
_MIN_SECRET_LINE_BYTES = 8
"""A shorter line of a multi-line secret, such as a brace, is masked only with the other lines."""


class LogUploader:
    """Uploads a growing log in parts. An object cannot be appended to, so the last is replaced.

    Each byte of a secret becomes an asterisk, so an offset in the copy is the same as in the log.
    """

    def __init__(self, job: JobContext, job_id: str, log_path: Path) -> None:
        self._job = job
        self._job_id = job_id
        self._log_path = log_path
        self._secrets = _read_secrets(job)
        self._start_marker = get_start_marker(job.spec.nonce)
        self._overlap = max(map(len, [self._start_marker, *self._secrets]))
        self._uploaded_size = 0
        self._lock = threading.Lock()

    def start(self) -> None:
        """Upload in a thread, which a long copy of `outputs` does not delay."""
        threading.Thread(target=self._upload_periodically, daemon=True).start()

    def upload_new_output(self, is_final: bool = False) -> int:
        """Upload what has been written so far, and return the size of the log in the store."""
        with self._lock:
            log_size = self._log_path.stat().st_size
            if not is_final:
                log_size -= self._measure_partial_secret(log_size)
            while self._uploaded_size < log_size:
                index = self._uploaded_size // LOG_PART_BYTES
                offset = index * LOG_PART_BYTES
                length = min(LOG_PART_BYTES, log_size - offset)
                store = StoreClient(self._job.spec.store_url or "", self._job_id)
                with store.open_object(get_log_part_name(self._job.run_id, index), "wb") as part:
                    part.write(self._read_masked(offset, length))
                self._uploaded_size = offset + length
            return self._uploaded_size

    def _measure_partial_secret(self, log_size: int) -> int:
        """Return the length of the longest end of the log that may be the start of a secret."""
        tail = self._read_log(max(0, log_size - self._overlap), log_size)
        for index in range(len(tail)):
            if any(secret.startswith(tail[index:], 0, -1) for secret in self._secrets):
                return len(tail) - index
        return 0

    def _read_masked(self, offset: int, length: int) -> bytes:
        """Read a range of the log, and mask each secret that overlaps it."""
        start = max(0, offset - self._overlap)
        data = self._read_log(start, offset + length + self._overlap)
        masked = bytearray(data)
        replacements = [(secret, b"*" * len(secret)) for secret in self._secrets]
        # A short secret may be a part of the start marker, without which `logs` prints no output.
        for value, replacement in [*replacements, (self._start_marker, self._start_marker)]:
            index = data.find(value)
            while index >= 0:
                masked[index : index + len(value)] = replacement
                index = data.find(value, index + 1)
        return bytes(masked[offset - start :][:length])

    def _read_log(self, start: int, end: int) -> bytes:
        with self._log_path.open("rb") as log:
            log.seek(start)
            return log.read(end - start)

    def _upload_periodically(self) -> None:
        while True:
            time.sleep(_UPLOAD_INTERVAL_SECONDS)
            try:
                self.upload_new_output()
            except Exception as error:  # The next upload retries.
                log_error(error)


def _read_secrets(job: JobContext) -> set[bytes]:
    """Return the values of the job's secrets, and their lines, which Ray prefixes for a worker."""
    names = (name.rstrip("?") for name in job.spec.node_secrets)
    values = {os.fsencode(os.environ.get(name, "")).strip() for name in names} - {b""}
    lines = (line.strip() for value in values for line in value.splitlines())
    return values | {line for line in lines if len(line) >= _MIN_SECRET_LINE_BYTES}
