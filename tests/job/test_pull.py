"""Naming and downloading a job's results."""

import hashlib
import json
import multiprocessing
import os
import signal
import warnings
from contextlib import nullcontext
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob import ClusterError, ConfigError, RayjobError
from rayjob.job.patterns import compile_patterns
from rayjob.job.pull.files import JobResults
from rayjob.job.pull.listings import Listing
from rayjob.job.pull.node_source import create_range_requests
from rayjob.job.pull.sources import RecordSource
from rayjob.protocol.naming import METADATA_DIRECTORY, select_items
from rayjob.protocol.results import CHUNK_BYTES, ResultFile

HEAD_NODE = "head (10.0.0.1)"
FAKE_CHUNK_BYTES = 2**18


def create_result_file(path, content=b"", node=HEAD_NODE, **fields):
    return ResultFile(path, len(content), hashlib.sha256(content).hexdigest(), node, **fields)


class FakeSource:
    """A node with `files`, in which a string is a link's target. It fails after `byte_limit`."""

    def __init__(self, files, node=HEAD_NODE, byte_limit=None):
        self.contents = list(files.values())
        self.byte_limit = byte_limit
        self.sent_bytes = 0
        self.files = [
            create_result_file(path, node=node, link=content)
            if isinstance(content, str)
            else create_result_file(path, content, node)
            for path, content in files.items()
        ]

    def stream_files(self, offsets):
        for file_index, start in offsets:
            content = self.contents[file_index]
            for offset in range(start, len(content), FAKE_CHUNK_BYTES):
                if self.byte_limit is not None and self.sent_bytes >= self.byte_limit:
                    raise ClusterError("connection lost")
                chunk = content[offset : offset + FAKE_CHUNK_BYTES]
                self.sent_bytes += len(chunk)
                yield chunk


def pull_files(output_directory, *sources, job_id="j", nonce_prefix="aaaaaa", patterns=()):
    listing = Listing(sources, driver_node=HEAD_NODE)
    results = JobResults(job_id, nonce_prefix, lambda *_: nullcontext(listing))
    return results.pull(compile_patterns(patterns, "patterns"), output_directory)


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and METADATA_DIRECTORY not in path.parts
    }


def test_second_pull_fetches_only_changed_files(tmp_path):
    files = {"a": b"1", "d/b": b"1", "empty": b""}
    assert pull_files(tmp_path, FakeSource(files)).fetched == ["a", "d/b", "empty"]
    source = FakeSource(files | {"a": b"22"})
    pulled = pull_files(tmp_path, source)
    assert pulled.fetched == ["a"]
    assert pulled.present == ["d/b", "empty"]
    assert pulled.size == source.sent_bytes == 2
    assert read_files(tmp_path) == files | {"a": b"22"}


def test_files_that_the_user_modified_or_created_are_not_overwritten(tmp_path):
    pull_files(tmp_path, FakeSource({"d/modified": b"1"}))
    (tmp_path / "d/modified").write_bytes(b"local")
    (tmp_path / "created").write_bytes(b"local")
    source = FakeSource({"d/modified": b"22", "created": b"22"})
    assert pull_files(tmp_path, source).yours == ["created", "d/modified"]
    assert source.sent_bytes == 0
    assert read_files(tmp_path) == {"d/modified": b"local", "created": b"local"}


@pytest.mark.parametrize("job_id", ["j", "other"], ids=["reused ID", "another ID"])
def test_pull_that_would_overwrite_another_run_downloads_nothing(tmp_path, job_id):
    pull_files(tmp_path, FakeSource({"model.pt": b"A"}))
    source = FakeSource({"log": b"B", "model.pt": b"B"})
    with pytest.raises(ConfigError, match=r"model\.pt from j@aaaaaa"):
        pull_files(tmp_path, source, job_id=job_id, nonce_prefix="bbbbbb")
    assert read_files(tmp_path) == {"model.pt": b"A"}


def test_runs_share_a_directory_if_their_files_do_not_conflict(tmp_path):
    pull_files(tmp_path, FakeSource({"a": b"A", "same": b"1", "deleted": b"A"}))
    (tmp_path / "deleted").unlink()
    source = FakeSource({"b": b"B", "same": b"1", "deleted": b"B"})
    pull_files(tmp_path, source, nonce_prefix="bbbbbb")
    assert read_files(tmp_path) == {"a": b"A", "b": b"B", "same": b"1", "deleted": b"B"}


def test_file_that_two_runs_have_in_common_belongs_to_the_first(tmp_path):
    pull_files(tmp_path, FakeSource({"model.pt": b"initial"}))
    pull_files(tmp_path, FakeSource({"model.pt": b"initial"}), nonce_prefix="bbbbbb")
    with pytest.raises(ConfigError, match="would overwrite"):
        pull_files(tmp_path, FakeSource({"model.pt": b"trained"}), nonce_prefix="bbbbbb")


def test_reused_id_gets_its_own_default_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for nonce_prefix, content in (("aaaaaa", b"A"), ("bbbbbb", b"B"), ("aaaaaa", b"A2")):
        pull_files(None, FakeSource({"model.pt": content}), nonce_prefix=nonce_prefix)
    assert read_files(tmp_path / "rayjob-runs/j") == {"model.pt": b"A2"}
    assert read_files(tmp_path / "rayjob-runs/j@bbbbbb") == {"model.pt": b"B"}


def test_files_that_release_0_2_0_pulled_are_recognised_and_not_overwritten(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"A")
    status = (tmp_path / "model.pt").stat()
    row = [hashlib.sha256(b"A").hexdigest(), 1, status.st_mtime_ns, status.st_ctime_ns]
    (tmp_path / ".rayjob").mkdir()
    (tmp_path / ".rayjob/pulled.json").write_text(json.dumps({"model.pt": row}))
    assert pull_files(tmp_path, FakeSource({"model.pt": b"A"})).present == ["model.pt"]
    with pytest.raises(ConfigError, match="from an earlier run"):
        pull_files(tmp_path, FakeSource({"model.pt": b"B"}))


@pytest.mark.parametrize(
    "content", [b"[]", b"null", b"", b"\xff", b'{"a": []}', b'{"a": 1}', b'{"a": ["x", "1", 2, 3]}']
)
def test_damaged_download_state_is_reported_and_not_overwritten(tmp_path, content):
    state_path = tmp_path / ".rayjob/pulled.json"
    state_path.parent.mkdir()
    state_path.write_bytes(content)
    with pytest.raises(RayjobError, match=r"pulled\.json") as raised:
        pull_files(tmp_path, FakeSource({"a": b"1"}))
    assert raised.value.exit_code == 125
    assert state_path.read_bytes() == content


def test_interrupted_download_leaves_no_partial_file_and_resumes(tmp_path):
    files = {"large": Random(1).randbytes(4 * 2**20)}
    with pytest.raises(ClusterError):
        pull_files(tmp_path, FakeSource(files, byte_limit=3 * 2**20))
    assert read_files(tmp_path) == {}
    source = FakeSource(files)
    assert pull_files(tmp_path, source).fetched == ["large"]
    assert source.sent_bytes == 2**20
    assert read_files(tmp_path) == files


def test_file_that_does_not_match_its_hash_is_discarded(tmp_path):
    source = FakeSource({"a": b"old", "b": b"good"})
    source.contents[0] = b"new"
    assert pull_files(tmp_path, source).changing == ["a"]
    assert read_files(tmp_path) == {"b": b"good"}


def test_different_files_at_one_path_get_node_suffixes(tmp_path):
    worker = FakeSource({"m.pt": b"worker", "same": b"same", "x": b"file"}, "vm (10.0.0.0)")
    head = FakeSource({"m.pt": b"head", "same": b"same", "x/y": b"nested"})
    pull_files(tmp_path, worker, head)
    assert read_files(tmp_path) == {
        "m.pt": b"head",
        "m~10.0.0.0.pt": b"worker",
        "same": b"same",
        "x/y": b"nested",
        "x~10.0.0.0": b"file",
    }


def test_original_is_preferred_to_its_collected_copy():
    collected_copy = create_result_file("a", b"old", is_collected_copy=True)
    original = create_result_file("a", b"new")
    (item,) = select_items([[collected_copy], [original]])
    assert item.source_index == 1


def test_no_file_is_written_outside_the_output_directory(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    output_directory = tmp_path / "output"
    output_directory.mkdir()
    (output_directory / "link").symlink_to(outside)
    paths = ["../x", f"{outside}/x", "a/../../x", ".rayjob/partial/x", ".git/hooks/x", "link/x"]
    source = FakeSource(dict.fromkeys([*paths, "ok"], b"x"))
    assert pull_files(output_directory, source).fetched == ["ok"]
    assert os.listdir(outside) == []


def test_only_links_within_the_output_directory_are_created(tmp_path):
    safe_links = {"d/self": ".", "d/latest": "../ok"}
    unsafe_links = {"up": "..", "root": "/etc", "d/indirect": "self/../.."}
    source = FakeSource({**safe_links, **unsafe_links, "ok": b"ok"})
    assert pull_files(tmp_path, source).fetched == ["d/latest", "d/self", "ok"]
    assert (tmp_path / "d/latest").read_bytes() == b"ok"


def test_file_that_a_killed_pull_wrote_is_updated_by_the_next(tmp_path):
    class KilledSource(FakeSource):
        def stream_files(self, offsets):
            yield self.contents[0]
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(
        target=pull_files, args=(tmp_path, KilledSource({"a": b"old", "b": b"b"}))
    )
    with warnings.catch_warnings(action="ignore"):  # About a fork in a process with threads.
        process.start()
    process.join()
    assert read_files(tmp_path) == {"a": b"old"}
    assert pull_files(tmp_path, FakeSource({"a": b"new", "b": b"b"})).fetched == ["a", "b"]
    assert read_files(tmp_path) == {"a": b"new", "b": b"b"}


def test_results_named_like_the_download_state_arrive_and_do_not_replace_it(tmp_path):
    source = FakeSource({".rayjob/model": b"1", ".rayjob/pulled.json": b"2", "d/.rayjob/x": b"3"})
    expected = [".rayjob/model", ".rayjob/pulled~10.0.0.1.json", "d/.rayjob/x"]
    assert pull_files(tmp_path, source).fetched == expected
    assert pull_files(tmp_path, source).present == expected


def test_selected_link_brings_its_targets(tmp_path):
    files = {"last": "latest/best", "latest/best": "../run/1", "run/1/a": b"a", "run/2/b": b"b"}
    pull_files(tmp_path, FakeSource(files), patterns=["/last"])
    assert (tmp_path / "last/a").read_bytes() == b"a"
    assert not (tmp_path / "run/2").exists()


def test_link_follows_its_own_nodes_file_when_that_gets_a_suffix(tmp_path):
    worker = FakeSource({"m.pt": b"worker", "d/last": "../m.pt"}, "vm (10.0.0.2)")
    pull_files(tmp_path, FakeSource({"m.pt": b"head"}), worker, patterns=["last"])
    assert (tmp_path / "d/last").read_bytes() == b"worker"


def test_unmodified_output_yields_to_the_version_that_another_node_wrote(tmp_path):
    head = FakeSource({"best.pt": b"bundled"})
    head.files = [replace(head.files[0], is_unmodified=True)]
    pull_files(tmp_path, head, FakeSource({"best.pt": b"trained"}, "vm (10.0.0.2)"))
    assert read_files(tmp_path) == {"best.pt": b"trained"}


def test_unreadable_file_is_missing_only_if_selected_and_no_node_has_its_content(tmp_path):
    lost_files = [create_result_file(path, b"1", error="lost") for path in ("a", "twin")]
    sources = [RecordSource(lost_files, {}), FakeSource({"twin": b"1"}, "vm (10.0.0.2)")]
    assert pull_files(tmp_path, *sources, patterns=["twin"]).missing == {}
    assert pull_files(tmp_path, *sources).missing == {"a": "lost"}
    assert read_files(tmp_path) == {"twin": b"1"}


@given(st.lists(st.tuples(st.binary(max_size=4), st.booleans(), st.booleans()), max_size=40))
def test_record_source_streams_packed_and_separate_files_in_order(rows):
    stored = {"pack": b""}
    files = []
    for content, is_packed, _ in rows:
        file = create_result_file("file", content, location="head")
        if is_packed:
            file = replace(file, pack="pack", pack_offset=len(stored["pack"]))
            stored["pack"] += content
        else:
            stored[file.sha256] = content
        files.append(file)
    source = RecordSource(files, {"head": lambda name, offset: iter([stored[name][offset:]])})
    indexes = [index for index, (_, _, is_selected) in enumerate(rows) if is_selected]
    streamed = b"".join(source.stream_files([(index, 0) for index in indexes]))
    assert streamed == b"".join(rows[index][0] for index in indexes)


FILE_SIZES = st.sampled_from([0, 1, 5, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 3])
RESUME_OFFSETS = st.sampled_from([0, 0, 1])


@given(st.lists(st.tuples(FILE_SIZES, RESUME_OFFSETS), max_size=6))
def test_range_requests_cover_each_file_exactly_from_its_offset(sizes_and_offsets):
    files = [ResultFile("file", size, "", "") for size, _ in sizes_and_offsets]
    positions = [min(offset, size) for size, offset in sizes_and_offsets]
    for request in create_range_requests(files, list(enumerate(positions))):
        assert 0 < request.length <= CHUNK_BYTES
        start = request.start
        remaining = request.length
        for file_index in request.file_indexes:
            assert positions[file_index] == start
            length = min(files[file_index].size - start, remaining)
            positions[file_index] += length
            remaining -= length
            start = 0
        assert remaining == 0
    assert positions == [file.size for file in files]
