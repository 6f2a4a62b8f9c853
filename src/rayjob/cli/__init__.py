"""The command line. Commands import their dependencies when they run, so that `--help` is fast."""

import gc
import os
import sys

import click

from rayjob.cli import console, history, image, job_list, jobs, project, pull, shell, submit
from rayjob.cli.follow import INTERRUPTED_EXIT_CODE
from rayjob.errors import RayjobError

_BROKEN_PIPE_EXIT_CODE = 141

# In the order in which `--help` lists them.
_COMMANDS = [
    project.init_project,
    submit.submit_job,
    shell.open_shell,
    pull.pull_results,
    project.write_bundle,
    history.inspect_bundle,
    submit.rerun_job,
    history.show_diff,
    history.checkout_job,
    job_list.list_jobs,
    jobs.show_status,
    jobs.show_logs,
    jobs.wait_for_jobs,
    jobs.stop_jobs,
    jobs.delete_jobs,
    project.run_doctor,
    project.show_config,
    image.write_image_context,
    project.print_manifest,
]


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with 1, which is also a job's exit code.
            return _BROKEN_PIPE_EXIT_CODE


@click.group(
    cls=_CommandGroup,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="rayjob")
def cli() -> None:
    """Run a uv project on a Ray cluster, from exactly what uv.lock says.

    \b
    Examples:
      rayjob init
      rayjob submit
      rayjob submit --address http://head:8265 -- python main.py
    """


def main() -> None:
    """Run the command in `sys.argv`, and exit the process."""
    gc.set_threshold(100_000)  # Imports allocate many objects and leave no garbage.
    console.install_handlers()
    try:
        exit_code = _run_command()
    except KeyboardInterrupt:
        exit_code = INTERRUPTED_EXIT_CODE
    except OSError:  # Printing the error message failed too.
        exit_code = _BROKEN_PIPE_EXIT_CODE

    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except BrokenPipeError:
            exit_code = _BROKEN_PIPE_EXIT_CODE
        except OSError:
            exit_code = exit_code or RayjobError.exit_code
    # sys.exit would join threads that are blocked on the network. Watchdogs end child processes.
    os._exit(exit_code)


def _run_command() -> int:
    """Run the command, convert any error to a message, and return the exit code."""
    try:
        return cli.main(prog_name="rayjob", standalone_mode=False) or 0
    except RayjobError as error:
        console.print_exception(error)
        return error.exit_code
    except OSError as error:
        location = f" ({error.filename})" if error.filename else ""
        fix = "check that the disk is not full, and that RAYJOB_CACHE_DIR and TMPDIR are writable"
        console.print_exception(RayjobError(f"{error.strerror or error}{location}", fix))
        return RayjobError.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return INTERRUPTED_EXIT_CODE
