"""Which paths belong to an index: its roots, its exclusions, and where they are after the index has moved."""

import ntpath
import os
import posixpath
import unicodedata
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath, PureWindowsPath

from moonvit3d._utils.files import StrPath, expand_home


def absolute(path: StrPath) -> Path:
    """Unlike `Path.resolve`, this does not follow links."""
    return Path(os.path.abspath(expand_home(path)))  # noqa: PTH100


def is_absolute(path: str) -> bool:
    """By the rules of any system, since the index may have been built on another one."""
    return bool(PureWindowsPath(path).root)


def composed(text: str) -> str:
    """macOS stores names decomposed, and keyboards type them composed."""
    return unicodedata.normalize("NFC", text)


def folders_of(path: str) -> Iterator[str]:
    """The folders that hold `path`, innermost first. `Path.parents` is too slow to call for every file."""
    folder = path
    while folder := folder.rpartition(os.sep)[0]:
        yield folder
    yield os.path.splitdrive(path)[0] + os.sep


def lies_under(path: str, folders: Container[str]) -> bool:
    """Whether `path` is one of these, or is inside one."""
    return path in folders or any(folder in folders for folder in folders_of(path))


def under_any(folders: Iterable[str]) -> Callable[[str], bool]:
    """`lies_under` for folders that the user typed, which may be links or be spelled unlike the stored paths."""
    names = {os.path.normcase(composed(name)) for folder in folders for name in (folder, os.path.realpath(folder))}
    return lambda path: lies_under(os.path.normcase(composed(path)), names)


def size_of(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_size  # noqa: PTH116 (pathlib is slow)
    return None


def check_globs(name: str, globs: str | Iterable[str]) -> list[str]:
    """Gives the globs in the spelling in which they are stored and compared."""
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
        """Where a file is now: beside the index, if a file of the right size is there, or else at `path`.

        The right size is the recorded `size`, or else that of the file at `path`. A file that is in neither place
        goes with the root that holds it.
        """
        if not self._has_moved:
            return path
        beside = self.beside_index(path)
        size_here, size_beside = size_of(path), size_of(beside)
        if size_beside is not None:
            return beside if (size_here if size is None else size) in (None, size_beside) else path
        return beside if size_here is None and lies_under(beside, roots) and not lies_under(path, roots) else path

    def beside_index(self, path: str) -> str:
        """Where `path` would be if it had moved with the index."""
        rules = posixpath if self._old.startswith("/") else ntpath  # of the system that the index was on
        if self._has_moved and path.startswith("/") == self._old.startswith("/"):
            with suppress(ValueError):  # it is on another drive
                return os.path.normpath(Path(self._new, *rules.relpath(path, self._old).split(rules.sep)))
        return path
