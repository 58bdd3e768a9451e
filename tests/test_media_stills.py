"""Metadata never costs the picture, and no picture is left out without a word."""

import gzip
import io
import random
import struct
import time
import zlib
from itertools import product

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageFile

from helpers import DATA, MEDIA, noise
from moonvit3d import MediaError, MediaWarning, MoonViT3DConfig, plan, read_frames
from moonvit3d.media import open_media
from moonvit3d.media.headers import images as headers
from moonvit3d.media.headers.exif import read_exif

pytestmark = pytest.mark.filterwarnings("error")

PICTURE = Image.fromarray(noise(24, 40))
# Make, orientation, resolution and its unit, date, XMP, IPTC, the EXIF, GPS and interoperability pointers, a profile.
TAGS = (271, 274, 282, 296, 306, 700, 33723, 34665, 34853, 40965, 34675)
FAULTY_ENTRIES = [
    struct.pack("<HHII", tag, kind, count, value)
    for tag, kind, (count, value) in product(TAGS, (0, 1, 2, 3, 4, 5, 7, 10, 12), [(1, 9), (2, 2**31)])
    if tag != 274
]
ROTATED = struct.pack("<HHII", 274, 3, 1, 6)


def encoded(kind, picture=PICTURE, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def read(media):
    (frame,) = read_frames(media)
    return frame.pixels


def directory(*entries):
    return struct.pack("<H", len(entries)) + b"".join(sorted(entries, key=lambda entry: entry[1::-1])) + bytes(4)


def exif(*entries):
    return b"II*\0\x08\0\0\0" + directory(*entries)


def with_segment(jpeg, marker, data):
    return jpeg[:2] + struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data + jpeg[2:]


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def with_tags(tiff, *entries):
    """A new first directory at the end of the file."""
    start = int.from_bytes(tiff[4:8], "little")
    old = [tiff[start + 2 + 12 * k :][:12] for k in range(tiff[start])]
    return tiff[:4] + struct.pack("<I", len(tiff)) + tiff[8:] + directory(*old, *entries)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "compressed TIFF"])
def test_a_faulty_tag_costs_neither_the_picture_nor_its_orientation(kind, tmp_path):
    clean = encoded("TIFF", compression="tiff_lzw") if kind == "compressed TIFF" else encoded(kind)
    expected = np.rot90(read(clean), -1)
    for entry in FAULTY_ENTRIES:
        if kind == "JPEG":
            data = with_segment(clean, 0xE1, b"Exif\0\0" + exif(ROTATED, entry))
        elif kind == "PNG":
            data = clean[:-12] + chunk(b"eXIf", exif(ROTATED, entry)) + clean[-12:]
        else:
            data = encoded(kind, exif=exif(ROTATED, entry)) if kind == "WEBP" else with_tags(clean, ROTATED, entry)
        (tmp_path / "photo").write_bytes(data)
        assert np.array_equal(read(tmp_path / "photo"), expected), entry


@pytest.mark.parametrize(
    "entry", [(1, 1, b"\6"), (2, 2, b"6"), (4, 1, b"\6"), (3, 2, b"\6\0\6"), (11, 1, struct.pack("<f", 6))]
)
def test_an_orientation_of_the_wrong_type_still_counts(entry):
    data = with_segment(encoded("JPEG"), 0xE1, b"Exif\0\0" + exif(struct.pack("<HHI4s", 274, *entry)))
    assert read(data).shape == read(Image.open(io.BytesIO(data))).shape == (40, 24, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["AVIF", "HEIC", "TIFF"])
def test_orientation_is_applied_once(kind, orientation):
    (tags := Image.Exif())[274] = orientation
    picture = PICTURE.resize((3, 2)).point(lambda level: 12 * level % 256).resize((96, 64))
    if kind == "HEIC":
        pillow_heif.from_pillow(picture).save(file := io.BytesIO(), exif=tags.tobytes(), quality=90)
    else:
        file = encoded(kind, picture, exif=tags.tobytes())
    assert np.abs(read(file).astype(int) - read(encoded("PNG", picture, exif=tags))).mean() < 3


def test_damaged_exif_in_avif():
    (tags := Image.Exif())[271] = "Maker"
    data = encoded("AVIF", exif=tags)
    assert data.count(b"MM\0*") == 1
    assert np.array_equal(read(data.replace(b"MM\0*", b"????")), read(data))


@pytest.mark.parametrize(
    ("marker", "data"),
    [
        (0xE0, b"JFIF\0"),
        (0xE1, b"Exif\0\0junk"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"ICC_PROFILE\0\1\1junk"),
        (0xE2, b"MPF\0junk"),
        (0xED, b"Photoshop 3.0\08BIM\3"),
        (0xEE, b"Adobe"),
    ],
)
def test_a_faulty_jpeg_segment(marker, data):
    assert np.array_equal(read(with_segment(encoded("JPEG"), marker, data)), read(encoded("JPEG")))


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2**21))),
        chunk(b"iCCP", b"name\0\7junk"),
        chunk(b"pHYs", b"\1"),
        chunk(b"tEXt", b"a\0b")[:-4] + bytes(4),
    ],
    ids=["long text", "profile", "short", "checksum"],
)
def test_a_faulty_png_chunk(extra):
    clean = encoded("PNG")
    for position in (33, len(clean) - 12):
        assert np.array_equal(read(clean[:position] + extra + clean[position:]), PICTURE)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"optimize": True}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(mode, options):
    data = encoded("JPEG", PICTURE.convert(mode), **options)
    for cut in (1, 2):
        assert np.array_equal(read(data[:-cut]), read(data))
    for end in [*range(len(data) - 16, len(data) - 4), *range(200, len(data) - 16, 97), data.rindex(b"\xff\xda")]:
        with pytest.raises(MediaError, match="truncated"):
            read(data[:end])


def test_a_tiff_that_is_cut_before_its_directory():
    with pytest.raises(MediaError, match="truncated"):
        read(encoded("TIFF", compression="tiff_lzw")[:500])


def test_joined_jpegs_of_one_size_are_a_video():
    frames = [encoded("JPEG", Image.new("RGB", (32, 32), (8 * k,) * 3)) for k in range(26)]
    for separator in (b"", bytes(5), b"\r\n--frame\r\nContent-Type: image/jpeg\r\n\r\n"):
        assert [frame.pixels[0, 0, 0] for frame in read_frames(separator.join(frames))] == [0, 96, 200]


@pytest.mark.parametrize(("first", "second"), [((32, 32), (16, 16)), ((4000, 3000), (4000, 3000))])
def test_other_joined_jpegs_give_the_first_and_a_warning(first, second):
    data = encoded("JPEG", Image.new("L", first)) + encoded("JPEG", Image.new("L", second))
    with pytest.warns(MediaWarning, match="only the first of 2 pictures"), open_media(data) as source:
        source.verify()


def test_previews_gain_maps_and_appended_video_are_no_pictures():
    photo, gain_map = encoded("JPEG"), encoded("JPEG", xmp=b'<x hdrgm:Version="1.0"/>')
    for data in (
        encoded("MPO", save_all=True, append_images=[PICTURE.reduce(2)]),
        with_segment(photo, 0xE2, b"MPF\0") + gain_map,
        photo + (MEDIA / "one_fps.mp4").read_bytes(),
    ):
        assert np.array_equal(read(data), read(photo))


def test_a_heic_with_several_pictures():
    heif = pillow_heif.from_pillow(PICTURE)
    heif.add_from_pillow(PICTURE)
    heif.save(file := io.BytesIO())
    with pytest.warns(MediaWarning, match="only the first of 2 pictures"):
        assert read(file).shape == (24, 40, 3)


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF"])
def test_pillows_own_limit_does_not_apply(kind, monkeypatch):
    data = encoded(kind, Image.new("RGB", (64, 64), "white"))
    monkeypatch.setattr("moonvit3d.media.picture._STRIP_PIXELS", 64)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert read(data).min() > 250


def test_a_182_megapixel_tiff():
    with open_media(encoded("TIFF", Image.new("1", (13_500, 13_500), 1), compression="packbits")) as source:
        assert next(source.strips()).pixels.getextrema() == ((255, 255),) * 3


def test_a_compressed_tiff_inside_an_archive(tmp_path):
    (tmp_path / "a.tif.gz").write_bytes(gzip.compress(encoded("TIFF", compression="tiff_lzw")))
    with gzip.open(tmp_path / "a.tif.gz") as file:
        assert np.array_equal(read(file), PICTURE)


@pytest.mark.parametrize("name", ["exif_6.jpg", "reference.png", "lossy.webp", "photo.avif", "photo.heic", "still.gif"])
def test_plan_does_not_decode_a_still(name, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("decoded"))
    assert plan(MEDIA / name, MoonViT3DConfig()).frames == 1


HEADER_READERS = {"JPEG": "read_jpeg", "PNG": "read_png", "GIF": "read_gif", "WEBP": "read_webp", "TIFF": "read_tiff"}


@pytest.mark.parametrize("kind", [*HEADER_READERS, "AVIF"])
def test_our_header_readers_survive_fuzzing_in_linear_time(kind):
    """Repeating a slice is what makes a careless reader quadratic. The bound is on CPU time, a hundred times over."""
    exif, rng = Image.Exif(), random.Random(kind)
    exif[0x0112], exif.get_ifd(0x8769)[0x9003] = 6, "2019:07:01 12:00:00"
    frames = [Image.fromarray(noise(12, 16, seed=seed)) for seed in range(3)]
    animated = {} if kind in ("JPEG", "AVIF") else {"save_all": True, "append_images": frames[1:]}
    frames[0].save(file := io.BytesIO(), kind, exif=exif.tobytes(), **animated)
    seeds = [file.getvalue(), *(path.read_bytes() for path in DATA.glob(f"media*/*.{kind.lower()}"))]
    read, refused = getattr(headers, HEADER_READERS.get(kind, "read_heif")), 0
    for _ in range(300):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randrange(1, 4)):
            at, size = rng.randrange(len(data) + 1), rng.randrange(1, 30)
            changes = rng.randbytes(size), b"\xff" * size, bytes(size), b"", data[at : at + size] * 1000
            data[at : at + size] = rng.choice(changes)
        start = time.process_time()
        try:
            read("fuzzed", io.BytesIO(data))
        except (MediaError, headers.JoinedJpegs, headers.CameraRaw):
            refused += 1
        read_exif(bytes(data[data.find(b"MM\0*") :]))
        assert time.process_time() - start < 5
    assert refused < 300
