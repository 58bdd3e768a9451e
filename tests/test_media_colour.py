"""HDR and wide primaries, in video and in stills."""

import io
import struct

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from helpers import DATA, MEDIA, noise
from moonvit3d import read_frames
from moonvit3d.media import colour

FFMPEG = DATA / "media-ffmpeg"
BT2020, P3, BT709, SRGB, PQ, HLG = 9, 12, 1, 13, 16, 18
PATCHES = np.array([[[130, 110, 90], [60, 140, 90], [90, 90, 160], [170, 170, 170]]], np.uint8)
PICTURE = PATCHES.repeat(64, axis=0).repeat(32, axis=1)


def first_frame(media):
    return next(read_frames(media)).pixels.astype(int)


def tone_mapped_by_ffmpeg(name):
    with Image.open((FFMPEG / name).with_suffix(".png")) as image:
        return np.asarray(image)


@pytest.mark.parametrize("name", ["hevc_hlg.mov", "hevc_pq.mp4"])
def test_hdr_video_is_tone_mapped_as_ffmpeg_does(name):
    frames = np.concatenate([frame.pixels for frame in read_frames(MEDIA / name)][::5]).astype(int)
    assert np.abs(frames - tone_mapped_by_ffmpeg(name)).mean() < 2  # the two upsample chroma differently


@pytest.mark.parametrize("name", ["ramp_hlg.mp4", "ramp_pq_cll.mp4", "ramp_pq_mastered.mp4"])
def test_the_tone_curve_follows_the_stated_peak(name):
    difference = np.abs(first_frame(FFMPEG / name) - tone_mapped_by_ffmpeg(name))
    assert difference[8].max() <= 2  # grey
    assert difference.mean() < 1


def test_pq_with_no_stated_peak_keeps_the_highlights_that_ffmpeg_clips():
    ours, ffmpeg = first_frame(FFMPEG / "ramp_pq.mp4")[8, ::8, 0], tone_mapped_by_ffmpeg("ramp_pq.mp4")[8, ::8, 0]
    assert np.abs(ours - ffmpeg)[ffmpeg < 250].max() <= 2
    assert (ffmpeg[-4:] == 255).all()
    assert (np.diff(ours) > 0).all()


def tagged_video(primaries, transfer):
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", rate=1, options={"qp": "4"}, width=128, height=64)
        stream.codec_context.color_primaries, stream.codec_context.color_trc = primaries, transfer
        container.mux(stream.encode(av.VideoFrame.from_ndarray(PICTURE, "rgb24")) + stream.encode())
    return file.getvalue()


def tagged_still(kind, primaries, transfer):
    file, tags = io.BytesIO(), struct.pack(">HH", primaries, transfer)
    if kind == "PNG":
        (info := PngInfo()).add(b"cICP", bytes([primaries, transfer, 0, 1]))
        Image.fromarray(PICTURE).save(file, kind, pnginfo=info)
        return file.getvalue()

    if kind == "AVIF":
        Image.fromarray(PICTURE).save(file, kind, quality=95, speed=10)
    else:
        heif = pillow_heif.from_pillow(Image.fromarray(PICTURE))
        heif.save(file, quality=95, color_primaries=primaries, transfer_characteristics=transfer)
    before, _, after = file.getvalue().partition(b"nclx")
    return before + b"nclx" + tags + after[4:]


@pytest.mark.parametrize("kind", ["HEIC", "AVIF", "PNG"])
@pytest.mark.parametrize("tags", [(BT2020, PQ), (BT2020, HLG), (P3, PQ), (P3, SRGB), (P3, BT709), (BT2020, BT709)])
def test_a_tagged_still_matches_the_same_picture_as_video(kind, tags):
    data, expected = tagged_still(kind, *tags), first_frame(tagged_video(*tags))[32, 16::32]
    assert np.abs(expected - PATCHES[0]).max() > 12
    assert np.abs(first_frame(data)[32, 16::32] - expected).mean() < 3

    opened = pillow_heif.HeifImageFile(io.BytesIO(data)) if kind == "HEIC" else Image.open(io.BytesIO(data))
    for _ in range(2):  # the second time, it is loaded already
        assert np.array_equal(first_frame(opened), first_frame(data))


def test_p3_tags_agree_with_a_p3_profile():
    with Image.open(MEDIA / "display_p3.jpg") as image:
        tagged = colour.to_srgb(np.asarray(image), colour.ColourTags(P3, SRGB))
    assert np.abs(tagged - first_frame(MEDIA / "display_p3.jpg")).mean() < 0.5


def test_an_srgb_profile_changes_nothing():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(noise(32, 32)).save(file := io.BytesIO(), "PNG", icc_profile=profile)
    assert np.array_equal(first_frame(file), noise(32, 32))


def test_colour_tables_are_built_once():
    path = DATA / "media-reports" / "slow_colour.mov"
    first_frame(path)
    built = colour._decoding_table.cache_info().misses, colour._encoding_table.cache_info().misses
    first_frame(path)
    assert (colour._decoding_table.cache_info().misses, colour._encoding_table.cache_info().misses) == built
