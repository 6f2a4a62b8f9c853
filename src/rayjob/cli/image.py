"""The `image` command."""

from pathlib import Path

import click

from rayjob.cli import console
from rayjob.cli.flags import (
    PATH,
    bundle_flags,
    cluster_flags,
    job_argument,
    json_flag,
    project_flags,
)
from rayjob.cli.options import RequestOptions, pass_options


@click.command("image", short_help="Write a Docker build context from the lock.")
@job_argument
@click.option("--base", required=True, metavar="IMAGE", help="An image that has the cluster's Ray.")
@click.option(
    "-o",
    "--out-dir",
    "output_directory",
    required=True,
    type=PATH,
    metavar="DIR",
    help="Where to write the build context.",
)
@click.option("--python-version", metavar="X.Y", help="The base's; default: the project's.")
@project_flags
@cluster_flags
@bundle_flags
@json_flag
@pass_options(options=RequestOptions)
def write_image_context(
    options: RequestOptions,
    base: str,
    output_directory: Path,
    python_version: str | None,
    as_json: bool,
) -> None:
    """Write a build context that installs the job's locked packages, and print a tag for it.

    The image has none of the project's code. Jobs on it download and install no locked package.

    \b
    Example:
      tag=$(rayjob image --base rayproject/ray:2.61.0-py312 -o build/image)
      docker build -t registry.example.com/ml/ray:$tag build/image
    """
    from rayjob.image import write_build_context

    request = options.to_request({"python-version": python_version} if python_version else {})
    tag = write_build_context(request, base, output_directory)
    if as_json:
        console.print_json({"path": str(output_directory), "tag": tag})
    else:
        click.echo(tag)
