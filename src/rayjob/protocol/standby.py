"""A standby job, which is submitted in advance and becomes the user's job on activation.

The client sends one message: the JSON object `{"request": ..., "spec": ...}`, with the body that it
would otherwise have sent to the Jobs API, or `{}` to end the standby job unused.
"""

from .channel import get_message_name
from .job_record import SYSTEM_JOB_TAG, TAG_PREFIX

STANDBY_METADATA = {TAG_PREFIX + SYSTEM_JOB_TAG: "standby"}
"""Marks the job as a system job, so that clients do not list it. Activation removes it."""
HEARTBEAT_INTERVAL_SECONDS = 2
CLIENT_TIMEOUT_SECONDS = 10
"""An idle standby job ends after this many seconds without a heartbeat."""


def get_activation_name(nonce: str) -> str:
    return get_message_name(nonce, "standby", 0)
