"""Writing files so that they appear whole or not at all, and reading their format versions."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def _staging_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.moonvit3d-partial")


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` when the block succeeds."""
    path = Path(path).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = _staging_path(path)
    try:
        staged.touch()
        usual_mode = staged.stat().st_mode
        yield staged
        staged.chmod(usual_mode)  # safetensors makes its files private
        _flush(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: StrPath) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `folder` when the block succeeds.

    Where `folder` exists, the finished files move into it, and whatever else it holds stays.
    """
    folder = Path(folder).expanduser().resolve()
    existed = folder.exists()
    staged = _staging_path(folder / "inside" if existed else folder)  # on the same file system, even if a mount point
    staged.mkdir(parents=True)
    try:
        yield staged
        files = sorted(path for path in staged.rglob("*") if path.is_file())
        for file in files:
            file.chmod(staged.stat().st_mode & 0o666)
            _flush(file)
        if not existed:
            staged.rename(folder)
            return
        for file in sorted(files, key=lambda file: file.suffix == ".json"):  # what describes the weights goes last
            target = folder / file.relative_to(staged)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def exclusive_folder(folder: Path) -> Iterator[None]:
    """Creates `folder`, keeps other runs out of it, and clears what a killed run left half written.

    The lock is the kernel's, so it ends with the process, however that ends.
    """
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"{folder}: another run is writing here. Wait for it, or use another folder.") from None
        for leftover in list(folder.rglob(".*.moonvit3d-partial")):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
        yield
    finally:
        os.close(descriptor)


def check_output_file(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or that would replace an input.

    An input that is a folder, such as a model, stands for every file in it.
    """
    named = Path(path).expanduser().absolute()
    path = named.resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: the output is a folder or a device. Give a file name.")
    for source in (Path(each).expanduser() for each in inputs):
        if path.exists() and source.exists() and (path.samefile(source) or any(map(source.samefile, named.parents))):
            raise ValueError(f"{path}: the output would overwrite an input. Choose another name.")
    nearest = next(parent for parent in path.parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"{path}: {nearest} is not a folder that can be written to. Choose another place.")


def check_format_version(found: object, newest: int, name: StrPath, error: type[ValueError] = ValueError) -> None:
    if str(found) not in map(str, range(1, newest + 1)):
        raise error(f"{name}: has format version {found}, and this moonvit3d reads up to {newest}. Upgrade moonvit3d.")
