"""Conversion of `--runtime-env` to settings."""

import shlex
from contextlib import suppress
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rayjob import ConfigError
from rayjob.bundle.builder import build_bundle
from rayjob.bundle.target import Target
from rayjob.config.loader import load_config
from rayjob.config.readers import read_yaml
from rayjob.config.runtime_env import convert_runtime_env
from rayjob.job.plan import create_plan
from rayjob.job.secrets import Secrets

KEYS = st.sampled_from(
    [
        *("working_dir", "excludes", "py_modules", "pip", "uv", "conda", "env_vars", "container"),
        *("image_uri", "config", "packages", "pip_install_options", "image", "run_options", 1),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", "x", "-e 'x", "s3://b/a.zip"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(KEYS, values, max_size=2),
    max_leaves=4,
)


def convert_yaml(text):
    return convert_runtime_env(yaml.safe_load(text), "env.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("env_vars:\n  # A: b\npip:\nconfig:\nconda:\nexcludes:\ncontainer:", {}),
        ("pip: {packages: [x], pip_check: true}", {"packages": ["x"]}),
        ("pip: requirements.txt", {"packages": ["-r requirements.txt"]}),
        (
            "working_dir: /app\npip: ['-r ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/r.txt']",
            {"packages": ["-r /app/r.txt"]},
        ),
        (
            "uv: {packages: [x], uv_pip_install_options: [--no-index, -q, -f, w, --index=s://h]}",
            {"packages": ["--no-index", "-f w", "--extra-index-url s://h", "x"]},
        ),
        (
            "config: {setup_timeout_seconds: 5, eager_install: false, log_files: [a]}",
            {
                "setup-timeout": 5,
                "eager-install": False,
                "runtime-env": {"config": {"log_files": ["a"]}},
            },
        ),
        (
            "container: {image: i, run_options: ['-v /a:/b', '--env=A=b c', -e, 'B=c d']}",
            {"image": "i", "container-options": ["-v", "/a:/b", "--env=A=b c", "-e", "B=c d"]},
        ),
        ("preload_modules: [torch]", {"preload": ["torch"]}),
        (
            "_nsight: default\nworker_process_setup_hook: a.b",
            {"runtime-env": {"_nsight": "default", "worker_process_setup_hook": "a.b"}},
        ),
    ],
)
def test_fields_are_converted_to_settings(text, expected):
    assert convert_yaml(text).flags == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("env_var: {A: b}", r"(?s)`env_var`.*did you mean `env_vars`"),
        ("env_vars: {A: 1}", "`env_vars.A` has the wrong type"),
        ("env_vars: {model.lr: '1'}", "`env_vars.model.lr` is not valid"),
        ("conda: base", r"(?s)`conda`.*use `packages`"),
        ("mpi: {args: []}", "`mpi`"),
        ("pip: {packages: [x], pip_version: ==22}", "`pip.pip_version`"),
        ("uv: {packages: [x], pip_install_options: []}", "`uv.pip_install_options`"),
        ("pip: [x]\nuv: [y]", "both `pip` and `uv`"),
        ("pip: [x]\nenv_vars: {PIP_EXTRA_INDEX_URL: u}", "PIP_EXTRA_INDEX_URL"),
        ("config: {setup_timeout: 5}", "`config.setup_timeout`"),
        ("container: {image: i, worker_path: p}", "`container.worker_path`"),
        ("container: {image: i, run_options: ['-v $HOME:/h']}", "`container.run_options.0`"),
        ("container: {image: i}\nimage_uri: j", "both `image_uri` and `container`"),
        ("py_modules: ['s3://b/a.zip']", "`py_modules` must be a local path"),
        ("py_modules: lib", "`py_modules` has the wrong type"),
    ],
)
def test_unsupported_field_is_rejected_by_name(text, expected):
    with pytest.raises(ConfigError, match=expected):
        convert_yaml(text)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_mapping_is_rejected_or_has_an_effect(fields):
    def has_content(value):
        return any(map(has_content, value.values())) if isinstance(value, dict) else bool(value)

    with suppress(ConfigError):
        request = convert_runtime_env(fields, "env.yaml")
        has_effect = request.flags or request.working_dir or request.excludes or request.modules
        assert has_effect or not has_content(fields)


@given(st.lists(st.text("ab '\"=\\", min_size=1), min_size=1, max_size=3))
def test_container_option_values_stay_whole(values):
    run_options = [f"--env {shlex.quote(value)}" for value in values]
    request = convert_runtime_env({"container": {"image": "i", "run_options": run_options}}, "")
    assert request.flags["container-options"][1::2] == values


def test_file_with_only_comments_is_empty(tmp_path):
    (tmp_path / "env.yaml").write_text("# pip: [x]\n")
    assert read_yaml(tmp_path / "env.yaml") == {}


def test_anchored_excludes_start_at_the_working_directory(project):
    app = project(files={"s[1]/x": ""})
    request = convert_yaml("excludes: [/a, b/c/, '!/a/d', '*.csv', e/]")
    config = load_config(replace(request, working_dir=app / "s[1]", argv=["x"]))
    assert config.settings.exclude == [r"/s\[1]/a", r"/s\[1]/b/c/", r"!/s\[1]/a/d", "*.csv", "e/"]


@pytest.mark.slow
def test_py_modules_shadow_installed_packages_in_a_subdirectory(project, node, tmp_path):
    files = {"sub/main.py": "import six; print(six.ORIGIN)", "../six.py": "ORIGIN = 'py_modules'"}
    app = project(deps=["six"], files=files).lock()
    request = convert_runtime_env({"py_modules": [str(tmp_path / "six.py")]}, "", app / "sub")
    config = load_config(replace(request, argv=["python", "main.py"]))
    bundle = build_bundle(config, Target(python=node.python_version))
    plan, uploads = create_plan(config, bundle, Secrets())
    result = node.wait_for_launcher(plan, node.start_launcher(plan, uploads))
    assert result.ok.stdout == "py_modules\n"


def test_default_install_options_of_ray_add_no_lines():
    options = ["--disable-pip-version-check", "--no-cache-dir"]
    request = convert_runtime_env({"pip": {"packages": ["a"], "pip_install_options": options}}, "")
    assert request.flags["packages"] == ["a"]
