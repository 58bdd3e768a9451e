"""The whole model in half precision on the kernels: on a GPU if there is one, else under Triton's interpreter."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

from helpers import (
    CHECKPOINTS,
    K25,
    KERNEL_DEVICE,
    needs_triton,
    random_patches,
    relative_error,
    run_cli,
    tiny_kimi,
    training_command,
)
from moonvit3d import Clip, Encoder, MoonViT3D, Sampling
from moonvit3d.vlm import swap_vision_tower

pytestmark = [pytest.mark.gpu, needs_triton, pytest.mark.filterwarnings("error:The .* back end")]

ON_GPU = KERNEL_DEVICE == "cuda"
BACKEND = "auto" if ON_GPU else "triton"  # a failed self-check warns, which is an error here
HALF = torch.bfloat16 if ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
TOLERANCE = 4 * torch.finfo(HALF).eps


def load(source):
    return Encoder.from_pretrained(source, device=KERNEL_DEVICE, dtype=HALF, backend=BACKEND)


@pytest.mark.parametrize("family", ["kimi-k25-tiny", "kimi-k3-tiny"])
def test_moonshot_parity_in_half_precision(family):
    expected, encoder = load_file(CHECKPOINTS / f"{family}.expected.safetensors"), load(CHECKPOINTS / family)
    assert "backend='triton" in repr(encoder)
    clip, image = encoder.encode([Clip(expected["clip_6_frames.frames"], 2), expected["image_padded.frames"][0]])
    assert relative_error(clip.tokens, expected["clip_6_frames.tokens"]) < TOLERANCE
    assert relative_error(image.tokens, expected["image_padded.tokens"]) < TOLERANCE


@pytest.mark.parametrize("frames_apart", [False, True])
def test_either_kind_of_attention(tiny, frames_apart):
    frame = load_file(CHECKPOINTS / "kimi-k25-tiny.expected.safetensors")["clip_6_frames.frames"][0]
    clip, sampling = Clip([frame] * 3, 2), Sampling(frames_apart=frames_apart)
    assert relative_error(load(K25).encode(clip, sampling).vectors, tiny.encode(clip, sampling).vectors) < TOLERANCE


@torch.no_grad()
def test_the_swapped_tower_gives_transformers_logits():
    original = tiny_kimi()
    swapped = swap_vision_tower(copy.deepcopy(original).to(KERNEL_DEVICE, HALF), backend=BACKEND)
    pixels, grid_thw = random_patches([(1, 4, 6), (1, 2, 2)])
    inputs = {"input_ids": torch.tensor([[5, *[90] * 6, 7, 90, 9]]), "pixel_values": pixels, "image_grid_thw": grid_thw}
    logits = swapped(**{name: value.to(KERNEL_DEVICE) for name, value in inputs.items()}).logits
    assert swapped.model.vision_tower.tower.resolve_backend().name.startswith("triton")
    assert relative_error(logits, original(**inputs).logits) < TOLERANCE


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_under_autocast(checkpointing):
    exact = MoonViT3D.from_pretrained(K25, device="cpu", backend="torch").train()
    mixed = MoonViT3D.from_pretrained(K25, device=KERNEL_DEVICE, dtype="float32", backend=BACKEND).train()
    mixed.set_grad_checkpointing(checkpointing)
    inputs = random_patches([(3, 4, 6), (1, 2, 2)])
    expected = exact(*inputs)
    with torch.autocast(KERNEL_DEVICE, HALF):
        tokens = mixed(*inputs)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    tokens.backward(upstream.to(tokens))

    assert tokens.dtype == HALF
    for (name, ours), theirs in zip(mixed.named_parameters(), exact.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < TOLERANCE, name


def test_a_mixed_precision_training_step(tmp_path, capsys):
    def first_step(device, dtype):
        (folder := tmp_path / dtype).mkdir()
        status, _, err = run_cli(
            capsys, *training_command(folder), "--train", "tower", "--steps", 1, "--device", device, "--dtype", dtype
        )
        assert status == 0, err
        return json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[-1])

    mixed, exact = first_step(KERNEL_DEVICE, "bfloat16"), first_step("cpu", "float32")
    assert mixed["gradient_norm"] != exact["gradient_norm"]
    for name in ("loss", "gradient_norm"):
        assert mixed[name] == pytest.approx(exact[name], rel=4 * torch.finfo(torch.bfloat16).eps)
