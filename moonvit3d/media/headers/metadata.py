"""What an image's header says beside its pixels, and a view of the file that hides the rest from the decoder."""

import io
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import BinaryIO, NamedTuple

from moonvit3d.media.colour import ColourTags

MAX_METADATA_BYTES = 2**24  # of one profile, EXIF block or header box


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


class Edit(NamedTuple):
    start: int
    stop: int
    replacement: bytes = b""


@dataclass
class Metadata:
    orientation: int | None = None  # as in EXIF
    icc_profile: bytes | None = None
    colour_tags: ColourTags | None = None
    margins: Margins = field(default_factory=Margins)
    pictures: int = 1  # without thumbnails, gain maps and depth maps
    count_after_decoding: Callable[[], int] | None = None  # `pictures`, where it is cheaper to count them then
    edits: list[Edit] = field(default_factory=list)  # in file order; they take the metadata out


def read_at(file: BinaryIO, start: int, size: int) -> bytes:
    """Up to `size` bytes. Both numbers may come from a damaged header."""
    if not 0 <= start < file.seek(0, io.SEEK_END):
        return b""
    file.seek(start)
    return file.read(max(0, min(size, MAX_METADATA_BYTES)))


class EditedFile(io.RawIOBase):
    """A read-only view of a file with some ranges replaced. Nothing is copied."""

    def __init__(self, file: BinaryIO, edits: Iterable[Edit]) -> None:
        self._file, self._position = file, 0
        self._parts: list[range | bytes] = []

        size, kept_from = file.seek(0, io.SEEK_END), 0
        for start, stop, replacement in edits:
            self._parts += [range(kept_from, min(start, size)), replacement]
            kept_from = stop
        self._parts.append(range(kept_from, size))
        self._starts = [0, *accumulate(map(len, self._parts))]

    def read(self, size: int = -1) -> bytes:
        stop = self._starts[-1] if size < 0 else min(self._starts[-1], self._position + size)
        chunks = []
        while self._position < stop:
            index = bisect_right(self._starts, self._position) - 1
            part = self._parts[index][self._position - self._starts[index] : stop - self._starts[index]]
            self._position += len(part)
            if isinstance(part, range):
                self._file.seek(part.start)
                part = self._file.read(len(part))
            chunks.append(part)
        return b"".join(chunks)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._starts[-1])[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def fileno(self) -> int:
        """For libtiff, which would otherwise be handed a copy of every page. It skips faulty tags by itself."""
        is_plain_file = isinstance(getattr(self._file, "raw", None), io.FileIO)  # and not a member of an archive
        return self._file.fileno() if is_plain_file else super().fileno()
