# Usage: fetch.py URI PARENT_DIRECTORY GCS_ADDRESS
#
# Downloads and unpacks an upload, and prints its directory. Ray does not fetch a job's uploads for
# a task whose runtime_env replaces them. This source is part of every worker's py_executable, so
# it must stay short.
if __name__ == "__main__":
    import asyncio
    import os
    import sys

    from ray._private.runtime_env.packaging import download_and_unpack_package as unpack
    from ray._raylet import GcsClient

    uri, parent, address = sys.argv[1:]
    os.makedirs(parent, exist_ok=True)
    sys.stdout.write(asyncio.run(unpack(uri, parent, GcsClient(address=address))))
