"""Progress reporting and text formatting for front ends. Warnings go to the `rayjob` logger."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

Advance = Callable[[int], None]
Display = Callable[[str, int | None], AbstractContextManager[Advance]]

log = logging.getLogger("rayjob")
_displays: list[Display] = []


def set_display(display: Display) -> None:
    _displays[:] = [display]


@contextmanager
def hide_steps() -> Iterator[None]:
    """Display no step during the block, in which another program may be using the terminal."""
    displays = _displays.copy()
    _displays.clear()
    try:
        yield
    finally:
        _displays[:] = displays


def report_step(label: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """Display `label` during the block. With `total`, report bytes to the yielded function."""
    return _displays[0](label, total) if _displays else nullcontext(lambda _: None)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def format_names(names: Sequence[str], limit: int, total_count: int | None = None) -> str:
    """Join the first `limit` names and count the rest. `names` may be a prefix of `total_count`."""
    text = ", ".join(names[:limit])
    omitted_count = (total_count or len(names)) - limit
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def escape_unprintable(text: str) -> str:
    """Escape the control characters of untrusted `text`, so that it cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
