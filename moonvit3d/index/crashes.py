"""Finds the files that crash their decoder, and so end the whole process.

A run keeps a journal of the files that it is reading. If it dies, the next run decodes those in a child process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from moonvit3d._utils.console import progress_bar
from moonvit3d.inference.encoder import Encoder
from moonvit3d.sampling import Sampling

_JOURNAL = ".in-progress"
_CHILD = Path(__file__).with_name("trial_decoding.py")


class Journal:
    """One unbuffered line for each event, from any thread."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def begin(self, path: str) -> None:
        self._file.write(json.dumps([path, True]).encode() + b"\n")

    def end(self, path: str) -> None:
        self._file.write(json.dumps([path, False]).encode() + b"\n")


@contextmanager
def open_journal(folder: Path) -> Iterator[Journal]:
    """The file outlives the block only if the process dies in it."""
    try:
        with (folder / _JOURNAL).open("ab", buffering=0) as file:
            yield Journal(file)
    finally:
        clear_journal(folder)


def clear_journal(folder: Path) -> None:
    (folder / _JOURNAL).unlink(missing_ok=True)


def read_suspects(folder: Path) -> list[str]:
    """The files that were being read when the last run died. It may only have been killed."""
    is_open: dict[str, bool] = {}
    with suppress(FileNotFoundError, ValueError, TypeError):  # a power cut can tear the last line
        for line in (folder / _JOURNAL).read_bytes().splitlines():
            path, is_open[path] = json.loads(line)
    return [path for path in is_open if is_open[path]]


def find_crashes(paths: Iterable[str], encoder: Encoder, sampling: Sampling, *, progress: bool) -> dict[str, str]:
    """Decodes the files in a child process, and in a new one after each crash. Gives path -> cause."""
    if not sampling.num_frames:
        sampling = replace(sampling, fps=sampling.fps or encoder.config.fps)
    command = [sys.executable, "-P", str(_CHILD), json.dumps(sampling.to_dict()), encoder.decoder]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    remedy = "Re-encode it" + (", or use the pyav decoder." if encoder.decoder != "pyav" else ".")

    waiting, crashes = list(paths)[::-1], {}
    with progress_bar("Checking for decoder crashes", len(waiting), show=progress and bool(waiting)) as advance:
        while waiting:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(command, env=environment, bufsize=0, **pipes) as child:  # type: ignore[call-overload]
                if not child.stdout.readline():
                    raise ChildProcessError(f"The process that checks files did not start (status {child.wait()}).")
                survived = True
                while waiting and survived:
                    path = waiting.pop()
                    child.stdin.write(json.dumps(path).encode() + b"\n")
                    if not (survived := bool(child.stdout.readline())):
                        crashes[path] = f"{path}: crashes or hangs the {encoder.decoder} decoder. {remedy}"
                    advance(1)
    return crashes
