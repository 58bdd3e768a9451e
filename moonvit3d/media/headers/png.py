"""PNG chunks."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from moonvit3d.media.colour import ColourTags
from moonvit3d.media.headers.metadata import MAX_METADATA_BYTES, Edit, Metadata, read_at
from moonvit3d.media.headers.tiff import read_orientation

EXIF_KEYWORD, XMP_KEYWORD = "Raw profile type exif", "XML:com.adobe.xmp"
_PIXEL_CHUNKS = (b"tRNS", b"acTL", b"fcTL", b"fdAT")  # ancillary, yet part of the picture


def read_png(name: str, file: BinaryIO) -> Metadata:
    """Reads on past the pixels, where some writers put the metadata."""
    edits, chunks, texts = [], {}, {}
    for kind, start, length in _chunks(file):
        if kind[:1].isupper() or kind in _PIXEL_CHUNKS:
            continue
        edits.append(Edit(start - 8, start + length + 4))

        if kind in (b"eXIf", b"iCCP", b"cICP", b"cLLI"):
            chunks[kind] = read_at(file, start, length)
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            keyword = read_at(file, start, min(length, 80)).partition(b"\0")[0].decode("latin-1")
            if keyword in (EXIF_KEYWORD, XMP_KEYWORD) and keyword not in texts:
                texts[keyword] = _text(kind, read_at(file, start, length)[len(keyword) + 1 :])

    exif = chunks.get(b"eXIf") or exif_from_text(texts.get(EXIF_KEYWORD, b""))
    metadata = Metadata(read_orientation(exif, texts.get(XMP_KEYWORD, b"")), edits=edits)

    if len(cicp := chunks.get(b"cICP", b"")) == 4:  # it overrides a profile
        peak_nits = int.from_bytes(chunks.get(b"cLLI", b"")[:4]) / 10_000
        metadata.colour_tags = ColourTags(cicp[0], cicp[1], peak_nits)
    else:
        metadata.icc_profile = _inflate(chunks.get(b"iCCP", b"").partition(b"\0")[2][1:])
    return metadata


def exif_from_text(text: bytes) -> bytes:
    """ImageMagick stores EXIF as three lines of header, then hexadecimal."""
    try:
        return bytes.fromhex(b"".join(text.split(b"\n")[3:]).decode())
    except ValueError:
        return b""


def _chunks(file: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's type, and the start and length of its data."""
    file.seek(8)
    while len(header := file.read(8)) == 8 and header[4:].isalpha() and header[4:] != b"IEND":
        length, kind = struct.unpack(">I4s", header)
        start = file.tell()
        yield kind, start, length
        file.seek(start + length + 4, io.SEEK_SET)


def _text(kind: bytes, data: bytes) -> bytes:
    if kind == b"iTXt":  # a compression flag and method, a language, a translated keyword, the text
        text = data[2:].split(b"\0", 2)[-1]
        return _inflate(text) if data[:1] == b"\1" else text
    return _inflate(data[1:]) if kind == b"zTXt" else data


def _inflate(data: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, MAX_METADATA_BYTES)
    except zlib.error:
        return b""
