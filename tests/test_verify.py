"""`moonvit3d verify` passes on what is right, and fails on what is wrong, naming the place."""

import json
import shutil
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers import CHECKPOINTS, K25, KERNEL_DEVICE, MEDIA, needs_triton, run_cli, tiny_kimi, tiny_siglip
from moonvit3d import architectures, verification
from moonvit3d.checkpoints.families import moonshot
from moonvit3d.model.backends import cpu, primitives
from moonvit3d.model.backends.triton import TritonBackend
from moonvit3d.preprocess import sizes

CPU_KERNELS = "cpu back end, float32, on cpu"


@pytest.fixture(autouse=True)
def small_inputs(monkeypatch):
    texture = verification._texture
    monkeypatch.setattr(
        verification, "_texture", lambda frames, width, height: texture(frames, width // 2, height // 2)
    )


def verify(capsys, *arguments):
    """The exit status, the comparison with transformers, and all results by name."""
    status, out, err = run_cli(capsys, "verify", *arguments, "--json", "--device", "cpu", "--max-patches", 16)
    assert out, err
    report = json.loads(out)
    assert report["passed"] == (status == 0)
    assert report["versions"]["torch"] == torch.__version__
    assert report["hardware"]["cpu_kernels"]
    return status, report["results"][0], {each["name"]: each for each in report["results"]}


def change_the_config(monkeypatch, **changes):
    monkeypatch.setattr(moonshot, "replace", lambda *base, **settings: replace(*base, **settings | changes))


def k25_extract(folder):
    vision = json.loads((K25 / "config.json").read_text())["vision_config"]
    (folder / "vision_config.json").write_text(json.dumps(vision))
    tensors = {name.partition(".")[2]: t for path in K25.glob("*.safetensors") for name, t in load_file(path).items()}
    save_file({name.replace("proj.0", "linear_1"): t for name, t in tensors.items()}, folder / "vit.safetensors")


def k25_tower(folder):
    for name in ("config.json", "model-00003-of-000003.safetensors"):
        shutil.copy(K25 / name, folder)


def smolvlm(folder):
    layers = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision, text = layers | {"image_size": 64, "patch_size": 16}, layers | {"vocab_size": 9}
    config = transformers.SmolVLMConfig(vision_config=vision, text_config=text, pad_token_id=0)
    transformers.SmolVLMForConditionalGeneration(config).save_pretrained(folder)


@pytest.mark.filterwarnings("ignore:.*no projector")
@pytest.mark.parametrize(
    "save",
    [
        lambda folder: shutil.copytree(K25, folder, dirs_exist_ok=True),
        k25_extract,
        k25_tower,
        lambda folder: tiny_kimi().save_pretrained(folder),
        lambda folder: tiny_kimi().save_pretrained(folder, save_original_format=False),
        tiny_siglip,
        lambda folder: tiny_siglip(folder / "whole")[0].vision_model.save_pretrained(folder),
        smolvlm,
    ],
)
def test_it_agrees_with_transformers(tmp_path, capsys, save):
    save(tmp_path)
    status, original, results = verify(capsys, tmp_path)
    assert status == 0, [each["failure"] for each in results.values()]
    assert {check["kind"] for check in original["checks"]} == {"pixels", "eps", "blocks", "heads", "tokens"}
    assert 'backend="auto"' in results[CPU_KERNELS]["picked_by"]


@pytest.mark.parametrize("name", ["alpha.png", "resolution_change.mkv"])
def test_a_file_of_ones_own(capsys, name):
    assert verify(capsys, K25, MEDIA / name)[0] == 0


def test_the_clip_ends_in_a_short_group():
    batch = verification._pack(verification._make_inputs(architectures.K25, None), architectures.K25, 16)
    assert batch.grid_thw[:, 0].tolist() == [1, 4, 2]


@pytest.mark.parametrize("family", ["kimi-k3-tiny", "kimi-vl-tiny"])
def test_it_says_that_transformers_lacks_the_model(capsys, family):
    status, out, _ = run_cli(capsys, "verify", CHECKPOINTS / family, "--max-patches", 16)
    assert status == 0, out
    assert "skipped, because transformers has no class" in out
    assert f"{CPU_KERNELS}: passed" in out


def test_it_says_when_the_cpu_kernels_are_not_compiled(capsys, monkeypatch):
    monkeypatch.setattr(primitives.library, "available", list)
    monkeypatch.setattr(primitives.library, "chosen", lambda: None)
    monkeypatch.setattr(verification, "verify", lambda *_, **__: [])
    assert "CPU kernels: not compiled" in run_cli(capsys, "verify", K25)[1]


def test_an_extract_comes_before_the_architecture_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k2.5").mkdir()
    k25_extract(tmp_path / "k2.5")
    assert not architectures.is_architecture("k2.5") and architectures.is_architecture("k3")


def test_it_says_that_transformers_is_not_installed(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, original, _ = verify(capsys, K25)
    assert status == 0
    assert "not installed" in original["skipped"]


@pytest.mark.parametrize(
    ("changes", "where"),
    [
        ({"norm_eps": 1e-6}, "eps of tower.blocks.0.norm0"),
        ({"projector_eps": 1e-6}, "eps of projector.pre_norm"),
        ({"resample": "bilinear"}, "preprocessing"),
        ({"resample": "lanczos"}, "preprocessing"),
        ({"max_frame_patches": 64}, "preprocessing"),
        ({"position_interpolation": "bilinear"}, "patch embedding"),
        ({"rope_theta": 1000.0}, "block 0"),
    ],
)
def test_it_fails_on_a_wrong_setting(capsys, monkeypatch, changes, where):
    change_the_config(monkeypatch, **changes)
    status, original, _ = verify(capsys, K25)
    assert (status, original["failure"]) == (1, f"first difference: {where}")


def test_it_fails_on_a_resize_that_is_one_pixel_off(capsys, monkeypatch):
    monkeypatch.setattr(sizes, "int", lambda pixels: int(pixels) - 1, raising=False)
    assert verify(capsys, K25)[1]["failure"] == "first difference: preprocessing"


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_it_names_the_block_where_a_kernel_breaks(tiny, capsys, monkeypatch, value):
    run_block, second = cpu.CpuBackend.run_block, tiny.model.tower.blocks[1].norm0.weight

    def broken(self, block, x, sequences):
        output = run_block(self, block, x, sequences)
        if torch.equal(block.norm0.weight.float(), second):
            output[-1, -1] = value
        return output

    monkeypatch.setattr(cpu.CpuBackend, "run_block", broken)
    status, original, results = verify(capsys, K25)
    assert (status, original["failure"], results[CPU_KERNELS]["failure"]) == (1, None, "first difference: block 1")


@pytest.mark.parametrize("norm", ["norm0", "norm1"])
def test_it_fails_on_a_kernel_with_the_wrong_eps(capsys, monkeypatch, norm):
    """K3's eps is 2^-23, so doubling it moves the tokens by less than rounding does."""
    fused = cpu.CpuBackend._fused_block

    def wrong(self, block, x, sequences):
        with monkeypatch.context() as patch:
            patch.setattr(getattr(block, norm), "eps", 2**-22)
            return fused(self, block, x, sequences)

    monkeypatch.setattr(cpu.CpuBackend, "_fused_block", wrong)
    status, _, results = verify(capsys, CHECKPOINTS / "kimi-k3-tiny")
    assert (status, results[CPU_KERNELS]["failure"]) == (1, f"first difference: eps of {norm} in block 0")


def test_a_back_end_that_raises_loses_no_other(capsys, monkeypatch):
    monkeypatch.setattr(cpu.CpuBackend, "run_block", lambda *_: 1 / 0)
    status, _, results = verify(capsys, K25)
    assert (status, results["torch back end, float32, on cpu"]["failure"]) == (1, None)
    assert results[CPU_KERNELS]["failure"].startswith("ZeroDivisionError")


@pytest.mark.gpu
@needs_triton
def test_gradients_through_the_triton_kernels(monkeypatch):
    if KERNEL_DEVICE == "cpu":  # the interpreter stands in for a GPU
        setting = verification._Setting(torch.device("cpu"), "float16", TritonBackend)
        monkeypatch.setattr(verification, "_settings", lambda *_: [setting])

    def failures():
        results = verification.verify(CHECKPOINTS / "kimi-vl-tiny", device=KERNEL_DEVICE, max_patches=4)
        return {result.failure for result in results}

    assert failures() == {None}
    rope = TritonBackend.rope
    monkeypatch.setattr(
        TritonBackend, "rope", lambda self, qkv, by: rope(self, qkv, by).detach() + (qkv - qkv.detach())
    )
    assert failures() == {None, "first difference: gradient of block 0"}
