"""Encoding: what holds for every input, streaming, and the stored result."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from helpers import CHECKPOINTS, K25, MEDIA, SAMPLE, noise, relative_error, run_python, small_config
from moonvit3d import (
    Clip,
    Embedding,
    Encoder,
    MediaError,
    MoonViT3D,
    MoonViT3DConfig,
    Sampling,
    architectures,
    pack,
    plan,
)

FIELDS = ("tokens", "vectors", "vector", "start_seconds", "end_seconds", "grid_thw", "tokens_per_group")


def random_input(rng):
    size, seed = (rng.randint(1, 150), rng.randint(1, 150)), rng.randrange(1000)
    if rng.random() < 0.25:
        return MEDIA / rng.choice(["vfr.mp4", "rotate_90.mp4", "interlaced_mpeg2.ts", "animated.gif", "alpha.png"])
    if rng.random() < 0.3:
        return noise(*size, seed=seed)
    return Clip(noise(rng.randint(1, 11), *size, seed=seed), fps=rng.choice([1, 2.5, 29.97]))


def random_sampling(rng):
    rate = rng.choice([{}, {"fps": rng.uniform(0.3, 5)}, {"num_frames": rng.randint(1, 12)}])
    return Sampling(
        **rate,
        max_patches=rng.choice([None, 1, 10, 50]),
        frames_per_group=rng.choice([None, 1, 2, 3]),
        end_seconds=rng.choice([None, rng.uniform(0.1, 7)]),
    )


@pytest.mark.parametrize("seed", range(24))
def test_alone_packed_streamed_and_planned_agree(seed):
    rng = random.Random(seed)
    if seed % 3 == 2:
        encoder = Encoder(
            MoonViT3D(
                small_config(resize="stretch", vector_pooling="attention", max_frame_patches=36, max_image_patches=36)
            )
        )
    else:
        encoder = Encoder.from_pretrained(CHECKPOINTS / ("kimi-k25-tiny", "kimi-k3-tiny")[seed % 3], device="cpu")
    inputs, sampling = [random_input(rng) for _ in range(4)], random_sampling(rng)
    together = encoder.encode(inputs, sampling)
    for media, packed in zip(inputs, together, strict=True):
        alone, streamed = encoder.encode(media, sampling), list(encoder.stream(media, sampling))
        for field in ("tokens", "vectors"):
            assert relative_error(getattr(packed, field), getattr(alone, field)) < 1e-5
            assert (
                relative_error(torch.cat([getattr(group, field) for group in streamed]), getattr(alone, field)) < 1e-5
            )
        assert [group.end_seconds.item() for group in streamed] == alone.end_seconds.tolist()
        planned = plan(media, encoder.config, sampling)
        assert (planned.tokens, planned.groups, planned.frames) == (
            len(alone.tokens),
            len(streamed),
            alone.grid_thw[:, 0].sum(),
        )
        assert planned.output_bytes == alone.tokens.nbytes + alone.vectors.nbytes

    batch = pack(inputs, encoder.config, sampling)
    assert (
        relative_error(encoder.model(batch.pixel_values, batch.grid_thw), torch.cat([e.tokens for e in together]))
        < 1e-5
    )
    assert batch.groups_per_input.tolist() == [len(embedding.vectors) for embedding in together]
    for field in FIELDS[3:]:
        assert torch.equal(getattr(batch, field), torch.cat([getattr(embedding, field) for embedding in together]))


@pytest.mark.parametrize("seed", range(6))
def test_the_order_of_frames_matters_to_k25(tiny, seed):
    frames = noise(2 + seed % 3, 56, 56, seed=seed)
    forward, backward = tiny.encode([Clip(frames, fps=2), Clip(frames[::-1], fps=2)])
    assert relative_error(backward.tokens, forward.tokens) > 1e-2


@pytest.mark.parametrize(
    ("config", "size", "max_patches", "grid"),
    [
        (MoonViT3DConfig(), (720, 1280), 4096, (50, 86)),
        (MoonViT3DConfig(), (1080, 1920), 4096, (48, 86)),
        (MoonViT3DConfig(), (1, 20000), None, (2, 512)),
        (architectures.SIGLIP_BASE, (20, 20), None, (14, 14)),
        (architectures.SIGLIP_BASE, (20, 20), 4000, (14, 14)),
        (architectures.SIGLIP_BASE, (448, 448), 4000, (28, 28)),
        (architectures.SIGLIP_BASE, (720, 1280), 448, (16, 28)),
        (architectures.SIGLIP_BASE, (1, 20000), None, (1, 196)),
    ],
)
def test_grids(config, size, max_patches, grid):
    assert plan(np.zeros((*size, 3), np.uint8), config, Sampling(max_patches=max_patches)).grid_hw == grid


def test_too_large_a_group_is_refused():
    with pytest.raises(MediaError, match="limit of 131,072"):
        plan(Clip(np.zeros((4, 3000, 3000, 3), np.uint8), fps=2), MoonViT3DConfig(), Sampling(max_patches=10**6))


def test_times_and_vectors(tiny):
    video, image = tiny.encode([Clip(noise(9, 30, 30), fps=2), noise(30, 30)])
    assert (video.start_seconds.tolist(), video.end_seconds.tolist()) == ([0, 2, 4], [2, 4, 4.5])
    assert (image.start_seconds.tolist(), image.end_seconds.tolist()) == ([0], [0])
    assert (video.start_seconds.dtype, video.vectors.dtype) == (torch.float64, torch.float32)
    torch.testing.assert_close(video.vectors.norm(dim=1), torch.ones(3))
    torch.testing.assert_close(video.vector, F.normalize(torch.tensor([2, 2, 0.5]) @ video.vectors, dim=0))
    torch.testing.assert_close(image.vector, image.vectors[0])
    assert repr(video) == "Embedding(tokens=(12, 48), vectors=(3, 144), seconds=0..4.5)"


def test_without_tokens(tiny):
    assert tiny.encode(SAMPLE, tokens=False).tokens is None
    assert torch.equal(tiny.encode(SAMPLE, tokens=False).vectors, tiny.encode(SAMPLE).vectors)
    assert tiny.encode([]) == []


@pytest.mark.parametrize(
    "options",
    [
        {"fps": 0},
        {"fps": float("nan")},
        {"fps": "2"},
        {"fps": 2, "num_frames": 3},
        {"num_frames": 2.5},
        {"max_patches": True},
        {"frames_per_group": 5},
        {"start_seconds": -1},
        {"end_seconds": 1, "start_seconds": 2},
    ],
    ids=str,
)
def test_nonsense_sampling(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Sampling(**options)


def test_an_image_model_takes_video_frame_by_frame():
    with pytest.raises(ValueError, match="single frames"):
        plan(SAMPLE, architectures.KIMI_VL, Sampling(frames_per_group=4))


def test_a_model_without_a_text_side_says_so(tiny):
    with pytest.raises(ValueError, match="no text encoder"):
        tiny.encode_text(["a cat"])


def test_a_template_without_a_place_for_the_text_is_refused(tiny):
    with pytest.raises(ValueError, match="template must hold"):
        tiny.encode_text(["a cat", "a dog"], template="a photo")


def test_a_home_folder_in_an_output_path(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny.encode(noise(28, 28)).save("~/a.safetensors")
    assert len(Embedding.load("~/a.safetensors").vectors) == 1
    assert (tmp_path / "a.safetensors").exists()


def test_an_iterable_has_no_length(tiny):
    for call in (lambda clip: plan(clip, tiny.config), lambda clip: tiny.encode(clip, Sampling(num_frames=2))):
        with pytest.raises(MediaError, match="needs its length"):
            call(Clip(iter(noise(5, 28, 28)), fps=2))
    assert tiny.encode(Clip(iter(noise(9, 28, 28)), fps=2), progress=True).grid_thw[:, 0].tolist() == [4, 4, 1]


def test_tokens_that_cannot_fit_are_refused_beforehand(tiny, monkeypatch):
    monkeypatch.setattr("moonvit3d._utils.memory.available_bytes", lambda: 1000)
    with pytest.raises(ValueError, match="tokens=False"):
        tiny.encode(SAMPLE)
    assert len(tiny.encode(SAMPLE, tokens=False).vectors) == 3


def test_pack_in_a_data_loaders_workers(tiny):
    loader = torch.utils.data.DataLoader([SAMPLE] * 2, 2, num_workers=1, collate_fn=partial(pack, config=tiny.config))
    (batch,) = loader
    assert batch.groups_per_input.tolist() == [3, 3]


def test_the_model_works_without_av_triton_or_any_extra():
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["av", "decord", "transformers", "pyarrow", "triton", "matplotlib", "distributed"]))
import numpy, moonvit3d
clip = moonvit3d.Clip(numpy.zeros((2, 28, 28, 3), "uint8"), 2)
print(moonvit3d.Encoder.from_pretrained({str(K25)!r}, device="cpu").encode(clip))
"""
    assert "tokens=(1, 48)" in run_python("-c", code).stdout


@pytest.mark.parametrize("tokens", [True, False])
def test_an_embedding_is_saved_whole(tmp_path, tiny, tokens):
    embedding = tiny.encode(SAMPLE, Sampling(fps=np.float32(1.5), max_patches=np.int64(9)), tokens=tokens)
    embedding.save(tmp_path / "e.safetensors")
    loaded = Embedding.load(tmp_path / "e.safetensors")
    assert (loaded.model, loaded.sampling) == (tiny.model.identity, Sampling(fps=1.5, max_patches=9))
    for field in FIELDS:
        assert getattr(loaded, field) is getattr(embedding, field) is None or torch.equal(
            getattr(loaded, field), getattr(embedding, field)
        )


def test_files_that_are_no_embedding(tmp_path, tiny):
    tiny.encode(SAMPLE).save(tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-5])
    save_file(load_file(tmp_path / "whole"), tmp_path / "foreign")
    save_file(
        load_file(tmp_path / "whole"), tmp_path / "newer", {"format": "moonvit3d.embedding", "format_version": "3"}
    )
    for name, message in {
        "cut": "truncated",
        "foreign": "not an embedding",
        "newer": "Upgrade",
        "absent": "no such",
    }.items():
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            Embedding.load(tmp_path / name)
