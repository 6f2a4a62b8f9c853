"""Conversion of ado's context files."""

import pytest
import tomli
from support.projects import create_wheel

from rayjob.init.setup import InitOptions, plan_setup

CONTEXT = """\
executionType:
  type: cluster
  clusterUrl: "http://localhost:8265"
  portForward:
    namespace: ml
    serviceName: head-svc
    localPort: 8265
packages:
  fromPyPI:
    - tabulate>=0.9
    - ray==2.52.1
    - wheels/local-1.0-py3-none-any.whl
    - /opt/wheels/onnode-1.0-py3-none-any.whl
  fromSource:
    - ../plugin
additionalFiles:
  - data/vocab.bin
envVars:
  OMP_NUM_THREADS: "1"
wait: false
runtimeEnv:
  setupTimeoutSeconds: -1
  eagerInstall: false
"""


def convert_context(app):
    """Return the `[tool.rayjob]` table that `init --from-ado context.yaml` would write."""
    plan = plan_setup(app.directory, None, InitOptions(from_ado=app / "context.yaml"))
    return tomli.loads(plan.files[app / "pyproject.toml"].decode())["tool"]["rayjob"]


def test_operation_becomes_entrypoint(project):
    files = {
        "context.yaml": "executionType: {clusterUrl: 'http://head:8265'}",
        "runs/my op.yaml": "spaces: []\noperation:\n  a: 1\n",
    }
    settings = convert_context(project(files=files))
    assert settings["entrypoint"] == "ado create operation -f 'runs/my op.yaml'"


@pytest.mark.parametrize(
    "context", [CONTEXT, "\ufeff" + CONTEXT.replace("\n", "\r\n")], ids=["LF", "BOM and CRLF"]
)
def test_every_field_is_converted(project, monkeypatch, context):
    app = project(files={"context.yaml": context, "main.py": ""})
    create_wheel(app / "wheels", "local")
    monkeypatch.chdir(app.directory)
    assert convert_context(app) == {
        "entrypoint": "python main.py",
        "packages": ["tabulate>=0.9", "wheels/local-1.0-py3-none-any.whl"],
        "from-source": ["../plugin"],
        "additional-files": [{"source": "data/vocab.bin", "target": "vocab.bin"}],
        "env": {"OMP_NUM_THREADS": "1"},
        "wait": False,
        "setup-timeout": -1,
        "eager-install": False,
        "default-cluster": "remote",
        "clusters": {
            "remote": {
                "port-forward": {"namespace": "ml", "service": "head-svc", "local-port": 8265},
                "ray-version": "2.52.1",
                "cluster-wheels": ["/opt/wheels/onnode-1.0-py3-none-any.whl"],
            }
        },
    }


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (CONTEXT.replace("envVars", "envVar"), "did you mean `envVars`"),
        (CONTEXT.replace("  type", "\ttype"), "line 2"),
        ("wait: true", "lacks `executionType`"),
        (CONTEXT + "wait: true\n", "`wait` twice"),
    ],
    ids=["unknown key", "syntax", "missing key", "duplicate key"],
)
def test_invalid_context_is_rejected(project, context, message):
    result = project(files={"context.yaml": context}).run_cli("init", "--from-ado", "context.yaml")
    result.assert_failed(2, "context.yaml", message)


@pytest.mark.slow
def test_context_without_packages_uses_packages_of_nodes(job, ray):
    app = job("import imagelib; report(imagelib.VERSION)")
    app.write({"context.yaml": f"executionType: {{type: cluster, clusterUrl: '{ray.url}'}}"})
    assert app.run_cli("init", "--from-ado", "context.yaml").ok
    assert app.lock().run_cli("submit", env=ray.env).report == "2.8.0+vendor"
