"""Which paths belong to an index: its roots, its exclusions, and where they are after the index has moved."""

import os
import unicodedata
from collections.abc import Collection, Container, Iterable, Iterator
from functools import cache
from pathlib import Path, PurePath

from moonvit3d._utils.files import StrPath, expand_home


def absolute(path: StrPath) -> Path:
    """Links stay as they are named."""
    return Path(os.path.abspath(expand_home(path)))  # noqa: PTH100


def composed(text: str) -> str:
    """macOS stores names decomposed, and keyboards type them composed."""
    return unicodedata.normalize("NFC", text)


def folders_of(path: str) -> Iterator[str]:
    """From the innermost outwards. pathlib would take most of the time of a run with nothing to do."""
    while path := path.rpartition("/")[0]:
        yield path
    yield "/"


def lies_under(path: str, folders: Container[str]) -> bool:
    """Whether `path` is one of these, or is inside one."""
    return path in folders or any(folder in folders for folder in folders_of(path))


def check_paths(paths: StrPath | Iterable[StrPath]) -> list[str]:
    roots = [absolute(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if absent := [root for root in roots if not os.path.lexists(root)]:
        raise ValueError(f"{absent[0]}: no such file or folder. Check the path; the index was not changed.")
    return list(map(str, roots))


def check_globs(name: str, globs: str | Iterable[str]) -> list[str]:
    """In the one spelling in which they are stored and compared."""
    patterns = [globs] if isinstance(globs, str) else list(globs)
    if bad := [pattern for pattern in patterns if not isinstance(pattern, str) or not PurePath(pattern).parts]:
        raise ValueError(f"{name} takes globs, such as '*.gif' or 'drafts', not {bad[0]!r}.")
    paths = (absolute(glob) if glob.startswith(("../", "~/")) else PurePath(glob) for glob in patterns)
    return [composed(str(path).lower()) for path in paths]


class Exclusions:
    """A glob matches the end of a path, or of a folder that holds it, in any case and any Unicode normal form.

    Folders above the roots count only for absolute globs, so that "media" does not exclude all of /media/disk.
    """

    def __init__(self, globs: Collection[str], roots: Collection[str]) -> None:
        self._globs, self._roots = globs, {*roots, *map(os.path.realpath, roots)} if globs else set()
        self._holds_folder = cache(self._holds)

    def __call__(self, path: str, real_path: str | None = None) -> bool:
        """Whether the path is excluded, or what it links to is."""
        return bool(self._globs) and any(map(self._holds, {path, real_path or os.path.realpath(path)}))

    def _holds(self, path: str) -> bool:
        name, folder = PurePath(composed(path.lower())), path.rpartition("/")[0]
        globs = self._globs if lies_under(path, self._roots) else [glob for glob in self._globs if glob[0] == "/"]
        is_named = any(name.match(glob) or (glob[0] == "/" and str(name) == glob) for glob in globs)
        return is_named or bool(folder and self._holds_folder(folder))


class Relocation:
    """Maps paths that were stored when the index was at `old`. Files that moved with it lie beside it as before."""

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
