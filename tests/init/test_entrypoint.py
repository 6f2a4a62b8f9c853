"""The entrypoint that `init` infers."""

import pytest

from rayjob.config.project import Project
from rayjob.init.entrypoint import infer_entrypoint

UV_STUB = 'def main():\n    print("Hello from app!")\n\n\nif __name__ == "__main__":\n    main()\n'
UV_PACKAGE_STUB = 'def main() -> None:\r\n    print("Hello from app!")\r\n'
GUARD = "\nif __name__ == '__main__': pass"


@pytest.mark.parametrize(
    ("files", "console_scripts", "expected"),
    [
        ({"main.py": UV_STUB, "train.py": "import sys, ray"}, [], "python train.py"),
        ({"main.py": UV_STUB, "train.py": "import torch"}, [], "python train.py"),
        ({"main.py": UV_STUB, "scripts/train.py": "import ray"}, [], None),
        ({"main.py": UV_STUB + "train()"}, [], "python main.py"),
        (
            {"main.py": "import rayon\npattern = '\\d'", "z z.py": "from ray import get"},
            [],
            "python 'z z.py'",
        ),
        ({"main.py": "import tasks", "tasks.py": "import ray"}, [], "python main.py"),
        ({"main.py": "import tasks", "tasks.py": "import ray" + GUARD}, [], None),
        ({"train.py": "import ray", "evaluate.py": "import ray"}, [], None),
        ({"constants.py": "", "setup.py": GUARD}, [], None),
        ({"src/app/__main__.py": ""}, [], "python -m app"),
        (
            {"src/app/__init__.py": UV_PACKAGE_STUB, "main.py": "import ray"},
            ["app"],
            "python main.py",
        ),
        ({"src/app/__init__.py": "def main(): pass"}, ["app"], "app"),
        ({"benchmark.py": "import ray"}, ["app"], None),
        ({}, ["train", "serve"], None),
    ],
)
def test_entrypoint_is_inferred_only_if_unambiguous(
    project, recwarn, files, console_scripts, expected
):
    app = project(files=files)
    app.data["project"]["scripts"] = dict.fromkeys(console_scripts, "app:main")
    assert infer_entrypoint(Project.find(app.save().directory)) == expected
    assert not any("escape" in str(warning.message) for warning in recwarn)
