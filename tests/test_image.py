"""The build context that `rayjob image` writes."""

import random
import re

import pytest

from rayjob.config.loader import Request
from rayjob.errors import ConfigError
from rayjob.image import write_build_context

BASE = "registry.example.com:5000/ml/ray:2.61.0-py312"


def write_context(app, base=BASE, output="image", **flags):
    request = Request(project=app.directory, flags=flags, flags_directory=app.directory)
    return write_build_context(request, base, app / output)


def read_context(directory):
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def create_app(project, index, **options):
    index.add_wheel("alpha", "1.0")
    files = {"main.py": "PROJECT_CODE = 1"}
    return project(deps=["alpha"], uv=index.get_uv_settings(), files=files, **options).lock()


@pytest.mark.slow
def test_context_changes_only_with_the_lock_and_the_base(project, index):
    app = create_app(project, index, backend="uv_build")
    tag = app.run_cli("image", "--base", BASE, "-o", "image").ok.stdout.strip()
    assert re.fullmatch(r"app-[0-9a-f]{12}", tag)
    context = read_context(app / "image")
    assert not [path for path in context if "app-1.0" in path or "main.py" in path]

    app.write({"main.py": "PROJECT_CODE = 2", "src/app/more.py": ""}).commit()
    app.update_settings(env={"SEED": "1"}, entrypoint="python main.py")
    assert write_context(app) == tag
    assert read_context(app / "image") == context
    assert not [name for name in app.list_bundled_files() if "rayjob-context" in name]

    other_tag = write_context(app, base="other")
    index.add_wheel("alpha", "2.0")
    app.run_uv("lock", "--upgrade")
    assert len({tag, other_tag, write_context(app)}) == 3


@pytest.mark.slow
def test_private_package_is_included_without_its_login(project, index, monkeypatch):
    index.login = "reader:index-password"
    monkeypatch.setenv("UV_INDEX_TEST_USERNAME", "reader")
    monkeypatch.setenv("UV_INDEX_TEST_PASSWORD", "index-password")
    monkeypatch.setenv("TOKEN", "secret-value")
    app = create_app(project, index, secrets=["TOKEN"], env={"DB": "redis://:url-password@db"})
    write_context(app)
    context = read_context(app / "image")
    assert "rayjob-context/wheels/alpha-1.0-py3-none-any.whl" in context
    assert not re.search(b"index-password|secret-value|url-password", b"".join(context.values()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [{"DB": "redis://:pass@db"}, {"WANDB_API_KEY": "8f3a9c0d71be46f2a5d9e8c7b1043f6a"}]
)
def test_credential_is_rejected_if_a_source_build_would_get_it(project, index, env):
    index.add_sdist("native", {"setup.py": "import setuptools; setuptools.setup()"})
    app = project(deps=["native"], uv=index.get_uv_settings(), env=env)
    with pytest.raises(ConfigError, match="in `env` looks like a credential"):
        write_context(app.lock())
    assert not (app / "image").exists()


def test_only_an_unedited_dockerfile_is_replaced(project):
    app = project(files={"image/notes.txt": "mine", "Dockerfile": "FROM mine"}).lock()
    write_context(app)
    write_context(app, base="other")
    assert "FROM other\n" in (app / "image/Dockerfile").read_text()
    assert (app / "image/notes.txt").read_text() == "mine"

    edited = (app / "image/Dockerfile").read_text() + "RUN apt-get update\n"
    app.write({"image/Dockerfile": edited, "other/rayjob-context/mine.txt": ""})
    snapshot = app.take_snapshot()
    for output in ("image", ".", "other", "pyproject.toml"):
        with pytest.raises(ConfigError, match="was edited or not written by"):
            write_context(app, output=output)
    assert app.take_snapshot() == snapshot


def test_base_with_dockerfile_syntax_is_rejected(project):
    app, generator = project(), random.Random(0)
    for character in " \t\n\r$\\\"'#{}`=é":
        position = generator.randrange(len(BASE) + 1)
        with pytest.raises(ConfigError, match="not the name of an image"):
            write_context(app, base=BASE[:position] + character + BASE[position:])
