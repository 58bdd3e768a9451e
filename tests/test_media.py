"""Frames as a player shows them, and refusals that name the cause."""

import io
import json
import os
import platform
import struct
import threading
import zlib
from dataclasses import replace
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer

import av
import numpy as np
import pytest
import torch
from PIL import Image

from helpers import MEDIA, noise
from material import CLIPS, footage, write_video
from moonvit3d import Clip, MediaError, MediaWarning, MoonViT3DConfig, Sampling, plan, read_frames
from moonvit3d.media import decoding, video
from moonvit3d.media.source import scale_to

pytestmark = pytest.mark.filterwarnings("error::moonvit3d.MediaWarning")

EXPECTED = json.loads((MEDIA / "expected.json").read_text())["files"]
VIDEOS = [name for name, case in EXPECTED.items() if (case["kind"], case["expect"]) == ("video", "ok")]
IMAGES = [name for name, case in EXPECTED.items() if (case["kind"], case["expect"]) == ("image", "ok")]
CAUSES = {
    "truncated_half.mkv": "truncated",
    "truncated_half.mp4": "truncated",
    "truncated.jpg": "truncated",
    "audio_only.mp4": "no video stream",
    "audio_with_cover.m4a": "no video stream",
    "empty.mp4": "empty",
    "text.mp4": "not an image or video",
    "no_moov.mp4": "moov",
}
EVERY_HALF_SECOND = list(range(0, 144, 12))
DECORD_REFUSES = {
    "resolution_change.mkv",
    "av1.mp4",
    "hevc_10bit.mp4",
    "hevc_hlg.mov",
    "hevc_pq.mp4",
    "no_duration.webm",
    "raw_stream.h264",
    "mpeg4_bframes.avi",
    "interlaced_mpeg2.ts",
    "trimmed_edit_list.mp4",
}
needs_decord = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="decord has no wheel for this platform"
)


@cache
def reference_frames():
    with av.open(str(MEDIA / "reference.mkv")) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def number(pixels):
    """The frame number that is drawn in the bottom rows as 8 blocks."""
    return int("".join(str(int(pixels[-16, 14 + 28 * bit].mean() > 127)) for bit in range(8)), 2)


def numbers(media, sampling=None, **options):
    return [number(frame.pixels) for frame in read_frames(media, sampling, **options)]


def mean_error(actual, expected):
    assert (actual.dtype, actual.shape) == (np.uint8, expected.shape)
    return np.abs(actual.astype(float) - expected).mean()


def check_video(name, **options):
    case, frames = EXPECTED[name], list(read_frames(MEDIA / name, **options))
    assert [frame.seconds for frame in frames] == [k / 2 for k in range(12)]
    if name == "resolution_change.mkv":  # each frame keeps its own size
        assert [frame.pixels.shape[1] for frame in frames] == [224] * 6 + [448] * 6
        frames = [replace(frame, pixels=scale_to(frame.pixels, 224, 168)) for frame in frames]
    assert [number(frame.pixels) for frame in frames] == case["frames_at_2fps"]
    if "hdr" in case:
        return  # its limit assumes clipping; test_media_colour.py holds it to FFmpeg's tone map
    for frame, shown in zip(frames, case["frames_at_2fps"], strict=True):
        assert mean_error(frame.pixels, reference_frames()[shown]) <= case["max_mae"]


def test_every_file_is_covered():
    assert len({*VIDEOS, *IMAGES, *CAUSES}) == len(EXPECTED) == 53


@pytest.mark.parametrize("name", VIDEOS)
def test_video(name):
    check_video(name)
    assert plan(MEDIA / name, MoonViT3DConfig(), Sampling(fps=24)).frames == 144


@pytest.mark.parametrize("name", IMAGES)
def test_image(name):
    expected = Image.open(MEDIA / "reference.png").convert("RGB")
    if EXPECTED[name].get("grey"):
        expected = expected.convert("L").convert("RGB")
    (frame,) = read_frames(MEDIA / name)
    assert frame.seconds == 0
    assert mean_error(frame.pixels, np.asarray(expected)) <= EXPECTED[name]["max_mae"]


@pytest.mark.parametrize("name", CAUSES)
def test_broken_files_are_refused_before_the_first_frame(name):
    with pytest.raises(MediaError, match=f"{name}: .*{CAUSES[name]}"):
        next(read_frames(MEDIA / name))


@pytest.mark.parametrize("name", VIDEOS)
def test_seeking_gives_what_decoding_in_order_does(name, monkeypatch):
    for sampling in (Sampling(start_seconds=4.25, fps=4), Sampling(start_seconds=0.3, fps=0.9), Sampling(num_frames=5)):
        results = []
        for gap in (0, np.inf):
            monkeypatch.setattr(video, "_SEEK_GAP_SECONDS", gap)
            results.append(np.concatenate([frame.pixels.ravel() for frame in read_frames(MEDIA / name, sampling)]))
        assert np.array_equal(*results)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_seeking_in_open_groups_of_pictures(tmp_path, suffix, monkeypatch):
    options = {"x264-params": "keyint=12:min-keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
    path = write_video(tmp_path / f"open.{suffix}", reference_frames(), options=options)
    monkeypatch.setattr(video, "_SEEK_GAP_SECONDS", 0)
    for index in range(90, 144):
        assert numbers(path, Sampling(start_seconds=index / 24, fps=0.1)) == [index]


def test_a_late_start_does_not_decode_what_comes_before(tmp_path, monkeypatch):
    path = write_video(tmp_path / "long.mp4", reference_frames(), fps=1, options={"g": "5"})
    decoded, decode = [], decoding.Decoder.frames
    monkeypatch.setattr(decoding.Decoder, "frames", lambda *a: (decoded.append(1) or f for f in decode(*a)))
    assert numbers(path, Sampling(start_seconds=140, fps=1)) == [140, 141, 142, 143]
    assert len(decoded) < 20


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_turned_and_mirrored_video(tmp_path, degrees, mirrored):
    upright = reference_frames()[77]
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -degrees // 90)
    (frame,) = read_frames(write_video(tmp_path / "rotated.mp4", [stored] * 2, turn=(degrees, mirrored)))
    assert mean_error(frame.pixels, upright) < 4


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_joined_mpeg_ts(tmp_path, codec):
    halves = reference_frames()[:72], reference_frames()[72:]
    joined = b"".join(write_video(tmp_path / "part.ts", half, codec=codec).read_bytes() for half in halves)
    assert numbers(joined) == EVERY_HALF_SECOND
    assert numbers(joined, Sampling(num_frames=3)) == [0, 72, 143]
    assert plan(joined, MoonViT3DConfig()).frames == 12


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.avi", "libx264"), ("a.wmv", "wmv2"), ("a.flv", "libx264"), ("a.mpg", "mpeg2video"), ("a.m2v", "mpeg2video")],
)
def test_other_containers(tmp_path, name, codec):
    path = write_video(tmp_path / name, reference_frames(), codec=codec)
    assert numbers(path) == EVERY_HALF_SECOND
    assert numbers(path, Sampling(num_frames=3)) == [0, 72, 143]


@pytest.mark.parametrize("name", ["mpeg4_bframes.avi", "audio_longer.mkv", "vp8.webm"])
def test_other_truncated_files(name):
    data = (MEDIA / name).read_bytes()
    with pytest.raises(MediaError, match="truncated"):
        next(read_frames(data[: len(data) // 2]))


@pytest.mark.parametrize("kind", ["WEBP", "PNG", "GIF", "AVIF"])
def test_animations_are_video(kind):
    first, *rest = (Image.fromarray(reference_frames()[index]) for index in (0, 24, 48))
    file = io.BytesIO()
    first.save(file, kind, save_all=True, append_images=rest, duration=[1000, 250, 750], lossless=True)
    assert numbers(file) == [0, 0, 24, 48]


@pytest.mark.parametrize("kind", ["TIFF", "MPO"])
def test_several_pictures_give_the_first(kind):
    first, second = (Image.fromarray(reference_frames()[index]) for index in (5, 9))
    file = io.BytesIO()
    first.save(file, kind, save_all=True, append_images=[second])
    with pytest.warns(MediaWarning, match="only the first of 2"):
        assert numbers(file) == [5]


def test_transparent_video_shows_white(tmp_path):
    clear = np.zeros((32, 32, 4), np.uint8)
    (frame,) = read_frames(write_video(tmp_path / "a.mov", [clear], codec="png", pixel_format="rgba"))
    assert (frame.pixels == 255).all()


def test_playlists_and_urls_reach_nothing_else(tmp_path):
    requests = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.ts"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            hls.format(url),
            hls.format(MEDIA / "interlaced_mpeg2.ts"),
            "ffconcat version 1.0\nfile vfr.mp4\n",
        ):
            (tmp_path / "list.mp4").write_text(text)
            with pytest.raises(MediaError, match="playlist"):
                next(read_frames(tmp_path / "list.mp4"))
            with pytest.MonkeyPatch.context() as patch, pytest.raises(MediaError):  # and FFmpeg itself is held back
                patch.chdir(MEDIA)
                video.VideoSource("list", io.BytesIO(text.encode()))
        with pytest.raises(MediaError, match="URL"):
            next(read_frames(url))
        server.shutdown()
    assert requests == []


def test_content_decides_and_not_the_name(tmp_path):
    (tmp_path / "notes.txt").write_text("FFmpeg would draw this as a video.\n" * 200)
    with pytest.raises(MediaError, match="not an image or video"):
        next(read_frames(tmp_path / "notes.txt"))
    (tmp_path / "vidéo 100%d: 猫.jpg").write_bytes((MEDIA / "vp8.webm").read_bytes())
    assert numbers(tmp_path / "vidéo 100%d: 猫.jpg") == EVERY_HALF_SECOND


def test_bytes_files_and_pipes():
    data = (MEDIA / "h264_plain.mp4").read_bytes()
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    with (MEDIA / "h264_plain.mp4").open("rb") as file, os.fdopen(reading, "rb") as pipe:
        assert numbers(data) == numbers(file) == numbers(pipe) == EVERY_HALF_SECOND
        assert not file.closed


def test_a_pil_image_is_turned_upright():
    (from_path,), (from_pil,) = read_frames(MEDIA / "exif_6.jpg"), read_frames(Image.open(MEDIA / "exif_6.jpg"))
    assert np.array_equal(from_path.pixels, from_pil.pixels)


@pytest.mark.parametrize(
    ("frames", "wanted", "chosen"),
    [(100, 8, [0, 14, 28, 42, 57, 71, 85, 99]), (75, 5, [0, 18, 37, 56, 74]), (3, 9, [0, 1, 2]), (9, 1, [0])],
)
def test_num_frames_picks_as_moonshot_does(tmp_path, frames, wanted, chosen):
    pixels = reference_frames()[:frames]
    for media in (Clip(pixels, fps=24), write_video(tmp_path / "a.mkv", pixels)):
        assert numbers(media, Sampling(num_frames=wanted)) == chosen


def test_a_range():
    frames = list(read_frames(MEDIA / "h264_plain.mp4", Sampling(start_seconds=1.25, end_seconds=2.75)))
    assert [(frame.seconds, number(frame.pixels)) for frame in frames] == [(1.25, 30), (1.75, 42), (2.25, 54)]
    assert numbers(MEDIA / "h264_plain.mp4", Sampling(start_seconds=1, end_seconds=2, num_frames=2)) == [24, 47]
    with pytest.raises(MediaError, match=r"ends at 6\.000 s"):
        numbers(MEDIA / "h264_plain.mp4", Sampling(start_seconds=6))


@pytest.mark.parametrize("wrap", [np.stack, list, iter, lambda frames: torch.tensor(np.stack(frames))])
def test_clips(wrap):
    frames = reference_frames()[:30]
    assert numbers(Clip(wrap(frames), fps=29.97)) == list(range(30))
    assert numbers(Clip(wrap(frames), fps=10), Sampling(fps=2, start_seconds=1)) == [10, 15, 20, 25]
    assert numbers(Clip(wrap(frames[:2]), fps=1), Sampling(fps=2)) == [0, 0, 1, 1]


def closed_image():
    with Image.open(MEDIA / "reference.png") as image:
        return image


def raw_photo():
    Image.new("RGB", (16, 12)).save(file := io.BytesIO(), "TIFF", tiffinfo={254: 1})
    return file


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: noise(0, 8), "empty"),
        (lambda: Clip([], fps=2), "no frames"),
        (lambda: Clip("a.mp4", fps=2), "without Clip"),
        (lambda: Clip(noise(2, 8, 8), fps=0), "fps"),
        (closed_image, "closed"),
        (raw_photo, "thumbnail"),
        (lambda: Image.new("I", (8, 8), 200), "32-bit"),
        (lambda: 7, "not an image or a video"),
        (lambda: MEDIA, r"folder of frames, Clip\("),
        (lambda: "absent.mp4", "absent.mp4.*No such file"),
        (lambda: io.StringIO(""), "mode 'rb'"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        list(read_frames(make()))


def test_a_timestamp_that_jumps_by_years(tmp_path):
    path = write_video(tmp_path / "a.mkv", reference_frames()[:3], fps=1, codec="ffv1", times=[0, 1, 1e8])
    with pytest.warns(MediaWarning, match="stands still"):
        assert [frame.seconds for frame in read_frames(path, Sampling(fps=1))] == [0, 1, 1e8]
    for fps in (2e6, 1e300):
        with pytest.raises(MediaError, match="limit of 2,000,000 sampled frames"):
            next(read_frames(path, Sampling(fps=fps)))


@pytest.mark.parametrize("side", [17_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray((MEDIA / "reference.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(MediaError, match="268,435,456"):
        next(read_frames(data))


def test_a_missing_extra_gives_its_install_line(monkeypatch):
    monkeypatch.setattr("moonvit3d._utils.checks.find_spec", lambda name: None)
    with pytest.raises(MediaError, match=r"pip install 'moonvit3d\[heif\]'"):
        next(read_frames(MEDIA / "photo.heic"))
    with pytest.raises(MediaError, match=r"pip install 'moonvit3d\[decord\]'"):
        next(read_frames(MEDIA / "vp8.webm", decoder="decord"))


@needs_decord
@pytest.mark.parametrize("name", VIDEOS)
def test_decord_is_right_or_refuses(name):
    if name in DECORD_REFUSES:
        with pytest.raises(MediaError, match="decoder='pyav'"):
            list(read_frames(MEDIA / name, decoder="decord"))
    else:
        check_video(name, decoder="decord")


@needs_decord
@pytest.mark.parametrize("name", CLIPS)
def test_decord_agrees_on_real_footage(name):
    import decord

    expected = list(read_frames(footage(name)))
    limit = EXPECTED["anamorphic.mp4"]["max_mae"] if name.startswith("carphone") else 2  # its pixels are not square
    for frames in (read_frames(footage(name), decoder="decord"), read_frames(decord.VideoReader(str(footage(name))))):
        for actual, wanted in zip(frames, expected, strict=True):
            assert actual.seconds == wanted.seconds
            assert mean_error(scale_to(actual.pixels, *wanted.pixels.shape[1::-1]), wanted.pixels) < limit


@needs_decord
def test_decord_refuses_a_truncated_file():
    with pytest.raises(MediaError, match="truncated"):
        next(read_frames(MEDIA / "truncated_half.mkv", decoder="decord"))
