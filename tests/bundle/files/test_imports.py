"""The import scanner, and the check for imported modules that a bundle lacks."""

import pytest
from support.projects import read_wheel_files

from rayjob import ConfigError
from rayjob.bundle.files.imports import Import, scan_imports


@pytest.fixture
def app_with_ignored_module(project):
    files = {"src/app/__init__.py": "", "src/app/api_pb2.py": "", ".gitignore": "*_pb2.py"}
    return project(backend="hatchling", files=files, editable=False).lock()


@pytest.fixture
def app_with_imported_module(project):
    files = {"src/app/__init__.py": "from . import api", "src/app/api.py": ""}
    return project(backend="hatchling", files=files).lock()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (b"import a.b, c as d", ["a.b", "c"]),
        (b"from a import b", ["a.b", "a"]),
        (b"from ..a import b", ["..a.b", "..a"]),
        (b"from . import a", [".a"]),
        (b"def load():\n    import a\nimport b", ["a", "b"]),
        (b"'''\nimport a\n'''", []),
        (b"importlib.import_module(name)", []),
    ],
)
def test_scan_finds_import_statements(source, expected):
    assert list(scan_imports(source)) == [Import(module, is_required=True) for module in expected]


@pytest.mark.parametrize(
    ("function", "is_required"),
    [
        ("importlib.import_module", True),
        ("import_module", True),
        ("_import_module", True),
        ("__import__", False),
    ],
)
def test_scan_finds_import_calls_with_literal_name(function, is_required):
    source = f"{function}('a.b')".encode()
    assert list(scan_imports(source)) == [Import("a.b", is_required, is_dynamic=True)]


@pytest.mark.parametrize(
    ("exception", "is_required"),
    [("ImportError", False), ("(OSError, ModuleNotFoundError)", False), ("OSError", True)],
)
def test_import_is_optional_if_import_error_is_caught(exception, is_required):
    source = f"try:\n    import a\nexcept {exception}:\n    pass\nimport b".encode()
    assert list(scan_imports(source)) == [Import("a", is_required), Import("b", is_required=True)]


def test_scan_finds_statements_in_source_with_unknown_syntax():
    assert list(scan_imports(b"x = 1 ?\nimport a")) == [Import("a", is_required=False)]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["", "try:\n  import app.api_pb2\nexcept ImportError:\n  pass"])
def test_ignored_module_that_is_not_required_is_omitted(app_with_ignored_module, source):
    bundle = app_with_ignored_module.write({"src/app/__init__.py": source}).build_bundle()
    assert "app/api_pb2.py" not in read_wheel_files(bundle, "app")


@pytest.mark.slow
def test_ignored_module_of_wheel_requires_artifacts_setting(app_with_ignored_module):
    app = app_with_ignored_module.write({"src/app/__init__.py": "from . import api_pb2"})
    with pytest.raises(ConfigError, match=r'(?s)api_pb2.py.*artifacts = \["src/app/api_pb2.py"\]'):
        app.build_bundle()
    app.data["tool"]["hatch"] = {"build": {"artifacts": ["src/app/api_pb2.py"]}}
    assert "app/api_pb2.py" in read_wheel_files(app.save().build_bundle(), "app")


def test_ignored_module_of_flat_project_requires_additional_files(project):
    app = project(files={"main.py": "import gen.api", "gen/api.py": "", ".gitignore": "gen/"})
    app.lock().commit()
    with pytest.raises(ConfigError, match=r'additional-files = \["gen/api.py"\]'):
        app.build_bundle()


@pytest.mark.slow
def test_ignored_module_of_editable_package_requires_additional_files(app_with_imported_module):
    app = app_with_imported_module.write({".gitignore": "api.py"})
    with pytest.raises(ConfigError, match=r'additional-files = \["src/app/api.py"\]'):
        app.build_bundle()
    assert "src/app/api.py" in app.list_bundled_files(additional_files=["src/app/api.py"])


@pytest.mark.slow
@pytest.mark.parametrize("editable", [True, False])
def test_excluding_imported_module_is_rejected(app_with_imported_module, editable):
    with pytest.raises(ConfigError, match="remove it from `exclude`"):
        app_with_imported_module.build_bundle(exclude=["api.py"], editable=editable)
