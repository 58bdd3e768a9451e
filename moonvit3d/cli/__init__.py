"""The command line: it parses, calls and prints. Commands import torch only when they run, so --help is fast."""

import gc
import io
import logging
import os
import re
import sys
import warnings
from dataclasses import fields
from itertools import chain
from typing import Annotated, Any

import psutil
import typer
from typer import Option
from typer.core import TyperCommand, TyperGroup

from moonvit3d import __version__
from moonvit3d._utils.console import printable
from moonvit3d._utils.memory import usable_cpus
from moonvit3d.cli import benchmarking, collection, encoding, evaluating, language, training, verifying
from moonvit3d.cli.options import Loading
from moonvit3d.sampling import Sampling

logger = logging.getLogger("moonvit3d")
_COMMANDS = {
    "Embed": (encoding.embed, encoding.plan),
    "Search": (collection.index, collection.search, collection.info, collection.timeline),
    "Ask and serve": (language.ask, language.serve),
    "Train and measure": (training.train, evaluating.evaluate, benchmarking.benchmark, verifying.verify),
    "Convert": (encoding.extract, encoding.export),
}
_OPTIONS = {
    "Model and hardware": {field.name for field in fields(Loading)},
    "Frames and method": {field.name for field in fields(Sampling)},
}


class _GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, functions in _COMMANDS.items():
            commands = [self.commands[function.__name__] for function in functions]
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:<9}", each.get_short_help_str(formatter.width)) for each in commands])


class _GroupedOptions(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        """Adds the program's own `--verbose`, so that it may also follow the command's name."""
        return [*super().get_params(ctx), *(each for each in ctx.parent.command.params if each.name == "verbose")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", "Options", *_OPTIONS)}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = next((title for title, names in _OPTIONS.items() if parameter.name in names), "Options")
                usage = re.sub(r" <list\[\w+\]>", "...", record[0])  # Typer shows a repeated argument's Python type
                sections["Arguments" if parameter.param_type_name == "argument" else title].append((usage, record[1]))
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


app = typer.Typer(
    cls=_GroupedCommands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in chain(*_COMMANDS.values()):
    app.command(cls=_GroupedOptions)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"moonvit3d {__version__}")
        raise typer.Exit


def _log_everything(wanted: bool) -> None:
    if wanted:
        logger.setLevel(logging.DEBUG)


@app.callback()
def _before_the_command(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
    verbose: Annotated[
        bool, Option("--verbose", callback=_log_everything, expose_value=False, help="Show the log and tracebacks.")
    ] = False,
) -> None:
    """Embed images and video with MoonViT-3D.

    \b
    Example:
      moonvit3d embed walk.mp4 -o walk.safetensors
    """


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)  # looked up each time, since a progress bar replaces it


def _one_line(label: str, message: object) -> str:
    return f"{label}: {printable(' '.join(str(message).splitlines()))}\n"


def _share_the_hardware() -> None:
    """These settings affect the whole process, so only the command line makes them. torch reads them on import."""
    gc.set_threshold(700, 10, 100)  # fewer full collections, which take a sixth of the time to import the libraries
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # a waiting thread soon leaves its core to the decoder
    os.environ.setdefault("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")  # cuDNN builds a plan for every new length
    if (cpus := usable_cpus()) < (psutil.cpu_count(logical=False) or 1):  # torch does not see a container's quota
        os.environ.setdefault("OMP_NUM_THREADS", str(cpus))


def main() -> None:
    """An error prints one line on stderr, and exits with 1, or with 2 for a wrong option."""
    # Paths are printed as the file system spells them. Windows would give a pipe a code page that lacks most letters.
    for stream, errors in ((sys.stdout, sys.getfilesystemencodeerrors()), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=sys.getfilesystemencoding(), errors=errors)
    _share_the_hardware()
    warnings.formatwarning = lambda message, *_, **__: _one_line("warning", message)
    handler, level = _StderrHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)  # such as the line that says that a model is loading
    try:
        status = app(prog_name="moonvit3d", args=sys.argv[1:] or ["--help"], standalone_mode=False)
    except typer.TyperException as error:
        sys.stderr.write(_one_line("error", f"{error.format_message().rstrip('.')} (see --help)."))
        status = 2
    except Exception as error:
        logger.debug("The command failed.", exc_info=True)
        sys.stderr.write(_one_line("error", _explain(error)))
        status = 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    sys.exit(status)


def _explain(error: Exception) -> str:
    if isinstance(error, ValueError | OSError | ImportError | MemoryError):
        return str(error) or type(error).__name__
    return (
        f"This is a bug in moonvit3d, not a bad file ({type(error).__name__}: {error}). "
        "Please report it, with the traceback that --verbose shows."
    )
