"""The command line: it parses, calls and prints. Commands import what they need when they run, not before."""

import io
import sys
import warnings

import typer

from moonvit3d._utils.terminal import printable
from moonvit3d.cli import benchmarking, collection, encoding, evaluating, language, timeline

app = typer.Typer(
    help="Embed images and video with MoonViT-3D.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    encoding.embed,
    encoding.plan,
    encoding.extract,
    collection.index,
    collection.search,
    collection.info,
    timeline.timeline,
    evaluating.evaluate,
    language.ask,
    language.train,
    benchmarking.benchmark,
):
    app.command()(command)


def _one_line(label: str, message: object) -> str:
    return f"{label}: {printable(' '.join(str(message).splitlines()))}\n"


def main() -> None:
    """Bad input ends in one line on stderr and status 1, or 2 for a wrong option."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a path that is not UTF-8 is printed as its bytes
    warnings.formatwarning = lambda message, *_, **__: _one_line("warning", message)
    try:
        status = app(prog_name="moonvit3d", args=sys.argv[1:] or ["--help"], standalone_mode=False)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        sys.stderr.write(_one_line("error", str(error) or type(error).__name__))
        status = 1
    except typer.TyperException as error:
        sys.stderr.write(_one_line("error", f"{error.format_message().rstrip('.')} (see --help)."))
        status = 2
    sys.exit(status)
