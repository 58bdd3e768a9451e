"""The paths that users give."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from moonvit3d._utils.text import is_unicode

StrPath = str | os.PathLike[str]


def expand_home(path: StrPath) -> Path:
    """Expand a leading `~` or `~user`. A name such as `~draft.png`, which is no user's, stays as it is."""
    path = Path(path)
    first = next(iter(path.parts), "")
    if first != "~" and os.path.lexists(first):  # a file called `~backup` comes before the user `backup`
        return path
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)


def listed_path(name: str, folder: Path) -> Path:
    """A path from a data file in `folder`. A list from Windows or macOS may spell the same name another way."""
    spellings = name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
    paths = [folder / name, *(folder / expand_home(spelling) for spelling in spellings)]
    return next(filter(os.path.isfile, paths), paths[0])


@contextmanager
def utf8_path(path: Path) -> Iterator[Path]:
    """Yields a name for an existing file or folder that safetensors and tokenizers accept: they take only UTF-8."""
    if is_unicode(str(path)):
        yield path
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def check_output_file(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or that would replace an input.

    An input that is a folder, such as a model, stands for every file in it.
    """
    named = expand_home(path).absolute()
    path = named.resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: the output is a folder or a device. Give a file name.")
    for source in map(expand_home, inputs):
        if path.exists() and source.exists() and (path.samefile(source) or any(map(source.samefile, named.parents))):
            raise ValueError(f"{path}: the output would overwrite an input. Choose another name.")
    nearest = next(parent for parent in path.parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"{path}: {nearest} is not a folder that can be written to. Choose another place.")
