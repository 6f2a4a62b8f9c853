"""The entry point of `rayjob`. It defers its imports until it can handle Ctrl-C."""

import os
import sys

from rayjob.errors import ConfigError, check_platform


def main() -> None:
    try:
        _reopen_closed_streams()
        check_platform()
        from rayjob import cli

        cli.main()
    except KeyboardInterrupt:
        os._exit(130)
    except ConfigError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(error.exit_code)


def _reopen_closed_streams() -> None:
    """Open /dev/null for each closed standard stream, so that no file reuses its descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


if __name__ == "__main__":
    main()
