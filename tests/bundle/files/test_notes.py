"""The summary names what the job lacks, and the ignored files that it gets."""

import logging

import pytest

import rayjob


@pytest.fixture(autouse=True)
def _capture_notes(caplog):
    caplog.set_level(logging.INFO, "rayjob")


@pytest.mark.parametrize("editable", [True, False])
def test_ignored_file_in_wheel_is_named(project, caplog, editable):
    files = {"src/app/config.local.yaml": "a: 1", "run.log": "", ".gitignore": "*.local.*\n*.log"}
    app = project(backend="uv_build", files=files, editable=editable).lock()
    app.build_bundle()
    assert "wheel has them: src/app/config.local.yaml;" in caplog.text


def test_ignored_env_file_is_named_unless_it_is_sent(project, caplog):
    app = project(files={".env": "A=1", ".gitignore": ".env"}).lock()
    app.build_bundle(env_file=".env")
    assert not caplog.text
    app.build_bundle()
    assert 'set `env-file = ".env"`' in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "name"),
    [("data", "data"), ("--input=data/", "data"), ("data/*.csv", "data/a.csv")],
)
def test_ignored_path_in_command_is_named_unless_it_is_sent(project, caplog, argument, name):
    app = project(
        files={"data/a.csv": "", ".gitignore": "data"}, entrypoint=["ls", argument]
    ).lock()
    app.build_bundle(additional_files=["data"])
    app.build_bundle(links={"data": "/mnt/data"})
    assert not caplog.text
    app.build_bundle()
    assert f'`additional-files = ["{name}"]`' in caplog.text


def test_ignored_target_of_link_is_named(project, caplog):
    app = project(files={"store/a.txt": "", ".gitignore": "store"}).lock()
    (app / "a.txt").symlink_to("store/a.txt")
    assert "store/a.txt" not in app.list_bundled_files()
    assert "lacks store/a.txt, which a symbolic link points to" in caplog.text


def test_data_next_to_script_is_named(tmp_path, caplog, monkeypatch):
    (tmp_path / "job.py").write_text("# /// script\n# ///\n")
    (tmp_path / "words.csv").touch()
    monkeypatch.chdir(tmp_path)
    rayjob.build("job.py")
    assert '`additional-files = ["words.csv"]`' in caplog.text
