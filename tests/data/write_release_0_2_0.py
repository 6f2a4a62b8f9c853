"""Write `release-0.2.0.zip`: each kind of stored data, with every field set.

It uses the modules of commit 9eb7ace, and runs only with them:

    git archive 9eb7ace src | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release/src python tests/data/write_release_0_2_0.py
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from rayjob.bundle.contents import Bundle, Manifest
from rayjob.job.results.pulling import Results
from rayjob.protocol.pins import Environment

from rayjob.bundle.blob import Blob
from rayjob.history import index, keeping, room
from rayjob.history.record import Record
from rayjob.node.results import folder, listing
from rayjob.protocol import codec, events
from rayjob.protocol.results import Listing, ResultFile

SCALARS = {bool: True, int: 7, float: 7.5}


def create_value(annotation, name=""):
    """Return a value that is not the default at any depth. A string is its field's `name`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation in (str, Any):
        return name
    if annotation in SCALARS:
        return SCALARS[annotation]
    if origin is Literal:
        return arguments[-1]
    if origin is tuple:
        return (create_value(arguments[0], name),)
    if origin is Mapping:
        return {"key": create_value(arguments[1], name)}
    if arguments:  # An optional value.
        return create_value(arguments[0], name)
    hints = get_type_hints(annotation)
    return annotation(**{field: create_value(hint, field) for field, hint in hints.items()})


def write_bundle(directory):
    environment = create_value(Environment)
    entries = {path: Blob.of_bytes(path.encode()) for path in environment.paths}
    entries["files/run.sh"] = Blob.of_bytes(b"#!/bin/sh\n", executable=True)
    bundle = Bundle(create_value(Manifest), environment, entries, {"gpu": environment})
    bundle.write(directory).rename(directory / "bundle.rayjob")
    (directory / "bundle.digest").write_text(bundle.digest)
    return bundle


def write_history(directory, bundle):
    os.environ["RAYJOB_HISTORY_DIR"] = str(directory)
    entry = index.Entry(10**18, "0" * 16, index.project_key("name"), "a" * 16, "id")
    with room.writing(entry) as objects:
        beside = {"beside/uv.lock": Blob.of_bytes(b"version = 1\n")}
        record = keeping.with_contents(create_value(Record), bundle, beside, objects)
        objects.write(entry.path, [record.dumps()])


def write_job_directory(directory):
    job = folder.JobFolder(directory / "job")
    (job.root / "project").mkdir(parents=True)
    (job.root / "project/model.pt").write_bytes(b"weights")
    (job.root / "project/data").touch()
    (job.notes / "kept").mkdir(parents=True)
    copies = {"project/main.py": [1, 2, 3]}
    job.save(folder.Record("name", "project/", "node", copies, ["project/data"], "entry", True))
    listing.hashed(job, job.written())
    (job.notes / "kept/listing").write_bytes(codec.dumps(create_value(Listing)))
    lines = [events.encode(create_value(event_type)) for event_type in get_args(events.Event)]
    (directory / "events").write_bytes(b"".join(lines))


class FakeSource:
    files = (
        ResultFile("model.pt", 7, hashlib.sha256(b"weights").hexdigest(), "node"),
        ResultFile("latest", 0, "", "node", link="model.pt"),
    )

    def stream(self, _):
        yield b"weights"


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_history(directory / "history", write_bundle(directory))
        write_job_directory(directory / "node")
        Results("id", [FakeSource()], "node").pull(folder=directory / "pull")
        (directory / "pull/latest").unlink()  # A zip file would hold the link's target.
        shutil.make_archive(str(Path(__file__).with_name("release-0.2.0")), "zip", directory)


if __name__ == "__main__":
    main()
