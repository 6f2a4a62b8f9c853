"""rayjob's own messages and progress display. Color and animation appear only on a terminal."""

import json
import logging
import os
import sys
import termios
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

import click

from rayjob import progress
from rayjob.errors import RayjobError

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

LABEL_WIDTH = 9
_PROGRESS_BAR_DELAY_SECONDS = 0.4
_PROGRESS_LINE_DELAY_SECONDS = 2

verbose = False

_node_log_kinds = {"step"}
"""The kinds of node setup lines to print. A failure is printed once, with the job's result."""
_json_error_fields: dict[str, object] = {}
"""Empty unless errors must also be printed as JSON."""
_progress_bars: "Progress | None" = None
_lock = threading.RLock()
"""Guards `_progress_bars`, and writes to stderr."""


def install_handlers() -> None:
    """Display the library's log records and progress on stderr."""
    progress.log.addHandler(_ConsoleLogHandler())
    progress.log.setLevel(logging.INFO)
    progress.set_display(_show_progress_bar if is_interactive(sys.stderr) else _show_progress_line)


def enable_all_node_logs() -> None:
    """Print every line of the nodes' setup output, including failures."""
    _node_log_kinds.update({"detail", "failure"})


def enable_json_errors(job_id: str | None = None) -> None:
    """Make `print_exception` write JSON too, so that stdout gets one value even on failure."""
    _json_error_fields.update(id=job_id, status=None)


def print_line(text: str) -> None:
    """Print `text` to stderr, above any progress bars."""
    with _lock:
        if _progress_bars:
            from rich.text import Text

            _progress_bars.console.print(Text.from_ansi(text), soft_wrap=True)
        else:
            if _is_raw_terminal():
                text = f"\n{text}".replace("\n", "\r\n") + "\r"
            # Unlike the job's output, a message may be dropped if stderr is non-blocking and full.
            with suppress(BlockingIOError):
                click.echo(text, err=True)


def print_row(label: str, text: str, color: str = "cyan") -> None:
    """Print `text` to stderr after a right-aligned, colored `label`."""
    styled_label = style_text(label.rjust(LABEL_WIDTH), color)
    print_line(f"{styled_label}  {indent_continuation(escape_lines(text))}")


def print_error(message: str, fix: str = "") -> None:
    print_line(f"{style_text('error:', 'red')} {escape_lines(message)}")
    if fix:
        print_line(f"{style_text('fix:', 'cyan')} {escape_lines(fix)}")


def print_exception(error: RayjobError) -> None:
    """Print the error that ends the command."""
    print_error(error.message, error.fix)
    if _json_error_fields:
        details = {"exit_code": error.exit_code, "error": error.message, "fix": error.fix}
        print_json(_json_error_fields | details)


def print_json(value: object) -> None:
    """Print `value` to stdout, indented only on a terminal."""
    click.echo(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


def style_text(
    text: str, color: str | None = None, *, dim: bool = False, for_stdout: bool = False
) -> str:
    """Add ANSI styles to `text` if its stream, by default stderr, is a terminal."""
    if not is_interactive(sys.stdout if for_stdout else sys.stderr):
        return text
    return click.style(text, fg=color, dim=dim or None)


def escape_lines(text: str) -> str:
    """Escape the control characters in untrusted `text`, except for line breaks."""
    lines = text.expandtabs().split("\n")
    return "\n".join(progress.escape_unprintable(line) for line in lines)


def indent_continuation(text: str, label_width: int = LABEL_WIDTH) -> str:
    """Align each line after the first with the text that follows a label and two spaces."""
    return text.replace("\n", "\n" + " " * (label_width + 2))


def format_duration(seconds: float) -> str:
    minutes, remaining_seconds = divmod(round(seconds), 60)
    hours, remaining_minutes = divmod(minutes, 60)
    if minutes == 0:
        return f"{seconds:.1f}s"
    if hours == 0:
        return f"{minutes}m{remaining_seconds:02}s"
    if hours < 48:
        return f"{hours}h{remaining_minutes:02}m"
    return f"{hours // 24}d"


def is_interactive(stream: TextIO) -> bool:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not is_plain and stream.isatty()


def _is_raw_terminal() -> bool:
    """Return whether stderr is a terminal on which a line feed does not return the cursor."""
    with suppress(termios.error, OSError, ValueError):
        return not termios.tcgetattr(sys.stderr)[1] & termios.OPOST
    return False


class _ConsoleLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        node_log_kind = getattr(record, "from_node", None)
        if not node_log_kind:
            color = "yellow" if record.levelno > logging.INFO else "cyan"
            print_row("note", record.getMessage(), color)
        elif node_log_kind in _node_log_kinds or (verbose and node_log_kind == "detail"):
            line = f"{'node':>{LABEL_WIDTH}}  {escape_lines(record.getMessage())}"
            print_line(style_text(line, dim=True))


@contextmanager
def _show_progress_line(label: str, total: int | None) -> Iterator[progress.Advance]:
    """Print one line if the step is slow."""
    description = _describe_step(label, total)
    timer = threading.Timer(_PROGRESS_LINE_DELAY_SECONDS, print_row, ["busy", description])
    timer.daemon = True
    timer.start()
    try:
        yield lambda _: None
    finally:
        timer.cancel()


@contextmanager
def _show_progress_bar(label: str, total: int | None) -> Iterator[progress.Advance]:
    """Show a progress bar if the step is slow, and remove it when the step finishes."""
    bar = _ProgressBar(_describe_step(label, total), total)
    timer = threading.Timer(_PROGRESS_BAR_DELAY_SECONDS, bar.show)
    timer.daemon = True
    timer.start()
    try:
        yield bar.advance
    finally:
        timer.cancel()
        bar.finish()


def _describe_step(label: str, total: int | None) -> str:
    return f"{label} {progress.format_size(total)}" if total else label


class _ProgressBar:
    """One step's row in the shared display, which runs only while it has rows."""

    def __init__(self, description: str, total: int | None) -> None:
        self._description = description
        self._total = total or None
        self._completed = 0
        self._task_id: TaskID | None = None
        self._is_finished = False

    def show(self) -> None:
        global _progress_bars
        # These imports are slow, so they must not hold the lock.
        from rich import progress as rich_progress
        from rich.console import Console

        with _lock:
            if self._is_finished:
                return
            if _progress_bars is None:
                _progress_bars = rich_progress.Progress(
                    rich_progress.SpinnerColumn(),
                    rich_progress.TextColumn("{task.description}", markup=False),
                    rich_progress.BarColumn(20),
                    rich_progress.TaskProgressColumn(),
                    rich_progress.TimeElapsedColumn(),
                    console=Console(stderr=True),
                    transient=True,
                    redirect_stdout=False,
                )
                _progress_bars.start()
            self._task_id = _progress_bars.add_task(
                self._description, total=self._total, completed=self._completed
            )

    def advance(self, amount: int) -> None:
        self._completed += amount
        if self._task_id is not None and _progress_bars:
            _progress_bars.update(self._task_id, completed=self._completed)

    def finish(self) -> None:
        global _progress_bars
        with _lock:
            self._is_finished = True
            if self._task_id is None or not _progress_bars:
                return
            _progress_bars.remove_task(self._task_id)
            if not _progress_bars.tasks:
                _progress_bars.stop()
                _progress_bars = None
