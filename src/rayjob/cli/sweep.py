"""Shows the points of a sweep while it is followed, and how it ended."""

import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rayjob.cli import console
from rayjob.progress import escape_unprintable, format_names

if TYPE_CHECKING:
    from rayjob.cluster.dashboard import Dashboard
    from rayjob.job.sweeps import PointsHandler, SweepResult
    from rayjob.protocol.job_record import JobRecord

_COLORS = {
    "succeeded": "green",
    "failed": "red",
    "stopped": "yellow",
    "never ran": "yellow",
    "running": "cyan",
    "retrying": "yellow",
    "starting": "cyan",
    "queued": "white",
}
"""The color of each state of a point, in the order in which they are counted."""
_MAX_TABLE_ROWS = 12
_MAX_LISTED_POINTS = 8
_MAX_VALUE_WIDTH = 40
_PENDING_NOTE_SECONDS = 10


@contextmanager
def display_points(dashboard: "Dashboard") -> Iterator["PointsHandler"]:
    """Yield a function that redraws a table on a terminal, and otherwise prints each change."""
    display = _PointDisplay(dashboard)
    if not console.is_interactive(sys.stderr):
        yield display.print_changes
        return

    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def redraw_table(sweep: "JobRecord", points: Sequence["JobRecord"]) -> None:
        row_limit = max(1, min(_MAX_TABLE_ROWS, shutil.get_terminal_size().lines - 4))
        lines = display.format_table(sweep, points, row_limit)
        live.update(Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis"))
        live.refresh()

    with Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as live:
        yield redraw_table


class _PointDisplay:
    def __init__(self, dashboard: "Dashboard") -> None:
        self._dashboard = dashboard
        self._printed_states: dict[str, tuple[str, int]] | None = None
        self._printed_note = ""
        self._widths: list[int] = []
        self._note = ("", "")
        """The ID of an attempt that is pending, and what it waits for."""

    def format_table(
        self, sweep: "JobRecord", points: Sequence["JobRecord"], row_limit: int
    ) -> list[str]:
        """Return the lines for the counts, and for up to `row_limit` points."""
        self._measure_columns(points)
        rows = self._create_rows(_select_relevant_points(points, row_limit))
        if note := self._get_note(sweep, points):
            rows.append(("note", note))
        rows.append(("points", _format_counts(points)))
        return [
            f"{console.style_text(label.rjust(console.LABEL_WIDTH), _get_color(label))}  {text}"
            for label, text in rows
        ]

    def print_changes(self, sweep: "JobRecord", points: Sequence["JobRecord"]) -> None:
        """Print the points whose state has changed, or at first, the most relevant ones."""
        self._measure_columns(points)
        states = {point.id: (_get_state(point), len(point.counted_attempts)) for point in points}
        earlier_states = self._printed_states
        self._printed_states = states
        if earlier_states is None:
            changed = _select_relevant_points(points, _MAX_TABLE_ROWS)
        else:
            changed = [
                point for point in points if earlier_states.get(point.id) != states[point.id]
            ]
        rows = self._create_rows([point for point in changed if point.counted_attempts])
        for state, text in rows:
            if state != "starting":
                console.print_row(state, text)
        if earlier_states is None or any(point.is_finished for point in changed):
            console.print_row("points", _format_counts(points))

        note = self._get_note(sweep, points)
        if note not in ("", self._printed_note):
            console.print_row("note", note)
        self._printed_note = note

    def _create_rows(self, points: Sequence["JobRecord"]) -> list[tuple[str, str]]:
        """Return each point's state, and its aligned ID, values and progress."""
        now = self._dashboard.get_cluster_time()
        rows = []
        for point in points:
            cells = map(str.ljust, _format_cells(point), self._widths)
            rows.append(
                (_get_state(point), "  ".join([*cells, _describe_run(point, now)]).rstrip())
            )
        return rows

    def _measure_columns(self, points: Sequence["JobRecord"]) -> None:
        if not self._widths:
            columns = zip(*map(_format_cells, points), strict=True)
            self._widths = [max(map(len, column)) for column in columns]

    def _get_note(self, sweep: "JobRecord", points: Sequence["JobRecord"]) -> str:
        """Return what the sweep waits for, unless that is only its running points."""
        from rayjob.job.result import get_pending_reason

        if sweep.is_finished:
            if sweep.status != "FAILED" or all(point.is_finished for point in points):
                return ""
            return "the controller has died; waiting for the points that it started"
        threshold = self._dashboard.get_cluster_time() - _PENDING_NOTE_SECONDS
        if sweep.waiting_for:
            return f"waiting for {sweep.waiting_for}" if sweep.started < threshold else ""
        states = {_get_state(point): point for point in reversed(points) if point.counted_attempts}
        point = states.get("starting")
        if not point or "running" in states or point.counted_attempts[-1].started > threshold:
            return ""
        if self._note[0] != point.submission_id:
            reason = get_pending_reason(self._dashboard, point).description
            self._note = (point.submission_id, reason)
        return escape_unprintable(f"waiting for {self._note[1]}")


def print_sweep_result(
    result: "SweepResult", format_command: Callable[..., str], is_local: bool
) -> None:
    """Print why points failed, the outcome, and the commands to run next."""
    from rayjob.job.control import get_short_id

    parameters = {point.id: point.parameters for point in result.points}
    names_by_cause = defaultdict(list)
    for failure in result.failures:
        values = " ".join(_format_values(parameters[failure.id]))
        cause = f"{failure.message}\nfix: {failure.fix}" if failure.fix else failure.message
        names_by_cause[cause].append(f"{get_short_id(failure.id)} ({values})")
    for cause, names in names_by_cause.items():
        console.print_row("cause", f"of {', '.join(names)}\n{cause}", "red")
    failed_ids = [
        get_short_id(point.id)
        for point in result.points
        if point.status == "FAILED" and point.attempt_count
    ]
    if other_ids := failed_ids[len(result.failures) :]:
        console.print_row("", f"also failed: {format_names(other_ids, _MAX_LISTED_POINTS)}")

    summary = f"after {console.format_duration(result.seconds)}: {result.id}"
    if result.message:
        summary += f"; {result.message}"
    console.print_row(result.status.lower(), summary, _get_color(result.status.lower()))

    sweep_id = get_short_id(result.id)
    if failed_ids and not is_local:
        console.print_row("logs", format_command("logs", failed_ids[0]))
    if any(point.attempt_count for point in result.points):
        command = format_command("list", "--sweep", sweep_id)
        console.print_row("rank", f"{command} --metric FILE:KEY")
        console.print_row("fetch", f"{format_command('pull', sweep_id)} [PATTERN]...")
    if result.exit_code and not is_local:
        console.print_row("continue", format_command("rerun", sweep_id, "--resume"))


def _get_state(point: "JobRecord") -> str:
    if not point.counted_attempts:
        return "never ran" if point.is_finished else "queued"
    if point.status == "PENDING":
        return "retrying" if point.waiting_for else "starting"
    return point.status.lower()


def _get_color(label: str) -> str:
    return _COLORS.get(label, "cyan")


def _select_relevant_points(points: Sequence["JobRecord"], limit: int) -> list["JobRecord"]:
    """Return `limit` points, in order: active ones, failed ones, the last to end, the next."""

    def get_priority(index: int) -> tuple[int, float]:
        point = points[index]
        if not point.counted_attempts:
            return 3, 0
        if not point.is_finished:
            return 0, 0
        return 1 if point.status == "FAILED" else 2, -(point.ended or 0)

    return [points[index] for index in sorted(sorted(range(len(points)), key=get_priority)[:limit])]


def _format_counts(points: Sequence["JobRecord"]) -> str:
    counts = Counter(map(_get_state, points))
    parts = [f"{counts[state]:,} {state}" for state in _COLORS if counts[state]]
    return f"{', '.join(parts)}, of {len(points):,}" if parts else "none"


def _format_cells(point: "JobRecord") -> list[str]:
    from rayjob.job.control import get_short_id

    return [get_short_id(point.id), *_format_values(point.parameters)]


def _format_values(parameters: Mapping[str, str]) -> list[str]:
    """Return `NAME=VALUE` for each parameter, with only the end of a long value."""
    texts = []
    for name, value in parameters.items():
        shown_value = f"…{value[-_MAX_VALUE_WIDTH:]}" if len(value) > _MAX_VALUE_WIDTH else value
        texts.append(escape_unprintable(f"{name}={shown_value}"))
    return texts


def _describe_run(point: "JobRecord", now: float) -> str:
    attempts = point.counted_attempts
    if not attempts:
        return ""
    parts = [console.format_duration(max(0, (point.ended or now) - point.started))]
    if len(attempts) > 1 or point.waiting_for:
        parts.append(f"attempt {len(attempts)}")
    if attempts[-1].status == "FAILED":
        parts.append(f"exit code {attempts[-1].exit_code}")
    return ", ".join(parts)
