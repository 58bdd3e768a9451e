"""Bounded reads, and the boxes of MP4, MOV, HEIC and AVIF files."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, Self

MAX_METADATA_BYTES = 2**24  # of one profile, EXIF block or header box

# The bytes between a box's header and its first child.
_PREAMBLES = {b"meta": 4, b"iref": 4, b"stsd": 8}


class Margins(NamedTuple):
    """Stored pixels that are not shown."""

    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0

    def box(self, width: int, height: int) -> tuple[int, int, int, int]:
        """What is shown of a picture of that size. Margins that do not fit it are ignored."""
        if min(self) < 0 or self.left + self.right >= width or self.top + self.bottom >= height:
            return 0, 0, width, height
        return self.left, self.top, width - self.right, height - self.bottom


def read_at(file: BinaryIO, start: int, size: int) -> bytes:
    """Up to `size` bytes. Both numbers may come from a damaged header."""
    if not 0 <= start < file.seek(0, io.SEEK_END):
        return b""
    file.seek(start)
    return file.read(max(0, min(size, MAX_METADATA_BYTES)))


@dataclass(frozen=True)
class Box:
    file: BinaryIO
    kind: bytes
    start: int  # of its content
    stop: int

    @classmethod
    def root(cls, file: BinaryIO) -> Self:
        return cls(file, b"", 0, file.seek(0, io.SEEK_END))

    def read(self, limit: int = MAX_METADATA_BYTES) -> bytes:
        return read_at(self.file, self.start, min(limit, self.stop - self.start))

    def children(self, preamble: int | None = None) -> Iterator["Box"]:
        position = self.start + (_PREAMBLES.get(self.kind, 0) if preamble is None else preamble)
        while position + 8 <= self.stop:
            header = read_at(self.file, position, 16)
            size, header_size = int.from_bytes(header[:4]) or self.stop - position, 8
            if size == 1:
                size, header_size = int.from_bytes(header[8:]), 16
            if size < header_size:
                return

            yield Box(self.file, header[4:8], position + header_size, min(position + size, self.stop))
            position += size

    def find(self, kind: bytes, *deeper: bytes) -> Iterator["Box"]:
        """The boxes at this path below it."""
        for child in self.children():
            if child.kind == kind:
                yield from child.find(*deeper) if deeper else [child]

    def content_of(self, *path: bytes) -> bytes:
        """Of the first box at this path; empty if there is none."""
        return next((box.read() for box in self.find(*path)), b"")


def clean_aperture(clap: bytes, width: int, height: int) -> Margins:
    """A `clap` box gives the shown size, and the offset of its centre from the stored one, as four fractions."""
    if len(clap) < 32:
        return Margins()
    numbers = struct.unpack_from(">8i", clap)
    if not all(numbers[1::2]):
        return Margins()

    shown_width, shown_height, across, down = (numbers[k] / numbers[k + 1] for k in range(0, 8, 2))
    left, top = int((width - shown_width) / 2 + across), int((height - shown_height) / 2 + down)
    return Margins(left, top, width - left - round(shown_width), height - top - round(shown_height))
