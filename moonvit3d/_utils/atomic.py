"""Writing files so that they appear whole or not at all, and by one run at a time."""

import errno
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import filelock
import psutil

from moonvit3d._utils.files import StrPath, expand_home, utf8_path, when_free

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS)  # some network file systems have none
_LOCK, _STAGING = ".moonvit3d-lock", ".moonvit3d-partial"


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    """A failed write becomes an OSError that names `path`, whichever library reported it."""
    try:
        yield
    except Exception as error:
        from_rust = re.search(r"\(os error (\d+)\)", str(error))  # safetensors and tokenizers raise no OSError
        code = int(from_rust[1]) if from_rust else getattr(error, "errno", None)
        code = OSError(code, "", None, code).errno if from_rust else code  # on Windows, this translates its own codes
        if code is None or not (from_rust or code in _NO_ROOM):
            raise
        raise OSError(
            code, f"{path}: cannot be written ({os.strerror(code)}). Check that the disk has room."
        ) from error


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Creates the folder and locks a file in it, since a lock on the folder itself does not hold between NFS hosts."""
    # Without flock, filelock uses a marker file. A killed run leaves that behind, so never wait for one.
    lock = filelock.FileLock(folder / _LOCK, blocking=wait, fallback_to_soft=not wait)

    def attempt() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # the holder before us removed the folder
            lock.acquire()

    while not lock.is_locked:
        when_free(attempt) if wait else attempt()
    try:
        yield
    finally:
        if lock.is_locked:  # it is not, in a forked child
            with suppress(OSError):
                (folder / _LOCK).unlink()  # filelock makes whoever waits for this file start again
        lock.release()


@contextmanager
def _staging_folder(folder: Path, *, wait: bool) -> Iterator[None]:
    """Holds a folder that is emptied before the block, and removed after it."""

    def clear() -> None:
        for leftover in set(folder.iterdir()) - {folder / _LOCK}:
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(folder, wait=wait))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        when_free(clear)  # the holder before us may be trying to remove the folder
        try:
            yield
        finally:
            with suppress(OSError):
                clear()
            stack.close()
            with suppress(OSError):  # the next writer has taken it
                folder.rmdir()


@contextmanager
def exclusive_folder(folder: Path) -> Iterator[None]:
    """Creates `folder`, keeps other runs out of it, and clears what a killed run left half written.

    If the file system supports locks, the lock is released even when the process is killed.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(folder, wait=False))
        except filelock.Timeout:
            raise ValueError(
                f"{folder}: another run is writing here. Wait for it, or use another folder. "
                f"If no run is alive, delete {folder / _LOCK}."
            ) from None
        for leftover in folder.glob(f".{'?' * 8}{_STAGING}"):
            with suppress(OSError), _staging_folder(leftover, wait=False):  # one that is in use stays
                pass
        yield


@cache
def _user() -> str:
    return psutil.Process().username()


@contextmanager
def _staging_path(target: Path, parent: Path) -> Iterator[Path]:
    """Yields an unused path in a hidden folder. That is named after the target, so the next write can clear it."""
    key = zlib.crc32(os.fsencode(f"{_user()}/{target.name}"))
    folder = parent / f".{key:08x}{_STAGING}"
    with naming_write_errors(target), _staging_folder(folder, wait=True), utf8_path(folder) as alias:
        yield alias / uuid.uuid4().hex[:8]  # short, since Windows limits a path to 260 characters


def _flush(path: Path) -> None:
    with path.open("r+b") as file:  # Windows flushes only what is open for writing
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` when the block succeeds."""
    path = expand_home(path).resolve()
    with _staging_path(path, path.parent) as staged:
        staged.touch()
        usual_mode = staged.stat().st_mode
        yield staged

        staged.chmod(usual_mode)  # safetensors makes its files private
        _flush(staged)
        when_free(staged.replace, path)


@contextmanager
def atomic_folder(folder: StrPath) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `folder` when the block succeeds.

    Where `folder` exists, the finished files move into it, and whatever else it holds stays. The top-level JSON
    files hold the checksums and move first, so a mixture of two saves, left by a kill, fails to load.
    """
    folder = expand_home(folder).resolve()
    with _staging_path(folder, folder if folder.exists() else folder.parent) as staged:  # it may be a mount point
        staged.mkdir()
        yield staged

        files = [path for path in staged.rglob("*") if path.is_file()]
        for file in files:
            file.chmod(staged.stat().st_mode & 0o666)
            _flush(file)
        if not folder.exists():
            when_free(staged.rename, folder)
            return

        for old in filter(Path.exists, (folder / file.relative_to(staged) for file in files)):
            when_free(os.rename, old, old)  # on Windows, finds a file in use before anything is replaced
        files.sort(key=lambda file: (file.parent != staged, file.suffix != ".json", file))
        try:
            _move(files, staged, folder)
        except KeyboardInterrupt:  # the earlier save is partly replaced already
            _move([file for file in files if file.exists()], staged, folder)
            raise


def _move(files: list[Path], source: Path, destination: Path) -> None:
    for file in files:
        target = destination / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        when_free(file.replace, target)
