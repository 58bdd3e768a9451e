"""Finds the compiled library for this CPU."""

import ctypes
import os
from functools import cache
from pathlib import Path

from moonvit3d_kernels.cpu.build import FOLDER, INSTRUCTION_SETS, library_path

SWITCH = "MOONVIT3D_CPU_ISA"  # the widest instruction set to use, or "none"


@cache
def available(folder: Path = FOLDER) -> tuple[str, ...]:
    """The instruction sets that were compiled and that this CPU has, narrowest first."""
    try:
        widest = ctypes.CDLL(str(library_path("portable", folder))).widest_instruction_set()
    except OSError:  # not compiled, or compiled on another kind of machine
        return ()
    return tuple(name for name in list(INSTRUCTION_SETS)[: widest + 1] if library_path(name, folder).exists())


def chosen() -> str | None:
    """The widest instruction set that is available and that the switch allows."""
    names = ["none", *INSTRUCTION_SETS]
    limit = os.environ.get(SWITCH) or names[-1]
    if limit not in names:
        raise ValueError(f"{SWITCH} must be one of {', '.join(names)}, not {limit!r}.")
    return next((name for name in reversed(available()) if names.index(name) <= names.index(limit)), None)
