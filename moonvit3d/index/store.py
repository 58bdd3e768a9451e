"""Keeps an index folder in step with the files. Stopped at any point, the folder is a valid index of some of them."""

import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from moonvit3d.index.parts import PART_ROWS, Part, Rows, Settings, Stamp, list_parts, part_path, write_part

_COMMIT_SECONDS = 10.0  # the most finished work that a kill can lose


def stamp_of(path: str) -> Stamp:
    status = Path(path).stat()
    return [status.st_size, status.st_mtime_ns]


class Store:
    """Part 0 has no rows: it holds the settings of an index that is still empty, and the last run's failures."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._files: dict[Path, dict[str, Stamp]] = {}
        self._rows: dict[Path, int] = {}
        for path in list_parts(folder):
            with path.open("rb") as file:
                part = Part(file)
                if not part.settings.match(settings):
                    raise ValueError(
                        f"{folder}: was built by {part.settings}, and this run has {settings}. "
                        "Use the same settings, or another folder."
                    )
                self._files[path], self._rows[path] = part.record("files"), part.rows
        self._waiting: list[pa.Table] = []
        self._waiting_files: dict[str, Stamp] = {}
        self._waiting_rows, self._last_commit = 0, time.monotonic()

    @property
    def files(self) -> list[str]:
        return [path for files in self._files.values() for path in files]

    @property
    def rows(self) -> int:
        return sum(self._rows.values())

    def drop_stale(self, roots: Sequence[Path]) -> list[str]:
        """Remove the rows of files that have changed or gone, and name those files."""
        dropped = []
        for part, files in list(self._files.items()):
            if stale := {path for path, stamp in files.items() if _is_stale(path, stamp, roots)}:
                table = self._read(part)
                kept = table.filter(pc.invert(pc.is_in(table["path"], pa.array(stale))))
                self._write(part, kept, {path: stamp for path, stamp in files.items() if path not in stale})
                dropped += sorted(stale)
        return dropped

    def add(self, path: str, stamp: Stamp, rows: Rows) -> None:
        self._waiting.append(rows.to_table(path, self._settings))
        self._waiting_files[path] = stamp
        self._waiting_rows += len(rows.vectors)
        if self._waiting_rows >= PART_ROWS or time.monotonic() - self._last_commit > _COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        """Tops up the last part while it is small, so that frequent commits do not leave many files."""
        tables, files = self._waiting, self._waiting_files
        self._waiting, self._waiting_files, self._waiting_rows = [], {}, 0
        if tables:
            last = max(self._files, default=part_path(self._folder, 0))
            if 0 < self._rows.get(last, 0) < PART_ROWS:
                self._write(last, pa.concat_tables([self._read(last), *tables]), self._files[last] | files)
            else:
                following = part_path(self._folder, int(last.stem.removeprefix("part-")) + 1)
                self._write(following, pa.concat_tables(tables), files)
        self._last_commit = time.monotonic()

    def record_failures(self, failures: dict[str, str]) -> None:
        write_part(part_path(self._folder, 0), self._settings.schema.empty_table(), self._settings, failures=failures)

    def _read(self, part: Path) -> pa.Table:
        with part.open("rb") as file:
            return Part(file).read().cast(self._settings.schema)

    def _write(self, part: Path, table: pa.Table, files: dict[str, Stamp]) -> None:
        if files:
            write_part(part, table, self._settings, files=files)
            self._files[part], self._rows[part] = files, len(table)
        else:
            part.unlink()
            del self._files[part], self._rows[part]


def _is_stale(path: str, stamp: Stamp, roots: Sequence[Path]) -> bool:
    try:
        return stamp_of(path) != stamp
    except (FileNotFoundError, NotADirectoryError):
        # Elsewhere than under this run's paths, a folder that is gone or empty may be a drive that is unplugged.
        folder = Path(path).parent
        return any(map(folder.is_relative_to, roots)) or (folder.is_dir() and any(folder.iterdir()))
    except OSError:  # out of reach for now, which is no reason to lose its rows
        return False
