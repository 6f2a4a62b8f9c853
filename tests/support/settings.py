"""Loading of a test project's settings, without the CLI."""

from rayjob.config.loader import Request, load_config


def load_project_config(project, **request_fields):
    return load_config(Request(project=project.directory, **request_fields))
