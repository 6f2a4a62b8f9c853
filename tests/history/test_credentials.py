"""A submission leaves no credential in the history, the cache, the job's record or the output."""

import json
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from rayjob import ConfigError
from rayjob.history import lookup

SECRET = "k3Xq9TzLw2Rb7VnA5hYc8MdE"
VARIABLES = {
    "CACHE": f"redis://:{SECRET}@host",
    "DB": f"postgresql://me:a/{SECRET}@host/x",
    "REPLICA": f"postgresql://host/x?password={SECRET}",
    "PIP_INDEX_URL": f"https://host/{SECRET}/org",
}


def read_expanded(path):
    with suppress(zlib.error):
        return zlib.decompress(path.read_bytes())
    return path.read_bytes()


@pytest.mark.slow
def test_url_credentials_in_env_reach_only_the_job(app, dashboard, tmp_path, history_directory):
    app.update_settings(env=VARIABLES)
    arguments = ["submit", "-v", "--no-wait", "--address", dashboard.url]
    result = app.run_cli(*arguments, env={"RAYJOB_CACHE_DIR": str(tmp_path / "cache")}).ok
    job_id = result.stdout.strip()
    assert dashboard.read_spec(job_id).env == VARIABLES

    paths = filter(Path.is_file, [*history_directory.rglob("*"), *tmp_path.glob("cache/**/*")])
    recorded_bundle = lookup.find_entry(job_id).bundle
    contents = {
        "output": result.stderr.encode(),
        "job record": json.dumps(dashboard.jobs[job_id]).encode(),
        "bundle": recorded_bundle.write(tmp_path).read_bytes(),
        **{path: read_expanded(path) for path in paths},
    }
    assert [name for name, content in contents.items() if SECRET.encode() in content] == []


@pytest.mark.parametrize("is_prebuilt", [False, True])
def test_bundle_with_a_secret_is_not_uploaded(app, dashboard, monkeypatch, is_prebuilt):
    app.write({"notes.txt": SECRET})
    bundle = app.build_bundle() if is_prebuilt else None
    monkeypatch.setenv("API_TOKEN", SECRET)
    upload_names = set(dashboard.uploads)
    with pytest.raises(ConfigError, match=r"notes\.txt contains the secret API_TOKEN"):
        dashboard.submit(app, bundle=bundle, secrets=["API_TOKEN"])
    assert set(dashboard.uploads) == upload_names
