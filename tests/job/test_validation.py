"""Errors and warnings about a submission before anything is sent."""

import pytest

from rayjob import ConfigError
from rayjob.job.secrets import Secrets
from rayjob.job.validation import validate_bundle_settings, validate_submission

STDIN_COMMANDS = ["bash", "python", "python -", "/bin/sh -e", "python3.12 -u - x"]


@pytest.mark.parametrize("command", STDIN_COMMANDS)
def test_command_that_reads_its_program_from_stdin_is_rejected(create_config, command):
    with pytest.raises(ConfigError, match="submit -i"):
        validate_submission(create_config(*command.split()), job_id=None)


@pytest.mark.parametrize("command", STDIN_COMMANDS)
def test_command_that_reads_its_program_from_stdin_is_accepted_with_input(create_config, command):
    validate_submission(create_config(*command.split()), job_id=None, has_input=True)


def test_oversized_metadata_is_rejected(create_config):
    with pytest.raises(ConfigError, match="50 kB"):
        validate_submission(create_config(metadata={"a": "x" * 400_000}), job_id=None)


def test_absolute_path_of_a_local_file_causes_a_warning(
    create_config, create_bundle, tmp_path, caplog
):
    model_path = tmp_path / "model.pt"
    model_path.touch()
    config = create_config("run", "/etc/passwd", f"--from={model_path}")
    validate_bundle_settings(config, create_bundle(), Secrets())
    (warning,) = caplog.messages
    assert f"add --file {model_path}" in warning
