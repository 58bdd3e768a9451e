"""Which paths belong to an index: its roots, its exclusions, and where they are after the index has moved."""

import ntpath
import os
import posixpath
import unicodedata
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath, PureWindowsPath

from moonvit3d._utils.files import StrPath, expand_home


def absolute(path: StrPath) -> Path:
    """Links stay as they are named."""
    return Path(os.path.abspath(expand_home(path)))  # noqa: PTH100


def is_absolute(path: str) -> bool:
    """On any system, since an index may have been built on another."""
    return bool(PureWindowsPath(path).root)


def composed(text: str) -> str:
    """macOS stores names decomposed, and keyboards type them composed."""
    return unicodedata.normalize("NFC", text)


def folders_of(path: str) -> Iterator[str]:
    """From the innermost outwards. pathlib would take most of the time of a run with nothing to do."""
    folder = path
    while folder := folder.rpartition(os.sep)[0]:
        yield folder
    yield os.path.splitdrive(path)[0] + os.sep


def lies_under(path: str, folders: Container[str]) -> bool:
    """Whether `path` is one of these, or is inside one."""
    return path in folders or any(folder in folders for folder in folders_of(path))


def absolute_paths(paths: StrPath | Iterable[StrPath]) -> list[str]:
    return [str(absolute(path)) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def check_globs(name: str, globs: str | Iterable[str]) -> list[str]:
    """In the one spelling in which they are stored and compared."""
    patterns = [globs] if isinstance(globs, str) else list(globs)
    if bad := [pattern for pattern in patterns if not isinstance(pattern, str) or not PurePath(pattern).parts]:
        raise ValueError(f"{name} takes globs, such as '*.gif' or 'drafts', not {bad[0]!r}.")
    paths = (absolute(glob) if glob.startswith(("../", "~/")) else PurePath(glob) for glob in patterns)
    return [as_glob(str(path)) for path in paths]


def as_glob(path: str) -> str:
    """In lower case and with forward slashes, whichever system it is from."""
    is_from_windows = os.name == "nt" or (is_absolute(path) and not path.startswith("/"))
    return composed(path.lower().replace("\\", "/") if is_from_windows else path.lower())


class Exclusions:
    """A glob matches the end of a path, or of a folder that holds it, in any case and any Unicode normal form.

    Folders above the roots count only for absolute globs, so that "media" does not exclude all of /media/disk.
    """

    def __init__(self, globs: Collection[str], roots: Collection[str]) -> None:
        self._globs, self._roots = globs, {*roots, *map(os.path.realpath, roots)} if globs else set()
        self._absolute_globs = list(filter(is_absolute, globs))
        self._holds_folder = cache(self._holds)

    def __call__(self, path: str, real_path: str | None = None) -> bool:
        """Whether the path is excluded, or what it links to is."""
        return bool(self._globs) and any(map(self._holds, {path, real_path or os.path.realpath(path)}))

    def _holds(self, path: str) -> bool:
        name, folder = PurePath(as_glob(path)), path.rpartition(os.sep)[0]
        globs = self._globs if lies_under(path, self._roots) else self._absolute_globs
        is_named = any(map(name.match, globs)) or name.as_posix() in self._absolute_globs
        return is_named or bool(folder and self._holds_folder(folder))


class Relocation:
    """Maps paths that were stored when the index was at `old`. Files that moved with it lie beside it as before."""

    def __init__(self, old: str | None, new: Path) -> None:
        self._old, self._new = old or str(new), str(new)
        self._has_moved = self._old != self._new and (
            not Path(self._old).is_absolute() or os.path.realpath(self._old) != os.path.realpath(new)
        )

    def locate(self, path: str, roots: Container[str] = (), size: int | None = None) -> str:
        """A file in both places was copied with the index, and a file in neither goes with its root.

        One beside the index must have the `size` that was recorded, or without that, the size of any at `path`.
        """
        if not self._has_moved:
            return path
        beside = self._beside_index(path)
        size_here, size_beside = _size(path), _size(beside)
        if size_beside is not None:
            return beside if (size_here if size is None else size) in (None, size_beside) else path
        return beside if size_here is None and lies_under(beside, roots) and not lies_under(path, roots) else path

    def locate_root(self, root: str, moved_places: Container[str]) -> str:
        """A folder moved if its files did. That one exists beside the index proves nothing: its parent always does."""
        beside = self._beside_index(root)
        return beside if self._has_moved and beside in moved_places else root

    def _beside_index(self, path: str) -> str:
        """The index may have been on another system, whose rules then say how the path relates to it."""
        rules = posixpath if self._old.startswith("/") else ntpath
        if path.startswith("/") == self._old.startswith("/"):
            with suppress(ValueError):  # it is on another drive
                return os.path.normpath(Path(self._new, *rules.relpath(path, self._old).split(rules.sep)))
        return path


def _size(path: str) -> int | None:
    try:
        return Path(path).stat().st_size
    except OSError:
        return None
