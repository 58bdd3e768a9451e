"""Keeps two runs from writing to one folder."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_held: set[int] = set()  # the descriptors of this process's locks


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would hold them for as long as it lives."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextmanager
def exclusive_folder(folder: Path) -> Iterator[None]:
    """Creates `folder`, keeps other runs out of it, and clears what a killed run left half written.

    The lock is the kernel's, so it ends with the process, however that ends.
    """
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, owner = os.open(folder, os.O_RDONLY), os.getpid()
    _held.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"{folder}: another run is writing here. Wait for it, or use another folder.") from None
        for leftover in list(folder.rglob(".*.moonvit3d-partial")):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
        yield
    finally:
        if os.getpid() == owner:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # at once, even if a new child has yet to close its copy
            _held.remove(descriptor)
            os.close(descriptor)
