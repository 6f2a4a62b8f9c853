# Stored as _rayjob_gpu_guard.py in the environments of jobs that have an `image`, and imported if
# the engine cannot pass the node's GPUs in. Ray assigns GPUs to a worker only when it gives it a
# task, by setting CUDA_VISIBLE_DEVICES. That task must fail, rather than run on the CPU.
import os
import sys

ERROR_VARIABLE = "RAYJOB_GPU_ERROR"
"""Contains the engine's error."""
FIX = "install the NVIDIA Container Toolkit on the node, and for podman generate its CDI file"


def _check_assignment(event: str, arguments: "tuple[object, ...]") -> None:
    if event == "os.putenv" and arguments[0] == b"CUDA_VISIBLE_DEVICES" and arguments[1]:
        ray = sys.modules.get("ray")
        if ray and ray.is_initialized() and ray.get_gpu_ids():
            message = f"rayjob: {os.environ[ERROR_VARIABLE]}\nfix: {FIX}"
            sys.modules["_rayjob"].call_launcher("missing_gpu", "fail_next_task", message)


if __name__ == "_rayjob_gpu_guard":
    sys.addaudithook(_check_assignment)
