"""`model(videos)` and `model.embed(videos)` on a normalised (B, T, C, H, W) batch."""

import pandas as pd
import pytest
import torch

from helpers import CHECKPOINTS, K25, SAMPLE, TINY_SIGLIP, noise, relative_error
from moonvit3d import Clip, Encoder, MoonViT3D, Sampling, pack


@pytest.mark.parametrize(
    ("source", "size", "per_group"),
    [(K25, (28, 56), None), (K25, (56, 28), 2), (CHECKPOINTS / "kimi-vl-tiny", (28, 56), None), (TINY_SIGLIP, None, 4)],
)
def test_a_batch_gives_what_encode_gives(source, size, per_group):
    encoder = Encoder.from_pretrained(source, device="cpu")
    config, frames = encoder.config, 6
    pixels = noise(2, frames, *(size or (side * config.patch_size for side in config.position_table_size)))
    expected = encoder.encode([Clip(each, fps=2) for each in pixels], Sampling(fps=2, frames_per_group=per_group))
    normalised = (torch.from_numpy(pixels) / 255 - torch.tensor(config.image_mean)) / torch.tensor(config.image_std)
    videos, sampling = normalised.movedim(-1, 2), Sampling(frames_per_group=per_group)

    vectors = encoder.model.embed(videos, sampling)
    assert relative_error(encoder.model(videos, sampling=sampling), torch.stack([e.tokens for e in expected])) < 1e-5
    assert relative_error(vectors.per_group, torch.cat([each.vectors for each in expected])) < 1e-5
    assert relative_error(vectors.per_input, torch.stack([each.vector for each in expected])) < 1e-5


@pytest.mark.parametrize("output", ["tokens", "vectors"])
def test_gradients_reach_the_pixels_of_that_clip_alone(tiny, output):
    videos = torch.randn(2, 5, 3, 28, 60, requires_grad=True)
    result = tiny.model(videos) if output == "tokens" else tiny.model.embed(videos).per_input
    (gradient,) = torch.autograd.grad(result[1, ..., 0].sum(), videos)
    assert gradient[1, ..., :56].count_nonzero() == gradient.count_nonzero() == 5 * 3 * 28 * 56


@pytest.mark.parametrize(
    ("videos", "sampling", "message"),
    [
        (torch.zeros(1, 3, 4, 28, 28), None, "movedim"),
        (torch.zeros(1, 4, 3, 28, 27), None, "at least 28 pixels"),
        (torch.zeros(1, 0, 3, 28, 28), None, r"not \(1, 0, 3"),
        (torch.zeros(4, 3, 14, 14), None, "need their grid_thw"),
        (torch.zeros(1, 4, 3, 28, 28, dtype=torch.uint8), None, "image_mean"),
        (noise(1, 4, 28, 28), None, "must be a tensor, not ndarray"),
        (torch.zeros(1, 4, 3, 28, 28), Sampling(max_patches=4), "max_patches does not apply"),
    ],
)
def test_batches_that_are_refused(tiny, videos, sampling, message):
    for call in (tiny.model, tiny.model.embed):
        with pytest.raises(ValueError, match=message):
            call(videos, sampling=sampling)


def test_a_sampling_in_the_place_of_the_grids_and_a_batch_for_pack_get_their_remedies(tiny):
    videos = torch.zeros(2, 4, 3, 28, 28)
    with pytest.raises(ValueError, match=r"model\(videos, sampling="):
        tiny.model(videos, Sampling(frames_per_group=2))
    for inputs in (videos, pd.Series([SAMPLE, SAMPLE])):
        with pytest.raises(ValueError, match=r"Pass list\(inputs\)"):
            pack(inputs, tiny.config)
        assert len(pack(list(inputs), tiny.config, Sampling(num_frames=1, max_patches=4)).groups_per_input) == 2


def test_a_wrong_config_and_a_packed_batch_get_their_remedies(tiny):
    with pytest.raises(ValueError, match=r"such as encoder\.config, not Encoder"):
        pack([SAMPLE], tiny)
    with pytest.raises(ValueError, match="must be a MoonViT3DConfig"):
        MoonViT3D("k2.5")
    with pytest.raises(ValueError, match=r"model\(batch\.pixel_values, batch\.grid_thw\)"):
        tiny.model(pack([noise(28, 28)], tiny.config))
