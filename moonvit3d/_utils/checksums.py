"""CRC-32 checksums of stored data. They find accidental damage; files of release 0.1.0 have none."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_BLOCK_BYTES = 2**22
_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


def _checksum(blocks: Iterable[bytes | memoryview]) -> str:
    crc = 0
    for block in blocks:
        crc = zlib.crc32(block, crc)
    return f"crc32:{crc:08x}"


def _tensor_bytes(tensor: "Tensor") -> memoryview:
    import torch  # not above, since an index is read without torch

    return tensor.reshape(-1).view(torch.uint8).numpy().data


def holds_checksum(values: Mapping[str, Any]) -> bool:
    """Looks at the values, so that data whose checksum key is damaged does not pass for data without one."""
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
