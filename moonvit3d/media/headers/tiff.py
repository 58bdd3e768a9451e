"""TIFF directories, which are also the format of EXIF."""

import io
import re
import struct
from typing import BinaryIO, Literal

from moonvit3d.errors import MediaError
from moonvit3d.media.headers.metadata import Edit, Metadata, read_at

_SUBFILE_TYPE, _WIDTH, _ORIENTATION, _ICC_PROFILE = 254, 256, 274, 34675
_THUMBNAIL, _MASK = 1, 4  # bits of the subfile type
_MAX_PAGES = 10_000  # counting stops here

# The tags that say how the pixels are stored: size, samples, compression, strips, tiles, palette and JPEG tables.
_PIXEL_TAGS = {256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320, 322, 323, 324, 325, 332}
_PIXEL_TAGS |= {338, 339, 347, *range(512, 522), *range(529, 533)}

_ASCII = 2
_TYPES = {1: "B", _ASCII: "B", 3: "H", 4: "L", 5: "LL", 6: "b", 7: "B", 8: "h", 9: "l", 10: "ll", 11: "f", 12: "d"}


class Directory:
    """One image file directory, by default the first. A value is read only when asked for."""

    def __init__(self, file: BinaryIO, offset: int | None = None) -> None:
        head = read_at(file, 0, 16)
        self._file = file
        self._order: Literal["little", "big"] = "little" if head[:2] == b"II" else "big"
        self._word, self._count_size = (8, 8) if self._int(head[2:4]) == 43 else (4, 2)  # BigTIFF, or classic
        self._offset = self._int(head[self._word : 2 * self._word]) if offset is None else offset

        entry_size = 4 + 2 * self._word  # tag, type, count, and the value or its offset
        count = min(self._int(read_at(file, self._offset, self._count_size)), 2**16)
        table = read_at(file, self._offset + self._count_size, count * entry_size)
        entries = (table[start : start + entry_size] for start in range(0, len(table) - entry_size + 1, entry_size))
        self._entries = {self._int(entry[:2]): entry for entry in entries}
        self.next_offset = self._int(read_at(file, self._offset + self._count_size + len(table), self._word))

    def __contains__(self, tag: int) -> bool:
        return tag in self._entries

    def data(self, tag: int) -> bytes:
        """Empty if the tag is absent, or its type unknown."""
        entry = self._entries.get(tag, b"")
        size = self._int(entry[4 : 4 + self._word]) * struct.calcsize(self._format(tag))
        value = entry[4 + self._word :]
        return value[:size] if size <= self._word else read_at(self._file, self._int(value), size)

    def integer(self, tag: int) -> int | None:
        """The first value, of whichever type the writer chose, if it is a whole number."""
        data, layout = self.data(tag), self._format(tag)
        if not data or len(data) < struct.calcsize(layout):
            return None
        if self._int(self._entries[tag][2:4]) == _ASCII:
            return int(data[:1]) if data[:1].isdigit() else None

        numerator, denominator, *_ = (*struct.unpack_from(layout, data), 1)
        return int(numerator // denominator) if denominator and numerator % denominator == 0 else None

    def keep_only(self, tags: set[int]) -> Edit:
        """Overwrites the directory with one that has no other tags, and no successor."""
        kept = [entry for tag, entry in self._entries.items() if tag in tags]
        table = len(kept).to_bytes(self._count_size, self._order) + b"".join(kept) + bytes(self._word)
        return Edit(self._offset, self._offset + len(table), table)

    def _format(self, tag: int) -> str:
        kind = self._int(self._entries.get(tag, b"")[2:4])
        return ("<" if self._order == "little" else ">") + _TYPES.get(kind, "")

    def _int(self, data: bytes) -> int:
        return int.from_bytes(data, self._order)


def read_orientation(exif: bytes, xmp: bytes = b"") -> int | None:
    """From EXIF, else from XMP. No other tag is parsed, so none can get in the way."""
    while exif.startswith(b"Exif\0\0"):
        exif = exif[6:]
    orientation = Directory(io.BytesIO(exif)).integer(_ORIENTATION)

    if orientation is None and (match := re.search(rb'tiff:Orientation(?:="|>)(\d)', xmp)):
        return int(match[1])
    return orientation


def read_tiff(name: str, file: BinaryIO) -> Metadata:
    first = Directory(file)
    if _WIDTH not in first:  # many writers put the directory last
        raise MediaError(f"{name}: this TIFF is truncated or damaged: its directory is missing. Get a whole copy.")
    if (first.integer(_SUBFILE_TYPE) or 0) & _THUMBNAIL:
        raise MediaError(f"{name}: begins with a thumbnail, as camera RAW files do. Export it as JPEG or PNG.")

    seen: set[int] = set()
    pages, page = 1, first
    while page.next_offset and page.next_offset not in seen and len(seen) < _MAX_PAGES:
        seen.add(page.next_offset)
        page = Directory(file, page.next_offset)
        pages += _WIDTH in page and not (page.integer(_SUBFILE_TYPE) or 0) & (_THUMBNAIL | _MASK)

    edits = [first.keep_only(_PIXEL_TAGS)]
    return Metadata(first.integer(_ORIENTATION), first.data(_ICC_PROFILE), pictures=pages, edits=edits)
