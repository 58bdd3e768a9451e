"""A copy of a part's rows in Arrow's IPC format, inside the Parquet file, and the checksum of that file.

Parquet must be decoded, which takes over ten seconds for a million vectors, while Arrow is used as it is mapped.
The copy cannot be a file beside the part, because Polars refuses a folder that holds anything but Parquet. Parquet
readers find every page through the footer, so they never look at the bytes before the first one:

    "PAR1" | marker | checksum of all that follows the prefix | padding | Arrow IPC stream | Parquet pages | footer
"""

import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa

_MARKER = b"moonvit3d.arrow\0"
_PREFIX = struct.Struct("<4s16sI40x")  # 64 bytes, Arrow's alignment
_BLOCK_WORDS = 512


class ChecksumError(ValueError):
    pass


def write_block(sink: pa.NativeFile, table: pa.Table) -> None:
    """Call it when the Parquet writer has opened `sink`, and before it writes any rows."""
    sink.write(bytes(_PREFIX.size - sink.tell()))
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)


def write_checksum(path: Path) -> None:
    """Call it when the Parquet writer has finished."""
    with pa.memory_map(str(path)) as file:
        checksum = _checksum(file.read_buffer()[_PREFIX.size :])
    with path.open("r+b") as output:
        output.write(_PREFIX.pack(b"PAR1", _MARKER, checksum))


def read_block(content: pa.Buffer) -> pa.Table | None:
    """The rows, without a copy. None for a plain Parquet file: version 1, or one that another program wrote again."""
    prefix, rest = content[: _PREFIX.size].to_pybytes(), content[_PREFIX.size :]
    if _MARKER not in prefix:
        return None
    if prefix != _PREFIX.pack(b"PAR1", _MARKER, _checksum(rest)):
        raise ChecksumError
    return pa.ipc.open_stream(rest).read_all()


def _checksum(content: pa.Buffer) -> int:
    """CRC-32 of the 64-bit sums of each 4 KiB. Every search checks every byte, and a plain CRC is 6 times slower."""
    blocks = len(content) // (8 * _BLOCK_WORDS)
    words = np.frombuffer(content, "<u8", count=blocks * _BLOCK_WORDS).reshape(blocks, _BLOCK_WORDS)
    return zlib.crc32(content[words.nbytes :], zlib.crc32(words.sum(axis=1).tobytes()))
