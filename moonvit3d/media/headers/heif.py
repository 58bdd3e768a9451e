"""The item properties of HEIC and AVIF images."""

import io
import re
import struct
from typing import BinaryIO

from moonvit3d.media.colour import ColourTags
from moonvit3d.media.headers.boxes import Box, clean_aperture
from moonvit3d.media.headers.metadata import Edit, Metadata

_AVIF_BRANDS = {b"avif", b"avis"}
_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_SEQUENCE_BRANDS = {b"hevc", b"hevx", b"msf1"}
_METADATA_ITEM = re.compile(rb"infe(?:\x02.{7}|\x03.{9})(Exif|mime)", re.DOTALL)


def heif_format(file: BinaryIO) -> str | None:
    """Either "AVIF" or "HEIC" for an image, and None for a video, which includes a HEIC sequence."""
    root = Box.root(file)
    file_type = root.content_of(b"ftyp")[:256]
    major, brands = file_type[:4], {file_type[start : start + 4] for start in range(0, len(file_type), 4)}
    if not brands & (_AVIF_BRANDS | _HEIF_BRANDS):
        return None

    has_tracks = any(root.find(b"moov"))
    if has_tracks and major not in _AVIF_BRANDS | _HEIF_BRANDS:
        return None
    if brands & _AVIF_BRANDS:
        return "AVIF"
    return None if has_tracks and brands & _SEQUENCE_BRANDS else "HEIC"


def read_heif(name: str, file: BinaryIO) -> Metadata:
    """The orientation is left to the decoder: in these formats it is a property, and EXIF does not count."""
    root, metadata = Box.root(file), Metadata()
    for box in (*root.find(b"meta"), *root.find(b"moov", b"trak", b"meta")):
        for item in _METADATA_ITEM.finditer(box.read()):  # decoders pass over an item of unknown type
            metadata.edits.append(Edit(box.start + item.start(1), box.start + item.end(1), b"skip"))
    metadata.edits.sort()

    properties = {}
    for meta in root.find(b"meta"):
        for each in _primary_properties(meta):
            content = each.read()
            properties[content[:4] if each.kind == b"colr" else each.kind] = content

    if len(nclx := properties.get(b"nclx", b"")) >= 8:
        primaries, transfer = struct.unpack_from(">HH", nclx, 4)
        peak_nits = int.from_bytes(properties.get(b"clli", b"")[:2])
        peak_nits = peak_nits or int.from_bytes(properties.get(b"mdcv", b"")[16:20]) // 10_000
        metadata.colour_tags = ColourTags(primaries, transfer, peak_nits)

    if len(size := properties.get(b"ispe", b"")) >= 12:
        metadata.margins = clean_aperture(properties.get(b"clap", b""), *struct.unpack_from(">II", size, 4))
    return metadata


def _primary_properties(meta: Box) -> list[Box]:
    """Those of the primary item, after the colour of its first tile. Thumbnails and gain maps have their own."""
    primary = int.from_bytes(meta.content_of(b"pitm")[4:8])
    properties = [each for container in meta.find(b"iprp", b"ipco") for each in container.children()]
    associations = _associations(meta.content_of(b"iprp", b"ipma"))

    def properties_of(item: int) -> list[Box]:
        return [properties[index - 1] for index in associations.get(item, []) if 0 < index <= len(properties)]

    id_size = 4 if meta.content_of(b"iref")[:1] == b"\1" else 2
    for reference in (box.read() for box in meta.find(b"iref", b"dimg")):  # an item, a count, the item's tiles
        if int.from_bytes(reference[:id_size]) == primary:
            tile = int.from_bytes(reference[id_size + 2 : 2 * id_size + 2])
            return [each for each in properties_of(tile) if each.kind == b"colr"] + properties_of(primary)
    return properties_of(primary)


def _associations(ipma: bytes) -> dict[int, list[int]]:
    """Each item's properties, counted from 1."""
    if len(ipma) < 8:
        return {}
    id_size = 4 if ipma[0] else 2
    index_size, mask = (2, 0x7FFF) if ipma[3] & 1 else (1, 0x7F)

    entries, associations = io.BytesIO(ipma[8:]), {}
    while item := entries.read(id_size):
        count = int.from_bytes(entries.read(1))
        associations[int.from_bytes(item)] = [int.from_bytes(entries.read(index_size)) & mask for _ in range(count)]
    return associations
