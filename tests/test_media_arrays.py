"""Frames as arrays and tensors, in the layouts that other libraries give."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from helpers import MEDIA, noise
from moonvit3d import Clip, MediaError, Sampling, pack, plan, read_frames
from moonvit3d.media import open_media

FRAMES = noise(6, 20, 28)
TENSOR = torch.tensor(FRAMES).permute(0, 3, 1, 2)


def pixels_of(media):
    return np.stack([frame.pixels for frame in read_frames(media)])


@pytest.mark.parametrize(
    "frames",
    [FRAMES, FRAMES / 255, TENSOR, TENSOR.numpy(), (TENSOR / 255).half(), (TENSOR / 255).requires_grad_()],
    ids=["last", "float64", "first", "numpy", "half", "grad"],
)
def test_every_layout_gives_the_same_pixels(frames):
    for media in (frames, Clip(frames), Clip(list(frames), fps=30), Clip(iter(frames))):
        assert np.array_equal(pixels_of(media), FRAMES)
    assert np.array_equal(pixels_of(frames[0]), FRAMES[:1])
    assert np.array_equal(pixels_of(frames[:3]), FRAMES[:3])


def test_an_open_clip_of_a_collection_can_be_read_twice():
    with open_media(Clip(dict(enumerate(FRAMES)).values())) as source:
        for _ in range(2):
            assert np.array_equal(pixels_of(source), FRAMES)


def test_big_endian_floats():
    assert np.array_equal(pixels_of((FRAMES / 255).astype(">f4")), FRAMES)


def test_bfloat16_and_rounding_errors():
    assert np.abs(pixels_of((TENSOR / 255).bfloat16()) - FRAMES.astype(int)).max() <= 1
    assert pixels_of(np.full((4, 4, 3), 1.001)).min() == 255
    assert pixels_of(np.full((4, 4, 3), -0.001)).max() == 0


def test_frames_without_a_rate_are_at_the_models(tiny):
    config = replace(tiny.config, fps=5.0)
    images = Clip([Image.fromarray(frame) for frame in FRAMES])
    for media in (TENSOR, images, images):
        packed = pack([media], config)
        assert packed.end_seconds.tolist() == [0.8, 1.2]
        assert torch.equal(packed.pixel_values, pack([Clip(FRAMES, fps=5)], config).pixel_values)
        assert plan(media, config, Sampling(fps=2.5)).frames == 3
    assert torch.equal(tiny.encode(TENSOR / 255).tokens, tiny.encode(Clip(FRAMES, fps=tiny.config.fps)).tokens)


def test_a_clip_of_a_column_of_paths_or_of_encoded_images():
    paths = [MEDIA / "reference.png", MEDIA / "exif_6.jpg"]
    for frames in (pd.Series(map(str, paths), index=[7, 3]), [path.read_bytes() for path in paths]):
        assert np.array_equal(pixels_of(Clip(frames)), pixels_of(Clip(paths)))


@pytest.mark.parametrize(
    ("media", "message"),
    [
        (noise(3, 8), "ambiguous"),
        (noise(2, 3, 8), "ambiguous"),
        (FRAMES.astype(np.float32), "from 0 to 1, and these run from 0 to 255"),
        (TENSOR / 127.5 - 1, "from 0 to 1, and these run from -1 to 1"),
        (np.full((8, 8, 3), np.nan), "from 0 to 1, and these run from nan"),
        (FRAMES.astype(np.int64), "holds int64"),
        (TENSOR[None], r"batch of videos.*list\(batch\)"),
        (Clip([TENSOR]), "batch of frames"),
        (TENSOR.transpose(0, 1), "swap its first two axes"),
        (np.zeros((3, 20, 28, 4), np.uint8), "Convert it to RGB"),
        (FRAMES[0, :, :, 0], "Convert it to RGB"),
        (pd.Series(["a.mp4", "b.mp4"]), "Series holds 2 items.*tolist"),
        (np.array(["a.mp4"]), "tolist"),
        (pd.DataFrame({"path": ["a.mp4"]}), "column of paths"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals_say_what_to_do(media, message):
    with pytest.raises(MediaError, match=message):
        pixels_of(media)
