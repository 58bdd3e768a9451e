"""An opener for child processes, whose files really crash, spin and fill memory. It imports no torch."""

import faulthandler
import os
import re
import sys
import time
from pathlib import Path

from moonvit3d.media import opening

_open_content = opening._open_content


def misbehave(fault, file):
    match fault:
        case "crash":
            faulthandler._sigsegv()
        case "exit":
            os._exit(7)
        case "raise":
            raise ZeroDivisionError
        case "spin":  # in C, holding the GIL
            re.match(r"(a*)*b", "a" * 100)
        case "hang":
            time.sleep(1000)
        case "circle":
            while True:
                file.seek(0)
                file.read(2**16)
        case "swell":
            held = b"x" * 2**28
            time.sleep(len(held))
        case "scan":
            for _ in range(20):
                time.sleep(0.05)
                file.read(1)
        case "torch":
            assert "torch" not in sys.modules


def open_content(name, file, decoder):
    """A file named FAULT.SUFFIX has that fault as it is opened, and late-FAULT.SUFFIX after its first frame."""
    fault = Path(name).stem

    def begin(fault):
        if fault == "spin":
            Path(name).with_suffix(".spinning").touch()
        misbehave(fault, file)

    begin(fault)
    source = _open_content(name, file, decoder)
    frames_at = source.frames_at

    def late_frames_at(*arguments):
        for pixels in frames_at(*arguments):
            yield pixels
            begin(fault.removeprefix("late-"))

    if fault.startswith("late-"):
        source.frames_at = late_frames_at
    return source


def open_by_content(name, file, decoder):
    """For a server, whose inputs have no names of their own: a file that holds a fault's name has it."""
    file.seek(0)
    misbehave(file.read(20).decode(errors="replace"), file)
    return _open_content(name, file, decoder)
