"""The selection of an input's files among a run's results."""

import hashlib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.job.inputs import parse_input
from rayjob.protocol import input_files
from rayjob.protocol.naming import select_items
from rayjob.protocol.results import ResultFile

TREE = {
    "out/a": "1",
    "out/last": "-> a",
    "out/shared": "-> ../cache/b",
    "out/root": "-> ..",
    "outer": "2",
    "cache/b": "3",
    "cache/loop": "-> loop",
    "latest": "-> out",
}


def create_file(path, content, node="head", **fields):
    if content.startswith("-> "):
        return ResultFile(path, 0, "", node, link=content[3:])
    return ResultFile(path, 1, hashlib.sha256(content.encode()).hexdigest(), node, **fields)


def select(spec, tree=TREE):
    files = [create_file(path, content) for path, content in tree.items()]
    return select_items([files], None, input_files.create_patterns(spec.path))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("job:out/a", {"out/a": "out/a"}),
        ("job:out/a:in/", {"in/a": "out/a"}),
        ("job:out/a:.", {"a": "out/a"}),
        ("job:out/last:model", {"model": "out/a"}),
        ("job:latest/last:in/", {"in/last": "out/a"}),
        ("job:./out/:in", {"in/a": "out/a", "in/last": "out/last", "in/shared": "cache/b"}),
        ("job:latest:in/", {"in/a": "out/a", "in/last": "out/last", "in/shared": "cache/b"}),
        ("job:.:all", {f"all/{path}": path for path in TREE}),
        ("job:cache/loop", {}),
        ("job:ou", {}),
        ("job:*", {}),
    ],
)
def test_paths_are_mapped_to_the_target(text, expected):
    spec = parse_input(text)
    assert input_files.map_paths(spec, select(spec)) == expected


def test_digest_of_one_file_is_its_sha256():
    digest = input_files.compute_digest(select(parse_input("job:outer")))
    assert digest == hashlib.sha256(b"2").hexdigest()


@pytest.mark.parametrize("change", [{"out/a": "9"}, {"out/new": "1"}, {"cache/b": "9"}])
def test_changed_content_is_rejected(change):
    spec = parse_input("job:out")
    spec = replace(spec, digest=input_files.compute_digest(select(spec)))
    assert input_files.check_items(spec, select(spec, TREE | {"outer": "9"})) is None
    assert "has changed" in input_files.check_items(spec, select(spec, TREE | change)).message


def test_without_a_file_of_the_driver_the_newest_gets_the_name():
    files = [
        create_file("ckpt", "old", "a (10.0.0.1)", modified_ns=1),
        create_file("ckpt", "new", "b (10.0.0.2)", modified_ns=2),
    ]
    names = {item.name: item.file.node[0] for item in select_items([files], "head")}
    assert names == {"ckpt": "b", "ckpt~10.0.0.1": "a"}


paths = st.lists(st.sampled_from(["a", "b", "[c]"]), min_size=1, max_size=3).map("/".join)
links = st.tuples(st.sampled_from(["", "../", "../../"]), paths).map(lambda x: f"-> {x[0]}{x[1]}")


@given(st.dictionaries(paths, links | st.just("content"), max_size=6), paths)
def test_any_links_give_paths_inside_the_target(tree, path):
    spec = parse_input(f"job:{path}:target")
    mapping = input_files.map_paths(spec, select(spec, tree))
    assert all(f"{name}/".startswith("target/") for name in mapping)
