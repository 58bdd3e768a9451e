"""What cameras and photo services write: dates, Adobe RGB, previews, and recordings that a crash cut short."""

import io
import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import UTC, datetime

import av
import numpy as np
import pillow_heif
import pytest
import rawpy
from PIL import Image, ImageCms, PngImagePlugin

from helpers import DATA, ROOT
from moonvit3d import MediaError, MediaWarning, read_frames
from moonvit3d.media import isolated_decoding, open_media

pytestmark = pytest.mark.filterwarnings("error")

REPORTS = DATA / "media-reports-3"
EXPECTED = json.loads((REPORTS / "expected.json").read_text())
DETAILS, GPS, INTEROP = 34665, 34853, 40965
DAY = "2004:05:22 13:10:00"


def captured(media):
    with open_media(media) as source:
        return source.captured and source.captured.isoformat()


def photo(tags=(), kind="JPEG", size=(32, 24), colour=(194, 49, 44), **options):
    exif = Image.Exif()
    exif.update(tags)
    Image.new("RGB", size, colour).save(file := io.BytesIO(), kind, exif=exif.tobytes(), **options)
    return file.getvalue()


def video(kind="mp4", codec="libx264", size=(64, 48), count=2, tags=(), **options):
    with av.open(file := io.BytesIO(), "w", kind, container_options=options) as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, rate=25, width=size[0], height=size[1], options={"g": "50"})
        for number in range(count):
            pixels = np.full((size[1], size[0], 3), number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize("is_isolated", [False, True])
@pytest.mark.parametrize("name", EXPECTED)
def test_reported_file(name, is_isolated):
    case, path = EXPECTED[name], REPORTS / name
    with isolated_decoding() if is_isolated else nullcontext():
        if "captured" in case:
            assert captured(path) == datetime.fromisoformat(case["captured"]).isoformat()
            return
        with pytest.warns(MediaWarning, match="recording stopped") if case.get("warning") else nullcontext():
            frames = [frame.pixels for frame in read_frames(path)]
    count = case.get("frames_at_2fps", 1)
    assert len(frames) == count if count == 1 else count["min"] <= len(frames) <= count["max"]
    assert frames[0].shape == (case["height"], case["width"], 3)
    for place, colour in case.get("rgb_at_xy", {}).items():
        x, y = map(int, place.split(","))
        assert np.abs(frames[0][y, x] - np.array(colour)).max() <= case["tolerance"]


@pytest.mark.parametrize("is_isolated", [False, True])
def test_a_quiet_source_keeps_its_warnings_and_silences_no_other(is_isolated):
    path = DATA / "media-reports" / "multipage.tif"
    with isolated_decoding() if is_isolated else nullcontext(), open_media(path, quiet=True) as source:
        source.warn("later")
        with ThreadPoolExecutor(1) as pool, pytest.raises(MediaWarning):
            pool.submit(captured, path).result()
    assert len(source.warnings) == 2


def test_the_package_never_swaps_the_warning_filters():
    """`warnings.catch_warnings` changes them for all threads, and two threads can leave them changed for good."""
    sources = [*ROOT.glob("moonvit3d/**/*.py"), *ROOT.glob("kernels/moonvit3d_kernels/**/*.py")]
    assert sources
    assert [path.name for path in sources if "catch_warnings" in path.read_text(encoding="utf-8")] == []


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP", "PNG", "AVIF"])
@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({306: "2020:01:01 00:00:00", DETAILS: {36867: "0000:00:00 00:00:00", 36868: DAY, 36882: "-03:30"}}, "-03:30"),
        ({306: DAY}, ""),
        ({306: "2020:01:01 00:00:00", GPS: {29: "2004:05:22", 7: (13.0, 10.0, 0.0)}}, "+00:00"),
    ],
)
def test_other_exif_dates(kind, tags, expected):
    assert captured(photo(tags, kind)) == f"2004-05-22T13:10:00{expected}"


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        ('<a photoshop:DateCreated="2004-05-22" xmp:CreateDate="2020-01-01T00:00"/>', "2004-05-22T00:00:00"),
        ("<xmp:CreateDate>2004-05-22T13:10:00.25+10:00</xmp:CreateDate>", "2004-05-22T13:10:00+10:00"),
        ("<a exif:DateTimeDigitized='2004-05-22T13:10'/>", "2004-05-22T13:10:00"),
        ('<a xmp:CreateDate="2004"/>', None),
    ],
)
def test_xmp_dates_inside_and_beside(tmp_path, xml, expected):
    xmp = f"<x:xmpmeta>{xml}</x:xmpmeta>".encode()
    pillow_heif.from_pillow(Image.new("RGB", (32, 24))).save(heic := io.BytesIO(), xmp=xmp)
    movie = video() + (24 + len(xmp)).to_bytes(4) + b"uuid" + bytes(16) + xmp
    (tmp_path / "a.jpg").write_bytes(photo())
    (tmp_path / "a.xmp").write_text(xmp.decode(), encoding="utf-16")
    for media in (*(photo(kind=kind, xmp=xmp) for kind in ("JPEG", "WEBP", "AVIF")), photo({700: xmp}, "TIFF")):
        assert captured(media) == expected
    assert captured(heic) == captured(movie) == captured(tmp_path / "a.jpg") == expected


def test_a_camera_in_london_is_told_from_a_date_in_utc():
    with (
        open_media(photo({DETAILS: {36867: DAY, 36881: "+00:00"}})) as london,
        open_media(REPORTS / "takeout.jpg") as utc,
    ):
        assert london.captured.utcoffset() == utc.captured.utcoffset()
        assert london.captured.tzinfo is not utc.captured.tzinfo is UTC


def test_iptc_and_png_dates():
    iptc = b"Photoshop 3.0\x008BIM\x04\x04\0\0\0\0\0\x1d\x1c\x02\x37\0\x0820040522\x1c\x02\x3c\0\x0b131000+0200"
    assert captured(photo(extra=b"\xff\xed" + (2 + len(iptc)).to_bytes(2) + iptc)) == "2004-05-22T13:10:00+02:00"
    (text := PngImagePlugin.PngInfo()).add_text("Creation Time", DAY)
    assert captured(photo(kind="PNG", pnginfo=text)) == "2004-05-22T13:10:00"


LONG = "Screenshot_20180615-120000_Some_Long_App_Name_1"


@pytest.mark.parametrize(
    ("name", "sidecar"),
    [
        ("a.jpg", "a.jpg.json"),
        ("a.jpg", "a.json"),
        ("a.jpg", "a.jpg.suppl.json"),
        ("a(1).jpg", "a.jpg(1).json"),
        ("a(1).jpg", "a(1).jpg.json"),
        ("a(12).jpg", "a.jpg.supplemental-metadata(12).json"),
        ("a-edited.jpg", "a.jpg.supplemental-metadata.json"),
        ("a-bearbeitet(1).jpg", "a.jpg(1).json"),
        ("IMG_1.MP4", "IMG_1.HEIC.supplemental-metadata.json"),
        (f"{LONG}.jpg", f"{LONG[:46]}.json"),
        ("x" * 250 + ".jpg", "x" * 46 + ".json"),
    ],
    ids=lambda name: name[:40],
)
def test_the_names_of_takeout_sidecars(tmp_path, name, sidecar):
    (tmp_path / name).write_bytes(photo({306: DAY}))
    shutil.copy(REPORTS / "takeout.jpg.supplemental-metadata.json", tmp_path / sidecar)
    assert captured(tmp_path / name) == "2018-06-15T12:00:00+00:00"


def test_a_sidecar_that_is_faulty_another_files_or_outranked(tmp_path):
    for name in ("a.jpg", "a(1).jpg"):
        (tmp_path / name).write_bytes(photo())
    for content in ("{", "[]", '{"photoTakenTime": {"timestamp": 1e99}}', '{"photoTakenTime": {"timestamp": "0"}}'):
        (tmp_path / "a.jpg.json").write_text(content)
        assert captured(tmp_path / "a.jpg") is None
    shutil.copy(REPORTS / "takeout.jpg.supplemental-metadata.json", tmp_path / "a.jpg.json")
    assert captured(tmp_path / "a(1).jpg") is None
    shutil.copy(REPORTS / "morning_plus10.jpg", tmp_path / "a.jpg")
    assert captured(tmp_path / "a.jpg") == "2024-03-10T07:30:00+10:00"


def test_dates_of_camcorders_and_phones():
    stamp, clip = bytes.fromhex("18 02 201407"), (REPORTS / "camcorder.mts").read_bytes()
    for zone, offset in ((0x27, "-03:30"), (0xFF, "")):
        assert captured(clip.replace(stamp, bytes([0x18, zone]) + stamp[2:])) == f"2014-07-19T15:30:45{offset}"
    tags = {"creation_time": "2004-05-22T23:10:00Z"}
    assert captured(video("dv", "dvvideo", (720, 576), tags=tags)) == "2004-05-22T23:10:00"
    samsung = video(tags=tags | {"com.samsung.android.utc_offset": "+0900"}, movflags="use_metadata_tags")
    assert captured(samsung) == "2004-05-23T08:10:00+09:00"
    assert captured(video(tags=tags | {"date": "2003-01-02T03:04:05-0500"})) == "2003-01-02T03:04:05-05:00"


ADOBE = {DETAILS: {40961: 65535, INTEROP: {1: "R03"}}}
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize(
    ("data", "red"),
    [
        (photo({DETAILS: {40961: 2}}), 225),
        (photo({DETAILS: {40961: 65535}, 319: (0.64, 0.33, 0.21, 0.71, 0.15, 0.06)}), 225),
        (photo({DETAILS: {40961: 2}}, "TIFF"), 225),
        (photo(ADOBE, icc_profile=SRGB_PROFILE), 194),
        (photo({DETAILS: {40961: 1, INTEROP: {1: "R03"}}}), 194),
        (photo({DETAILS: {40961: 65535}}), 194),
    ],
    ids=["space", "primaries", "tiff", "profile", "converted", "uncalibrated"],
)
def test_adobe_rgb(data, red):
    assert next(read_frames(data)).pixels[8, 8, 0] == pytest.approx(red, abs=2)


def test_a_pil_image_in_adobe_rgb():
    with Image.open(REPORTS / "adobe_rgb.jpg") as image:
        assert np.array_equal(next(read_frames(image)).pixels, next(read_frames(REPORTS / "adobe_rgb.jpg")).pixels)


def test_a_smaller_photo_with_a_date_is_no_preview():
    dated = {DETAILS: {36867: DAY}}
    assert captured(photo(dated) + bytes(100) + photo(size=(16, 9)) + photo(size=(8, 6)))
    with pytest.warns(MediaWarning, match="first of 2 pictures"):
        captured(photo(dated) + photo(dated, size=(16, 12)))


@pytest.mark.parametrize("error", [NotImplementedError("thumb type: 6"), rawpy.LibRawIOError()])
def test_raw_with_a_preview_that_cannot_be_read_is_developed(monkeypatch, error):
    """The first is what rawpy raises for the H.265 preview of a CR3."""

    class Raw(rawpy.RawPy):
        def extract_thumb(self):
            raise error

    def imread(file):
        (raw := Raw()).open_buffer(file)
        return raw

    tags = {262: 32803, 271: "Example", 33421: (2, 2), 33422: b"\0\1\1\2", 50706: b"\1\4\0\0", 306: DAY}
    Image.fromarray(np.full((48, 64), 20_000, np.uint16)).save(dng := io.BytesIO(), "TIFF", tiffinfo=tags)
    monkeypatch.setattr(rawpy, "imread", imread)
    assert next(read_frames(dng)).pixels.shape == (48, 64, 3)
    assert captured(dng) == "2004-05-22T13:10:00"


@pytest.mark.parametrize("flags", ["frag_keyframe+empty_moov", "frag_keyframe", "frag_keyframe+empty_moov+dash"])
def test_a_fragmented_recording_is_read_wherever_it_was_cut(flags):
    data = video(count=150, movflags=flags)
    last_fragment = data.rindex(b"moof") - 4
    warnings.simplefilter("ignore", MediaWarning)
    for end in range(last_fragment - 50, len(data), 53):
        levels = [frame.pixels.mean() for frame in read_frames(data[:end])]
        assert len(levels) >= 8
        assert levels[:8] == pytest.approx(12.5 * np.arange(8), abs=3)


def test_a_fragmented_download_that_states_its_length_is_still_refused(tmp_path):
    options = {"movflags": "frag_keyframe+empty_moov+dash+global_sidx"}
    with av.open(io.BytesIO(video(count=150))) as whole, av.open(tmp_path / "a.mp4", "w", options=options) as copy:
        stream = copy.add_stream_from_template(whole.streams.video[0])
        for packet in (packet for packet in whole.demux() if packet.size):
            packet.stream = stream
            copy.mux(packet)
    data = (tmp_path / "a.mp4").read_bytes()
    with pytest.raises(MediaError, match="truncated"):
        captured(data[: len(data) // 2])
