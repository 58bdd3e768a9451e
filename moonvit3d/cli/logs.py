"""The package's log on stderr, and `--verbose`."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Annotated, Any

from typer import Option

logger = logging.getLogger("moonvit3d")


def _log_everything(wanted: bool) -> None:
    if wanted:
        logger.setLevel(logging.DEBUG)


Verbose = Annotated[bool, Option("--verbose", callback=_log_everything, help="Show the debug log and tracebacks.")]


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)  # looked up each time, since a progress bar replaces it


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Shows the package's log from INFO up, such as the line that says that a model is loading."""
    handler, level = _StderrHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def with_verbose(command: Callable[..., None]) -> Callable[..., None]:
    """Lets `--verbose` stand after the command's name too."""

    @wraps(command)
    def without_it(verbose: bool, **options: Any) -> None:
        command(**options)

    verbose = inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Verbose)
    without_it.__signature__ = inspect.Signature([*inspect.signature(command).parameters.values(), verbose])  # type: ignore[attr-defined]
    without_it.__annotations__ = command.__annotations__ | {"verbose": Verbose}
    return without_it
