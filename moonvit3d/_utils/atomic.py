"""Writing files so that they appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moonvit3d._utils.paths import StrPath, expand_home


def _staging_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.moonvit3d-partial")


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` when the block succeeds."""
    path = expand_home(path).resolve()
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
    folder = expand_home(folder).resolve()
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
