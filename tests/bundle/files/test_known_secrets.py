"""Which values are distinctive enough to search a bundle for."""

import base64
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.bundle.files.known_secrets import collect_known_secrets, is_distinctive
from rayjob.config.loader import Request, load_config

VALUE = "k3Xq9TzLw2Rb7VnA5hYc8MdE"


def collect_values(app):
    config = load_config(Request(project=app.directory))
    return {value.decode() for value in collect_known_secrets(config, include_urls=True).values}


@pytest.mark.parametrize(
    "assignment",
    [
        "DEBUG=true",
        "STAGE=production",
        "REGION=ap-southeast-2",
        "LLM=Qwen2.5-Coder-32B-Instruct-GPTQ-Int4",
        "TOKENIZER=meta-llama/Llama-3.1-8B-Instruct",
        "PIPELINE=StableDiffusionXLImg2ImgPipeline",
        "PAD_TOKEN=<|reserved_special_token_0|>",
        "MODEL_REVISION=9fceb02d0ae598e95dc970b74767f19372d61af8",
        "TENANT=3fa85f64-5717-4562-b3fc-2c963f66afa6",
        "DATA=/mnt/runs/9fceb02d0ae598e95dc970b7",
        "S3_KEY=data/2024/train-00000-of-00001.parquet",
        "GOOGLE_APPLICATION_CREDENTIALS=keys/project-1a2b3c4d5e6f.json",
        "API_URL=https://api.host/v1/k3Xq9TzLw2Rb7VnA",
        "POSTGRES_PASSWORD=postgres",
        "MINIO_SECRET_KEY=minioadmin123",
        "PASSWORD=password1234",
        "SECRET_KEY=change-me-in-production",
        "API_KEY=sk-ant-api03-...",
        "WANDB_API_KEY=paste_wandb_api_key_here",
        "DB_PASSWORD=mlflow_pass123",
        "DB_SECRET=prod/ml-platform/db-credentials",
        "IMAGE=trainer:3f9a1c2b7d4e8f60",
        "SUBNET=subnet-0bb1c79de3a1b2c3d",
        "API_KEY=your-api-key-goes-here",
        "API_KEY=sk-xxxxxxxxxxxxxxxxxxxxxxxx",
    ],
)
def test_common_value_is_not_distinctive(assignment):
    assert not is_distinctive(*assignment.split("="))


@pytest.mark.parametrize(
    "assignment",
    [
        f"HF_TOKEN=hf_{VALUE}",
        f"OPENAI=sk-{VALUE}",
        f"AWS_SECRET_ACCESS_KEY=/{VALUE}/a+b",
        "WANDB_API_KEY=9fceb02d0ae598e95dc970b74767f19372d61af8",
        "SERVICE_KEY=9fceb02d0ae598e95dc970b74767f193",
        "DB_PASSWORD=Tr0ub4dor&3",
        "DB_PASSWORD=correct-horse-battery-staple",
    ],
)
def test_credential_is_distinctive(assignment):
    assert is_distinctive(*assignment.split("="))


@pytest.mark.parametrize(
    ("value", "is_known"), [("sk-proj-1234567890abcdef", False), (VALUE, True)]
)
def test_value_in_env_template_is_known_only_if_random(project, value, is_known):
    app = project(
        files=dict.fromkeys([".env", ".env.example"], f"API_KEY={value}"), env_file=".env"
    )
    config = load_config(Request(project=app.directory))
    assert (value.encode() in collect_known_secrets(config, include_urls=True).values) == is_known


@given(
    template=st.sampled_from(
        [
            "{}\n",
            "A=1\nexport API_KEY={} # A comment.\r\n",
            "API_KEY='{}'",
            '{{"user":"me","auth":{{"password":"{}"}}}}',
            "[default]\naws_secret_access_key = {}\n",
            "users:\n- user:\n    token: {}\n",
            "DB=redis://:{}@host/0\n",
            "SLACK_WEBHOOK=https://host/services/a/{}\n",
        ]
    ),
    seed=st.integers(0, 3),
)
def test_value_is_extracted_from_a_secret_file(app_with_secret_file, template, seed):
    value = base64.b64encode(random.Random(seed).randbytes(25), b"AB").decode()
    app_with_secret_file.write({"login": template.format(value)})
    assert value in collect_values(app_with_secret_file)


@pytest.fixture(scope="module")
def app_with_secret_file(shared_project):
    return shared_project(secret_files=["login"])


def test_credentials_of_every_job_cluster_and_index_are_known(project, monkeypatch, tmp_path):
    names = ["OTHER_JOB", "PROD", "GATEWAY", "UV_INDEX_CORP_PASSWORD", "REFERENCED"]
    for name in names:
        monkeypatch.setenv(name, VALUE + name)
    (tmp_path / "netrc").write_text(f"machine host login me password {VALUE}netrc")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("UV_INDEX", f"https://me:{VALUE}%2Findex@host/simple")
    app = project(
        files={"token": f"{VALUE}file\n", "vars.txt": "API_KEY=${REFERENCED}"},
        jobs={"other": {"secrets": ["OTHER_JOB?"], "env-file": "vars.txt"}},
        clusters={
            "prod": {"token-env": "PROD", "headers": {"Authorization": "Bearer ${GATEWAY}"}},
            "staging": {"token-file": "token"},
        },
        uv={"find-links": [f"https://host/{VALUE}path/"]},
    )
    suffixes = [*names, "netrc", "%2Findex", "/index", "file"]
    assert collect_values(app) >= {f"host/{VALUE}path", *(VALUE + each for each in suffixes)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Xk29\\$fjQp71LmZr"', "Xk29$fjQp71LmZr"),
        ("[k29fjQp71LmZr8", "[k29fjQp71LmZr8"),
        ("{k29fjQp71LmZr8", "{k29fjQp71LmZr8"),
        ("Xk29fj'Qp71LmZr'", "Xk29fjQp71LmZr"),
    ],
)
def test_value_of_an_env_file_is_what_uv_parses(project, text, expected):
    app = project(env_file=".env", files={".env": f"DB_PASSWORD={text}\n"})
    assert expected in collect_values(app)


def test_commit_in_the_path_of_an_index_is_not_a_secret(project):
    url = "https://host/72d9c316d3f6ede485146fe5aabd4e61dbc59069"
    values = collect_values(project(uv={"index": [{"url": url}]}))
    assert [value for value in values if value in url] == []
