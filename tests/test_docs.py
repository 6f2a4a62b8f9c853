"""The manual agrees with the code."""

import json
import re
import shlex

import click
import pytest
import tomli
from support.manual import extract_samples, read_page
from support.projects import REPOSITORY

from rayjob.bundle.model import Manifest
from rayjob.cli import cli
from rayjob.config.model import Settings, ToolSettings
from rayjob.config.validation import validate_settings
from rayjob.init.dependency import is_rayjob_requirement
from rayjob.protocol import codec

PAGES = [*REPOSITORY.glob("*.md"), *sorted(REPOSITORY.glob("docs/*/*.md"))]


def read_reference_section(title):
    return read_page("reference/commands.md").partition(f"\n## {title}\n")[2].partition("\n## ")[0]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_toml_samples_are_valid(path):
    for sample in extract_samples(path.read_text(), "toml"):
        validate_settings(
            ToolSettings, tomli.loads(sample).get("tool", {}).get("rayjob", {}), path.name
        )


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_resolve(path):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        titles = re.findall(r"(?m)^#+ (.*)", (path.parent / (name or path.name)).read_text())
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles),
        ]


def test_the_reference_has_every_setting_with_its_default():
    rows = re.findall(r"(?m)^\| `([\w-]+)` \| (?:`(.*?)` )?\|", read_page("reference/settings.md"))
    defaults = Settings().to_dict() | ToolSettings().to_dict()
    documented = {name: json.loads(default or "null") for name, default in rows}
    assert documented == {**defaults, "entrypoint": None}


def test_the_reference_has_every_command():
    assert re.findall(r"(?m)^\| `(\w+)", read_reference_section("Commands")) == list(cli.commands)


def test_the_reference_has_every_flag_and_no_other():
    options = [p for c in cli.commands.values() for p in c.params if isinstance(p, click.Option)]
    documented = set(
        re.findall(
            r"`(--[\w-]+)", read_reference_section("Commands") + read_reference_section("Flags")
        )
    )
    assert [o.opts for o in options if not o.hidden and not documented & {*o.opts}] == []
    assert documented <= {name for o in options for name in [*o.opts, *o.secondary_opts]}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_sample_command_parses(path):
    for sample in extract_samples(path.read_text(), "sh"):
        for line in re.findall(r"(?m)(?:^| )rayjob (\w(?:(?! [|>] ).)*)", sample):
            name, *arguments = shlex.split(line, comments=True)
            own_arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments
            parser = cli.commands[name].make_parser(click.Context(cli.commands[name]))
            assert parser.parse_args(own_arguments)[1] == [], line


def test_the_readme_links_every_page():
    linked = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", (REPOSITORY / "README.md").read_text())
    pages = [f"{path.parent.name}/{path.name}" for path in REPOSITORY.glob("docs/*/*.md")]
    assert sorted(linked) == sorted(pages)


def test_each_test_that_the_design_names_exists():
    tests = "".join(path.read_text() for path in REPOSITORY.glob("tests/integration/*.py"))
    tests += (REPOSITORY / "tests/node/test_ray_internals.py").read_text()
    rows = read_page("reference/ray-internals.md")
    names = re.findall(r"(?m)\| `([\w ]+)`(?: \*)? \|$", rows)
    assert names
    assert [name for name in names if f"def {name}" not in tests] == []


def test_the_format_page_has_every_key_of_the_manifest():
    for key in codec.to_plain(Manifest("name", "1.0"), keep_defaults=True):
        assert f"`{key}`" in read_page("reference/bundle-format.md")


def test_no_sample_installs_rayjob_from_an_index():
    example = REPOSITORY / "example_project"
    texts = [sample for path in PAGES for sample in extract_samples(path.read_text(), "toml")]
    for data in map(tomli.loads, [*texts, (example / "pyproject.toml").read_text()]):
        lists = [data.get("build-system", {}).get("requires", [])]
        for requirements in [*lists, *data.get("dependency-groups", {}).values()]:
            for requirement in filter(is_rayjob_requirement, requirements):
                assert " @ " in requirement


def test_the_example_has_the_current_hook():
    copy = REPOSITORY / "example_project/.rayjob-tools/rayjob_hook.py"
    assert copy.read_text() == (REPOSITORY / "src/rayjob/plugin/backend.py").read_text()
