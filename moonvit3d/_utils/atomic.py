"""Writing files so that they appear whole or not at all."""

import errno
import fcntl
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moonvit3d._utils.files import StrPath, expand_home, utf8_path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    """A failed write becomes an OSError that names `path`, whichever library reported it."""
    try:
        yield
    except Exception as error:
        from_rust = re.search(r"\(os error (\d+)\)", str(error))  # safetensors and tokenizers raise no OSError
        code = int(from_rust[1]) if from_rust else getattr(error, "errno", None)
        if code is None or not (from_rust or code in _NO_ROOM):
            raise
        raise OSError(
            code, f"{path}: cannot be written ({os.strerror(code)}). Check that the disk has room."
        ) from error


def _lock_folder(folder: Path) -> int:
    """Creates the folder and waits for its lock, which lasts until the descriptor is closed or the process dies."""
    while True:
        folder.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat()):
                return descriptor
            os.close(descriptor)  # the writer before us removed it


@contextmanager
def _staging_path(target: Path, parent: Path) -> Iterator[Path]:
    """Yields an unused path in a hidden folder of `parent`.

    That folder is named after the target, so the next write finds and clears what a killed one left.
    """
    key = zlib.crc32(os.fsencode(f"{os.getuid()}/{target.name}"))
    folder = parent / f".{key:08x}.moonvit3d-partial"
    with naming_write_errors(target):
        parent.mkdir(parents=True, exist_ok=True)
        descriptor = _lock_folder(folder)
        try:
            for leftover in folder.iterdir():
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            with utf8_path(folder) as alias:
                yield alias / uuid.uuid4().hex
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(descriptor)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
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
        staged.replace(path)


@contextmanager
def atomic_folder(folder: StrPath) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `folder` when the block succeeds.

    Where `folder` exists, the finished files move into it, and whatever else it holds stays. Its top-level JSON
    files hold the checksums and move first, so that a kill leaves no mixture of two saves that would load.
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
            staged.rename(folder)
            return

        for leftover in folder.glob(f".{'?' * 32}.moonvit3d-partial"):  # release 0.1.0 named them at random
            shutil.rmtree(leftover, ignore_errors=True)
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
        file.replace(target)
