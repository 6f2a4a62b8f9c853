"""The benchmark's projects, and the loop that measures variants alternately."""

import sys
import time
from functools import cached_property

from support.clusters import CURRENT_RAY
from support.projects import REPOSITORY, UV, Project, run_command

JOB = """\
import sys, time
import ray
{imports}
EDIT = 0

def work(n):
    {work}

@ray.remote(num_cpus=0)
class Actor:
    def ready(self):
        return True

if __name__ == "__main__":
    ray.init()
    if "actors" in sys.argv:
        start_time = time.time()
        ray.get([actor.ready.remote() for actor in [Actor.remote() for _ in range(16)]])
        print("SECONDS", time.time() - start_time)
    print("RESULT", EDIT, ray.get([ray.remote(work).remote(n) for n in (3, 4)]))
"""
PANDAS = "import gitdep, lib0, pandas; return int(pandas.DataFrame({'n': range(n)}).n.sum())"
TORCH_IMPORTS = "import torch\nfrom transformers import BertConfig, BertModel"
TORCH = (
    "size = dict(hidden_size=24, num_hidden_layers=1, intermediate_size=24, vocab_size=10); "
    "BertModel(BertConfig(**size))(torch.arange(n)[None]); return int(torch.arange(n).sum())"
)
MEDIUM = ["pandas", "pyarrow", "gitdep"]
LARGE = ["boto3", "celery", "dask", "django", "fastapi[standard]", "jupyter", "scrapy", "sphinx"]
MODULE_SOURCE = "".join(
    f"def step{n}(value):\n    return value * {n} + NUMBER\n\n\n" for n in range(40)
)


class Harness:
    def __init__(self, directory, ray, runs):
        self.directory, self.ray, self.runs = directory, ray, runs
        self._edit_count = 0

    @cached_property
    def small(self):
        return self.create_project("small", [], "return sum(range(n))")

    @cached_property
    def medium(self):
        return self.create_project("medium", MEDIUM, PANDAS, members=1)

    @cached_property
    def large(self):
        return self.create_project("large", [*MEDIUM, *LARGE], PANDAS, members=20, modules=250)

    @cached_property
    def torch(self):
        return self.create_project("ml", ["torch", "transformers"], TORCH, imports=TORCH_IMPORTS)

    @cached_property
    def _gitdep(self):
        remote = Project(self.directory / "gitdep", backend="hatchling")
        remote.commit()
        return {"git": remote.directory.as_uri()}

    @cached_property
    def _rayjob(self):
        run_command(UV, "build", "--wheel", "-o", self.directory, REPOSITORY)
        return {"path": str(next(self.directory.glob("rayjob-*.whl")))}

    def create_project(self, name, deps, work, members=0, modules=0, imports=""):
        libraries = [f"lib{number}" for number in range(members)]
        sources = {"rayjob": self._rayjob, "gitdep": self._gitdep}
        sources |= {library: {"workspace": True} for library in libraries}
        files = {
            "src/app/__init__.py": "",
            "src/app/main.py": JOB.format(work=work, imports=imports),
        }
        files |= {".gitignore": ".venv\ndist\n__pycache__\n"}
        app = Project(
            self.directory / name,
            name="app",
            python=f"=={sys.version_info.major}.{sys.version_info.minor}.*",
            deps=[f"ray[default]=={CURRENT_RAY}", *deps, *libraries],
            backend="hatchling",
            files=files,
            uv={"sources": sources, "workspace": {"members": ["libs/*"]}},
            entrypoint="python -m app.main",
            clusters={"bench": {"address": self.ray.url}},
            jobs={"preload": {"preload": True}},
        )
        for library in libraries:
            code = {
                f"src/{library}/m{n}.py": f"NUMBER = {n}\n{MODULE_SOURCE}" for n in range(modules)
            }
            Project(app / f"libs/{library}", backend="hatchling", files=code)
        app.data["dependency-groups"] = {"dev": ["rayjob"]}
        app.save().run_uv("sync", "--python", sys._base_executable)
        app.commit()
        return app

    def edit_source(self, app):
        """Change the project's source, and return the text that its output must now contain."""
        self._edit_count += 1
        head, _, rest = (app / "src/app/main.py").read_text().partition("EDIT = ")
        tail = rest.partition("\n")[2]
        app.write({"src/app/main.py": f"{head}EDIT = {self._edit_count}\n{tail}"})
        return f"RESULT {self._edit_count} [3, 6]"

    def measure_alternately(self, variants, before_round=lambda: None, warm_up=True):
        """Call each variant once per round, in rotating order; return the results by name."""
        samples = {name: [] for name in variants}
        names = list(variants)
        for round_index in range(-1 if warm_up else 0, self.runs):
            before_round()
            offset = round_index % len(names)
            for name in names[offset:] + names[:offset]:
                value = variants[name]()
                if round_index >= 0:
                    samples[name].append(value)
        return samples

    def wait_until_idle(self):
        """Wait for the previous job's processes to exit, so that they do not slow the next."""
        while any(job["status"] in ("PENDING", "RUNNING") for job in self.ray.list_jobs()):
            time.sleep(0.2)
        time.sleep(0.5)


def measure_seconds(action, *arguments, **options):
    start_time = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start_time
