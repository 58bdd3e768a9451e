"""Child processes that do not run the caller's script again, and that end when this process does, however it ends."""

import atexit
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

Connection = Any  # one end of a `multiprocessing.Pipe`, whose class differs between systems
_PIECE_BYTES = 2**18  # stays in the CPU's cache while `multiprocessing` copies it

# Ctrl-C is for the parent to handle, and a scheduler sends SIGTERM to every process of a job.
_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from multiprocessing.connection import {end_class}
from {module} import {function}
{function}({end_class}({handle}))
"""


def start_child(function: Callable[[Connection], None]) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Calls a module's function in a new interpreter, with one end of a pipe. Gives the process and the other end.

    `multiprocessing.Process` would run the caller's script again and so import torch, and a Dask worker may not use it.
    """
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        handle = theirs.fileno()
        inheritance: dict[str, Any] = {"pass_fds": [handle], "process_group": 0}
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
            inheritance = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}
        names = {"module": function.__module__, "function": function.__name__, "end_class": type(theirs).__name__}
        command = [sys.executable, "-c", _PROGRAM.format(**names, handle=handle), *map(str, sys.path)]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        unused = subprocess.DEVNULL
        return subprocess.Popen(command, stdin=unused, stdout=unused, env=environment, **inheritance), ours


def send(connection: Connection, message: object) -> None:
    """Sends arrays straight from their memory, in pieces. `Connection.send` would copy a whole frame several times."""
    buffers: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    arrays = [buffer.raw() for buffer in buffers]
    connection.send((rest, list(map(len, arrays))))
    for array in arrays:
        for start in range(0, len(array), _PIECE_BYTES):
            connection.send_bytes(array[start : start + _PIECE_BYTES])


def receive(connection: Connection) -> Any:
    """What `send` was given at the other end."""
    rest, sizes = connection.recv()
    arrays = list(map(bytearray, sizes))
    for array in arrays:
        for start in range(0, len(array), _PIECE_BYTES):
            connection.recv_bytes_into(array, start)
    return pickle.loads(rest, buffers=arrays)


def after_fork(forget: Callable[[], None]) -> None:
    """Has a forked process call `forget`, since the children that it seems to have are its parent's."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=forget)


def _guard(connection: Connection) -> None:
    """The guardian's whole life. The system closes its pipe when the parent ends."""
    children: list[psutil.Process] = []  # psutil does not mistake a later process with the same id for one of these
    with suppress(EOFError, OSError):
        while pid := connection.recv():
            with suppress(psutil.Error):
                children = [*filter(psutil.Process.is_running, children), psutil.Process(pid)]
    for child in children:
        with suppress(psutil.Error):
            child.kill()


class _Guardian:
    """One small process that kills the children. A child that is stuck in C code cannot notice that it is an orphan."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection = None

    def watch(self, pid: int) -> None:
        """Makes sure that this child does not outlive the present process."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process, self._connection = start_child(_guard)
            self._connection.send(pid)

    def end(self) -> None:
        if self._process:
            with suppress(OSError):
                self._connection.send(None)
            self._process.wait()

    def forget(self) -> None:
        if self._process:
            self._connection.close()
            self._process.poll()  # finds that it is not our child, after which Popen lets it go without a warning
        self._lock, self._process = threading.Lock(), None


guardian = _Guardian()
atexit.register(guardian.end)
after_fork(guardian.forget)
