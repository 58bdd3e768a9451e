"""The command line: it parses, calls and prints. Commands import what they need when they run, not before."""

import io
import re
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from moonvit3d import __version__
from moonvit3d._utils.console import printable
from moonvit3d.cli import benchmarking, collection, encoding, evaluating, language, serving, timeline, training
from moonvit3d.cli.logs import Verbose, logger, logging_to_stderr, with_verbose


class _Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        """Typer shows the Python type of a repeated argument, such as <list[Path]>."""
        return re.sub(r" <list\[\w+\]>", lambda match: "...".ljust(len(match[0])), super().get_help(ctx))


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    encoding.embed,
    encoding.plan,
    encoding.extract,
    encoding.export,
    collection.index,
    collection.search,
    collection.info,
    timeline.timeline,
    evaluating.evaluate,
    language.ask,
    training.train,
    serving.serve,
    benchmarking.benchmark,
):
    app.command(cls=_Command)(with_verbose(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"moonvit3d {__version__}")
        raise typer.Exit


@app.callback()
def _before_the_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
    verbose: Verbose = False,
) -> None:
    """Embed images and video with MoonViT-3D.

    \b
    Example:
      moonvit3d embed walk.mp4 -o walk.safetensors
    """


def _one_line(label: str, message: object) -> str:
    return f"{label}: {printable(' '.join(str(message).splitlines()))}\n"


def main() -> None:
    """Bad input ends in one line on stderr and status 1, or 2 for a wrong option. So does a bug, and says so."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a path that is not UTF-8 is printed as its bytes
    warnings.formatwarning = lambda message, *_, **__: _one_line("warning", message)
    with logging_to_stderr():
        try:
            status = app(prog_name="moonvit3d", args=sys.argv[1:] or ["--help"], standalone_mode=False)
        except typer.TyperException as error:
            sys.stderr.write(_one_line("error", f"{error.format_message().rstrip('.')} (see --help)."))
            status = 2
        except Exception as error:
            logger.debug("The command failed.", exc_info=True)
            sys.stderr.write(_one_line("error", _explain(error)))
            status = 1
    sys.exit(status)


def _explain(error: Exception) -> str:
    if isinstance(error, ValueError | OSError | ImportError | MemoryError):
        return str(error) or type(error).__name__
    return (
        f"This is a bug in moonvit3d, not a bad file ({type(error).__name__}: {error}). "
        "Please report it, with the traceback that --verbose shows."
    )
