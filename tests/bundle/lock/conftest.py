import pytest
from support.servers import IndexServer


@pytest.fixture
def public_index(tmp_path, monkeypatch):
    """Serve the index that uv uses when no other is configured."""
    with IndexServer(tmp_path / "public") as server:
        server.add_wheel("uv", "0.14.0")
        config_path = tmp_path / "system/uv/uv.toml"
        config_path.parent.mkdir(parents=True)
        config_path.write_text(f'[[index]]\nurl = "{server.simple_url}"\ndefault = true\n')
        monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "system"))
        yield server


@pytest.fixture
def create_app(project, public_index):
    """Return a factory of projects that use only loopback indexes."""

    def create(name="app", **options):
        app = project(name, **options)
        # These indexes report no upload times.
        del app.data["tool"]["uv"]["exclude-newer"]
        return app.save()

    return create
