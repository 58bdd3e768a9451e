"""Compares the files on disk with the records of an index, by size and modification time."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from moonvit3d.index.discovery import lies_under
from moonvit3d.index.storage.entries import Record, Stamp, stamp_of


@dataclass
class Changes:
    # Stamps are taken before reading, so a file that changes meanwhile is done again by the next run.
    to_check: dict[str, Stamp] = field(default_factory=dict)  # new, changed, or without a hash
    gone: set[str] = field(default_factory=set)
    unchanged: int = 0
    failures: dict[str, str] = field(default_factory=dict)


def find_changes(records: Mapping[str, Record], found: Iterable[str]) -> Changes:
    changes = Changes()
    for path, record in records.items():
        try:
            stamp = stamp_of(path)
        except (FileNotFoundError, NotADirectoryError):
            changes.gone.add(path)
            continue
        except OSError:  # out of reach for now, which is no reason to lose its rows
            changes.unchanged += 1
            continue
        if stamp == record.stamp and record.sha256:
            changes.unchanged += 1
        else:
            changes.to_check[path] = stamp

    new = [path for path in found if path not in records]
    seen = {os.path.realpath(path) for path in records if path not in changes.gone} if new else set()
    for path in new:
        if (real := os.path.realpath(path)) not in seen:  # a link to a file that is known by another name
            seen.add(real)
            try:
                changes.to_check[path] = stamp_of(path)
            except OSError as error:
                changes.failures[path] = (
                    f"{path}: cannot be opened ({error.strerror}). Check that it is no broken link."
                )
    return changes


def is_deleted(gone: str, roots: Mapping[str, object]) -> bool:
    """Elsewhere than under this run's paths, a folder that is gone or empty may be a drive that is unplugged."""
    return lies_under(gone, roots) or (Path(gone).parent.is_dir() and is_available(Path(gone).parent))


def is_available(path: Path) -> bool:
    """Whether it is a file, or a folder with something in it."""
    try:
        with os.scandir(path) as listing:
            return any(listing)
    except OSError:
        return path.is_file()
