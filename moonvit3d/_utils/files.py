"""The paths that users give, and CRC-32 checksums of what is stored. Files of release 0.1.0 have no checksums."""

import json
import os
import re
import sys
import time
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from moonvit3d._utils.text import is_unicode

if TYPE_CHECKING:
    from torch import Tensor

StrPath = str | os.PathLike[str]
T = TypeVar("T")
IN_USE_SECONDS = 10.0 if sys.platform == "win32" else 0.0  # how long to wait for a file that is in use
_BLOCK_BYTES = 2**22
_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


def expand_home(path: StrPath) -> Path:
    """Expand a leading `~` or `~user`. A name such as `~draft.png`, which is no user's, stays as it is."""
    path = Path(path)
    first = next(iter(path.parts), "")
    if first != "~" and os.path.lexists(first):  # a file called `~backup` comes before the user `backup`
        return path
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)


def when_free(operation: Callable[..., T], *arguments: Any) -> T:
    """Calls an operation on a file, and repeats it for a while if the file may only be in use.

    Windows refuses to replace or delete a file that is open, be it in a search or a virus scanner, and to open one that
    is being replaced. It gives the same error as for a missing permission.
    """
    give_up = time.monotonic() + IN_USE_SECONDS
    while time.monotonic() < give_up:
        with suppress(PermissionError):
            return operation(*arguments)
        time.sleep(0.01)
    return operation(*arguments)


def listed_path(name: str, folder: Path) -> Path:
    """A path from a data file in `folder`. A list from Windows or macOS may spell the same name another way."""
    spellings = name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
    paths = [folder / name, *(folder / expand_home(spelling) for spelling in spellings)]
    return next(filter(os.path.isfile, paths), paths[0])


@contextmanager
def utf8_path(path: Path) -> Iterator[Path]:
    """Yields a name for an existing file or folder that safetensors and tokenizers accept: they take only UTF-8."""
    if is_unicode(str(path)) or sys.platform != "linux":  # only there can a name be any bytes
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


def check_png_output(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """As `check_output_file`, and refuse a name that promises another format."""
    check_output_file(path, inputs)
    if Path(path).suffix.lower() not in ("", ".png"):
        raise ValueError(f"{path}: the picture is written as a PNG. Name it NAME.png.")


def _checksum(blocks: Iterable[bytes | memoryview]) -> str:
    crc = 0
    for block in blocks:
        crc = zlib.crc32(block, crc)
    return f"crc32:{crc:08x}"


def _tensor_bytes(tensor: "Tensor") -> memoryview:
    import torch  # not above, since an index is read without torch

    return tensor.reshape(-1).view(torch.uint8).numpy().data


def holds_checksum(values: Mapping[str, Any]) -> bool:
    """Searches the values, so that a damaged key does not make the data look like data without a checksum."""
    return re.search(r'"crc32:[0-9a-f]{8}"', json.dumps(values)) is not None


def data_checksum(values: Mapping[str, Any], tensors: "Mapping[str, Tensor] | None" = None) -> str:
    """Of JSON values, and of the names, dtypes, shapes and bytes of contiguous CPU tensors."""
    named = sorted((tensors or {}).items())
    layout = [[name, str(tensor.dtype), list(tensor.shape)] for name, tensor in named]
    contents = (_tensor_bytes(tensor) for _, tensor in named if tensor.numel())
    return _checksum([json.dumps([values, layout], sort_keys=True).encode(), *contents])


def file_checksum(path: Path) -> str:
    """Line endings of text files do not count, since git may convert them."""
    if path.suffix in _TEXT_SUFFIXES:
        return _checksum([path.read_bytes().replace(b"\r\n", b"\n")])
    with path.open("rb") as file:
        return _checksum(iter(partial(file.read, _BLOCK_BYTES), b""))
