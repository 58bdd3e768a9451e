"""What reaches a terminal: a progress bar, and names made safe to print, since they can hold escape sequences."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]
_LOG_INTERVAL_SECONDS = 30
# C0 and C1 controls, line separators, overrides of the writing direction, and bytes that were not UTF-8.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""With each control character spelled out, as in `\x1b`."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(value: object) -> str:
    """On one line. Letters of every script stay as they are, and it parses back to the same value."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


@contextmanager
def progress_bar(description: str, total: float | None, *, show: bool) -> Iterator[Advance]:
    """Yields a function that takes the amount of work just finished. In a log file, it prints a line now and then."""
    if not show:
        yield lambda amount: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("elapsed,"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    # One step can take minutes, so the speed is averaged over far longer than rich's default.
    bar = progress.Progress(
        *columns,
        console=console,
        speed_estimate_period=3600,
        refresh_per_second=2,
        # Printed lines go above the bar, but piped output stays in its pipe. A closed stdout is None.
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    )
    task = bar.add_task(description, total=total)
    bar.advance(task, 0)  # a first sample, so that there is an estimate after one step
    last_line = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal last_line
        bar.advance(task, amount)
        if not console.is_terminal and time.monotonic() - last_line > _LOG_INTERVAL_SECONDS:
            console.print(bar.get_renderable())
            last_line = time.monotonic()

    bar.start()
    try:
        yield advance
    except BaseException:
        bar.update(task, visible=False)  # leave the error message alone on the screen
        bar.live.stop()
        raise
    bar.stop()
