import pytest

from rayjob.bundle.blob import Blob
from rayjob.bundle.model import Bundle, Manifest
from rayjob.config.loader import Request, load_config
from rayjob.protocol.environment import Environment


@pytest.fixture
def create_config(tmp_path):
    """Return a factory for the configuration of a command on a cluster that is never contacted."""

    def create(*argv, **settings):
        flags = {name.replace("_", "-"): value for name, value in settings.items()}
        request = Request(
            None, argv or ["run"], project=tmp_path, address="127.0.0.1:9", flags=flags
        )
        return load_config(request)

    return create


@pytest.fixture(scope="session")
def create_bundle():
    """Return a factory for a bundle with `entries`, which maps paths to bytes."""

    def create(entries=None, environment=None):
        blobs = {path: Blob.from_bytes(data) for path, data in (entries or {}).items()}
        return Bundle(Manifest("app", "1.0"), environment or Environment(), blobs)

    return create
