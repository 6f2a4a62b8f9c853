"""The `runtime_env` that makes Ray start a job's workers through the stub."""

from __future__ import annotations

import os
import shlex

from ...protocol.spec import JOB_ID_VARIABLE, UV_RUN_VARIABLE
from ..context import JobContext
from ..install.driver_changes import DRIVER_ID_VARIABLE, FOREIGN_DRIVER_ID
from ..install.env_vars import get_worker_env_vars
from ..ray_internals import JobConfig
from ..uploads import read_boot_script


def configure_workers(job: JobContext, job_id: str, config: JobConfig) -> JobConfig:
    """Return `config` with a `py_executable` and `env_vars` that start workers through the stub."""
    stub_arguments = [
        config.runtime_env["working_dir"],
        job.state_name,
        read_boot_script("fetch.py"),
    ]
    py_executable = shlex.join(
        ["bash", "-c", read_boot_script("stub.sh"), "rayjob", *stub_arguments]
    )
    env_vars = {
        **config.runtime_env.get("env_vars", {}),
        **get_worker_env_vars(job),
        JOB_ID_VARIABLE: job_id,
        UV_RUN_VARIABLE: "0",
        # `ray_init.py` replaces this, in each driver that runs in the job's environment.
        DRIVER_ID_VARIABLE: FOREIGN_DRIVER_ID,
        # For `boot/sitecustomize.py`. It is hex-encoded because Ray would expand each `$`.
        "RAYJOB_START": py_executable.encode().hex(),
    }
    if job.spec.image:
        from ..install.containers import IMAGE_ENV_VAR

        env_vars[IMAGE_ENV_VAR] = os.environ[IMAGE_ENV_VAR]
    return config.replace_runtime_env(py_executable=py_executable, env_vars=env_vars)
