"""Finds the files of an index that has moved. Those that moved with it lie at the same place relative to it."""

import os
from collections.abc import Container, Iterable
from pathlib import Path

from moonvit3d.index.discovery import lies_under


class Relocation:
    """Maps the paths in a part, which was written when the index was at `old`, to where they are now."""

    def __init__(self, old: str | None, new: Path) -> None:
        """`old` is None in version 1, which did not store it."""
        self._old, self._new = old or str(new), str(new)
        self.has_moved = self._old != self._new
        only_another_name = self.has_moved and os.path.realpath(self._old) == os.path.realpath(new)
        self._files_may_have_moved = self.has_moved and not only_another_name

    def locate(self, path: str) -> str:
        """A file that is in both places was copied with the index, and the copy is the index's own."""
        if not self._files_may_have_moved:
            return path
        beside = self._beside_index(path)
        size, size_beside = _size(path), _size(beside)
        return beside if size_beside is not None and size in (None, size_beside) else path

    def locate_root(self, root: str, moved_places: Container[str]) -> str:
        """A folder moved if its files did. That one exists beside the index proves nothing: its parent always does."""
        beside = self._beside_index(root)
        return beside if self._files_may_have_moved and beside in moved_places else root

    def locate_all(self, paths: Iterable[str], roots: Container[str]) -> dict[str, str]:
        """Like `locate`, but a file that is in neither place is taken to have moved if its neighbours or root did."""
        located = {path: self.locate(path) for path in paths}
        if self._files_may_have_moved:
            moved = {self._shared_folder(path) for path, now in located.items() if now != path}
            for path in [path for path, now in located.items() if _size(now) is None]:
                beside = self._beside_index(path)
                if not lies_under(path, roots) and (lies_under(beside, roots) or self._shared_folder(path) in moved):
                    located[path] = beside
        return located

    def _beside_index(self, path: str) -> str:
        return os.path.normpath(Path(self._new, os.path.relpath(path, self._old)))

    def _shared_folder(self, path: str) -> str:
        return os.path.commonpath([path, self._old])


def _size(path: str) -> int | None:
    try:
        return Path(path).stat().st_size
    except OSError:
        return None
