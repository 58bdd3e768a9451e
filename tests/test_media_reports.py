"""The kinds of file that people report trouble with, and what holds for every file."""

import json
import random
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice

import numpy as np
import pytest
from einops import rearrange
from PIL import Image

from helpers import DATA, K25, MEDIA, noise, run_cli
from moonvit3d import Clip, MediaError, MediaWarning, Sampling, pack, plan, read_frames
from moonvit3d.media import READABLE_SUFFIXES, colour, image, isolated_decoding, open_media

pytestmark = pytest.mark.filterwarnings("error")

REPORTS = DATA / "media-reports"
EXPECTED = json.loads((REPORTS / "expected.json").read_text())
REFUSALS = {"jpeg_xl.jxl": "JPEG XL.*djxl", "old_avif_alpha.avif": "AVIF cannot be read"}
WARNINGS = {
    "damaged_packet.mp4": r"damaged from 1\.5 to 2\.0 s",  # the next key frame is at 2 s
    "dolby_vision5.mp4": "Dolby Vision",
    "multipage.tif": "only the first of 3 pages is read",
    "odd_matrix.mp4": "colour matrix",
}
FILES = sorted(path for path in DATA.glob("media*/*") if path.suffix != ".json" and path.stat().st_size)


def pixels_of(media, sampling=None):
    return np.stack([frame.pixels for frame in read_frames(media, sampling)])


@pytest.mark.parametrize("name", EXPECTED)
def test_reported_file(name):
    if name in REFUSALS:
        with pytest.raises(MediaError, match=f"{name}: .*{REFUSALS[name]}"):
            pixels_of(REPORTS / name)
        return

    case = EXPECTED[name]
    with pytest.warns(MediaWarning, match=f"{name}: .*{WARNINGS[name]}") if name in WARNINGS else nullcontext():
        frames = pixels_of(REPORTS / name)
    means = frames.mean(axis=(1, 2))

    if "width" in case:
        count = case.get("or_frames_at_2fps_with_the_pause_kept", case["frames_at_2fps"])
        assert frames.shape == (count, case["height"], case["width"], 3)
    if "tolerance" in case:
        assert np.abs(means[[0, -1]] - [case["first_mean_rgb"], case["last_mean_rgb"]]).max() <= case["tolerance"]
    if "mean_rgb_within_6_of" in case:
        assert np.abs(means - pixels_of(REPORTS / case["mean_rgb_within_6_of"]).mean(axis=(1, 2))).max() <= 6
    if "blue_corner" in case:
        assert frames[0, 4, -4].argmax() == 2
    if "rule" in case:
        assert np.diff(frames[0, 48, 16::32].astype(int), axis=0).min() >= 3


SECOND = json.loads((DATA / "media-reports-2" / "expected.json").read_text())
HOSTILE = {"canvas.gif": "over the limit", "wide.png": "over the limit", "damaged_animation.avif": "damaged"}


@pytest.mark.parametrize("is_isolated", [False, True])
@pytest.mark.parametrize("name", SECOND)
def test_reported_file_of_the_second_set(name, is_isolated):
    case, path = SECOND[name], DATA / "media-reports-2" / name
    with isolated_decoding() if is_isolated else nullcontext():
        if name in HOSTILE:
            with pytest.raises(MediaError, match=f"{name}: .*{HOSTILE[name]}"):
                pixels_of(path)
            return
        if name == "clock_jump.mp4":
            with pytest.warns(MediaWarning, match="stands still from 00:00:01.900 to 11:00:00.000"):
                frames = [frame.pixels for frame in read_frames(path)]
            assert plan(path, K25).frames == len(frames) == case["frames_at_2fps"] + 1  # and the pause
        else:
            frames = [frame.pixels for frame in read_frames(path)]
            assert len(frames) == case.get("frames_at_2fps", 9 if name == "paused.webm" else 1)

    for frame, mean, size in ((frames[0], "first_mean_rgb", ""), (frames[-1], "last_mean_rgb", "last_")):
        assert mean not in case or np.abs(frame.mean((0, 1)) - case[mean]).max() <= case["tolerance"]
        assert f"{size}width" not in case or frame.shape[:2] == (case[f"{size}height"], case[f"{size}width"])


def test_a_recording_that_changes_its_size_keeps_shape_and_detail_for_the_model(tiny):
    assert (
        plan(DATA / "media-reports-2" / "small_start.webm", K25).grid_hw
        == plan(Clip(noise(1, 384, 640), 2), K25).grid_hw
    )
    packed = pack([DATA / "media-reports-2" / "turned.webm"], tiny.config, Sampling(start_seconds=2.5))
    _, rows, _ = packed.grid_thw[0].tolist()
    is_white = rearrange(packed.pixel_values, "(h w) c a b -> (h a) (w b) c", h=rows).min(2).values > 0.76
    assert is_white.any(0).sum() / is_white.any(1).sum() == pytest.approx(1, abs=0.15)


def test_a_library_of_all_these_files_is_indexed_in_one_run(tmp_path, capsys):
    warnings.simplefilter("ignore")
    options = "--model", K25, "--skip-unchanged", "--max-patches", 4, "--fps", 0.2
    status, out, err = run_cli(capsys, "index", DATA / "media-reports-2", "-o", tmp_path, *options)
    assert (status, out[:10], err.count("failed: ")) == (3, f"{len(SECOND) - len(HOSTILE)} indexed ", len(HOSTILE))


def test_warnings_stay_on_the_source():
    with pytest.warns(MediaWarning) as caught, open_media(REPORTS / "damaged_packet.mp4") as source:
        for _ in range(2):
            list(source.frames_at([0, 3.9]))
    assert source.warnings == tuple(str(each.message) for each in caught)
    assert len(source.warnings) == 1


def test_discovery_knows_every_suffix_here():
    assert {path.suffix for path in FILES} - READABLE_SUFFIXES == {".m4a"}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_changed_bytes_give_frames_or_a_media_error(path):
    choices, data = random.Random(path.name), path.read_bytes()
    warnings.simplefilter("ignore", MediaWarning)
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of a broken size or strip table
    for reach in (100, 1000, len(data)):
        changed = bytearray(data)
        for _ in range(3):
            changed[choices.randrange(min(reach, len(data)))] ^= 1 << choices.randrange(8)
        try:
            assert list(islice(read_frames(changed), 4))
        except MediaError as error:
            assert str(error).startswith("bytes: ")


def test_a_bug_of_ours_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr(image, "read_exif", lambda *arguments: {}["bug"])
    monkeypatch.setattr(colour, "_tone_curve", lambda *arguments: {}["bug"])
    for name in ("lossy.webp", "hevc_pq.mp4"):
        with pytest.raises(KeyError):
            pixels_of(MEDIA / name)


def test_threads_read_what_one_thread_does():
    warnings.simplefilter("ignore", MediaWarning)
    paths = [REPORTS / name for name in EXPECTED if name not in REFUSALS] + [MEDIA / "display_p3.jpg"] * 4
    with ThreadPoolExecutor(8) as pool:
        for path, frames in zip(paths, list(pool.map(pixels_of, paths)), strict=True):
            assert np.array_equal(frames, pixels_of(path))


def test_threads_share_a_pil_image_that_is_not_loaded_yet(tmp_path):
    Image.fromarray(noise(600, 600)).save(tmp_path / "a.png", compress_level=1)
    with Image.open(tmp_path / "a.png") as image, ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(frames[0], noise(600, 600)) for frames in pool.map(pixels_of, [image] * 8))


@pytest.mark.parametrize("name", ["~draft.png", "~root"])
def test_a_name_that_starts_with_a_tilde(tmp_path, monkeypatch, name):
    shutil.copy(MEDIA / "reference.png", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(MEDIA))
    assert np.array_equal(pixels_of(name), pixels_of("~/reference.png"))
    with pytest.raises(MediaError, match="No such file"):
        pixels_of("~absent.png")


@pytest.mark.parametrize("wrap", [list, iter, lambda paths: [str(path) for path in paths]])
def test_a_clip_of_image_paths(wrap):
    paths = [MEDIA / name for name in ("reference.png", "exif_6.jpg", "alpha.png", "photo.heic")]
    assert np.array_equal(pixels_of(Clip(wrap(paths), fps=4)), np.concatenate([pixels_of(path) for path in paths]))


def test_a_clip_reads_only_the_sampled_files_and_names_a_bad_one():
    clip = Clip([MEDIA / "reference.png", MEDIA / "truncated.jpg", MEDIA / "grey.jpg"], fps=2)
    assert len(pixels_of(clip, Sampling(fps=1))) == 2
    with pytest.raises(MediaError, match=r"truncated\.jpg: .*truncated"):
        pixels_of(clip)
    for video in (MEDIA / "vp8.webm", MEDIA / "animated.gif", REPORTS / "raw_mjpeg.mjpeg"):
        with pytest.raises(MediaError, match=f"{video.name}: is not a still image"):
            pixels_of(Clip([video], fps=2))


def test_a_clip_keeps_the_warnings_about_its_files():
    with pytest.warns(MediaWarning), open_media(Clip([REPORTS / "multipage.tif"], fps=2)) as source:
        assert "multipage.tif: only the first" in source.warnings[0]
