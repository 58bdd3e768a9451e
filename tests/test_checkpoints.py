"""Loading from folders, strictly, and saving."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from helpers import (
    CHECKPOINTS,
    K25,
    copy_checkpoint,
    edit_json,
    noise,
    random_patches,
    relative_error,
    small_config,
    tiny_kimi,
)
from moonvit3d import CheckpointError, Clip, Encoder, MoonViT3D, pack, plan
from moonvit3d.preprocess import cost

TOWER_SHARD, PROJECTOR_SHARD = "model-00003-of-000003.safetensors", "model-00002-of-000003.safetensors"
INDEX = "model.safetensors.index.json"
WO = "vision_tower.encoder.blocks.1.wo.weight"


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def test_the_families_differ_by_config():
    k25, k3, vl = (MoonViT3D.from_pretrained(CHECKPOINTS / f"kimi-{name}-tiny").config for name in ("k25", "k3", "vl"))
    assert (k25.head_size, k25.fps, k25.frames_per_group, k25.max_frame_patches) == (72, 2, 4, 24)
    assert (k3.head_size, k3.fps, k3.bias, k3.position_interpolation) == (128, 8, False, "bilinear")
    assert (vl.frames_per_group, vl.max_frame_patches, vl.max_image_patches) == (1, 64, 64)


@pytest.mark.parametrize("prefixes", [True, False])
@pytest.mark.parametrize("file_names", [["weights.safetensors"], ["vit.safetensors", "mm projector.safetensors"]])
@pytest.mark.parametrize("whole_config", [True, False])
def test_third_party_extracts(tmp_path, tiny, prefixes, file_names, whole_config):
    tower, projector = load_file(K25 / TOWER_SHARD), load_file(K25 / PROJECTOR_SHARD)
    projector = {name.replace("proj.0", "linear_1").replace("proj.2", "linear_2"): t for name, t in projector.items()}
    for file_name, tensors in zip(
        file_names, [tower, projector] if file_names[1:] else [tower | projector], strict=True
    ):
        save_file(
            {name if prefixes else name.partition(".")[2]: t for name, t in tensors.items()}, tmp_path / file_name
        )
    config = json.loads((K25 / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config if whole_config else config["vision_config"]))
    model = MoonViT3D.from_pretrained(tmp_path, device="cpu")
    assert same_weights(model, tiny.model)
    assert (model.config.frames_per_group, model.config.max_frame_patches) == (4, 4096)


def test_an_extract_without_its_projector_says_so(tmp_path):
    for name in ("config.json", TOWER_SHARD):
        shutil.copy(K25 / name, tmp_path)
    with pytest.warns(UserWarning, match="no projector"):
        assert Encoder.from_pretrained(tmp_path).encode(noise(28, 28)).tokens.shape == (1, 4 * 144)


def test_moonvit_so400m_layout(tmp_path):
    source = CHECKPOINTS / "kimi-vl-tiny"
    (tmp_path / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text())["vision_config"]))
    shutil.copy(source / "preprocessor_config.json", tmp_path)
    tower = {name.removeprefix("vision_tower."): tensor for name, tensor in load_file(source / TOWER_SHARD).items()}
    save_file(tower, tmp_path / "model.safetensors")
    expected = load_file(CHECKPOINTS / "kimi-vl-tiny.expected.safetensors")
    encoder = Encoder.from_pretrained(tmp_path, device="cpu")
    tokens = encoder.encode(expected["image_shrunk.frames"][0]).tokens
    assert relative_error(tokens, expected["image_shrunk.pooled"].flatten(1)) < 1e-5
    assert encoder.encode(Clip(noise(3, 28, 28), fps=2)).grid_thw[:, 0].tolist() == [1, 1, 1]


def test_an_extract_whose_config_is_vision_config_json(tmp_path):
    folder = copy_checkpoint(tmp_path, "kimi-k3-tiny")
    expected = MoonViT3D.from_pretrained(folder).identity.fingerprint
    (folder / "vision_config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text())["vision_config"])
    )
    (folder / "config.json").unlink()
    assert MoonViT3D.from_pretrained(folder).identity.fingerprint == expected


@pytest.mark.parametrize("whole_config", [True, False])
@pytest.mark.parametrize(
    ("size", "shrunk", "final"), [((100, 61),) * 2 + ((112, 84),), ((280, 150), (158, 84), (168, 84))]
)
def test_locate_anything(tmp_path, whole_config, size, shrunk, final):
    source, nn = CHECKPOINTS / "kimi-vl-tiny", torch.nn
    config = json.loads((source / "config.json").read_text()) | {"model_type": "locateanything"}
    (tmp_path / "config.json").write_text(json.dumps(config if whole_config else config["vision_config"]))
    shutil.copy(source / "preprocessor_config.json", tmp_path)
    mlp1 = nn.Sequential(nn.LayerNorm(288), nn.Linear(288, 32), nn.GELU(), nn.Linear(32, 32))
    for parameter in mlp1.parameters():
        nn.init.normal_(parameter, std=0.2)
    tower = {name.replace("vision_tower", "vision_model"): t for name, t in load_file(source / TOWER_SHARD).items()}
    others = {"language_model.lm_head.weight": torch.ones(1)}
    save_file(tower | mlp1.state_dict(prefix="mlp1.") | others, tmp_path / "model.safetensors")

    image, kimi_vl = Image.fromarray(noise(*size[::-1])), MoonViT3D.from_pretrained(source, device="cpu")
    resized = torch.tensor(np.array(image.resize(shrunk).resize(final))).permute(2, 0, 1) / 127.5 - 1
    patches = F.unfold(resized, 14, stride=14).T.reshape(-1, 3, 14, 14)
    expected = mlp1(kimi_vl.tower(patches, torch.tensor([(1, final[1] // 14, final[0] // 14)])).flatten(1))
    encoder = Encoder.from_pretrained(tmp_path, device="cpu")
    assert relative_error(encoder.encode(image).tokens, expected) < 1e-5
    assert relative_error(pack([Clip([np.array(image)], fps=2)], encoder.config).pixel_values, patches) < 1e-6
    assert cost.projector_flops(encoder.config, 2, 2) == 2 * (288 * 32 + 32 * 32)
    encoder.save_pretrained(tmp_path / "saved")
    assert Encoder.from_pretrained(tmp_path / "saved").config == encoder.config


@pytest.mark.parametrize("original_format", [True, False])
def test_a_kimi_saved_by_transformers(tmp_path, original_format):
    original, inputs = tiny_kimi(), random_patches([(3, 4, 6)])
    original.save_pretrained(tmp_path, save_original_format=original_format)
    expected = original.model.get_image_features(*inputs).pooler_output[0]
    assert relative_error(MoonViT3D.from_pretrained(tmp_path, device="cpu")(*inputs), expected) < 1e-5


def test_idefics3_is_smolvlm(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"image_size": 64, "patch_size": 16},
        text_config=sizes | {"vocab_size": 9},
        pad_token_id=0,
    )
    original, image = transformers.Idefics3ForConditionalGeneration(config).eval(), noise(64, 64)
    original.save_pretrained(tmp_path)
    features = original.model.vision_model(torch.tensor(image).permute(2, 0, 1)[None] / 127.5 - 1).last_hidden_state
    tokens = Encoder.from_pretrained(tmp_path, device="cpu").encode(image).tokens
    assert relative_error(tokens, original.model.connector(features)[0]) < 1e-5


def test_a_config_saved_on_windows(tmp_path, tiny):
    folder = copy_checkpoint(tmp_path)
    (folder / "config.json").write_text((K25 / "config.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert MoonViT3D.from_pretrained(folder).config == tiny.config


def only_pickle(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"never opened")


def only_gguf(*kept):
    def damage(folder):
        for path in folder.iterdir():
            if path.name not in kept:
                path.unlink()
        (folder / "mmproj-F16.gguf").write_bytes(b"GGUF")

    return damage


def saved_by_mlx(folder):
    save_file(load_file(K25 / TOWER_SHARD), folder / TOWER_SHARD, {"format": "mlx"})


def channels_last(tensors):
    name = "vision_tower.patch_embed.proj.weight"
    tensors[name] = tensors[name].permute(0, 2, 3, 1).contiguous()


def test_a_gguf_file_is_refused_by_name(tmp_path):
    (tmp_path / "mmproj.gguf").write_bytes(b"GGUF")
    with pytest.raises(CheckpointError, match=r"GGUF conversion.*moonshotai/Kimi-K2.5"):
        Encoder.from_pretrained(tmp_path / "mmproj.gguf")


def no_projector_in_the_index(index):
    index["weight_map"] = {name: shard for name, shard in index["weight_map"].items() if "projector" not in name}


def shard_at(name):
    return lambda folder: edit_json(folder / INDEX, lambda index: index["weight_map"].update({WO: name}))


def vision_config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda config: config["vision_config"].update(changes))


def tower_tensors(change):
    return lambda folder: edit_tensors(folder / TOWER_SHARD, change)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (tower_tensors(lambda t: t.pop(WO)), f"missing.*{WO}"),
        (
            tower_tensors(lambda t: t.pop("vision_tower.encoder.blocks.0.mlp.fc0.bias")),
            "missing.*blocks.0.mlp.fc0.bias",
        ),
        (tower_tensors(lambda t: t.update({"vision_tower.gate": torch.ones(1)})), "unexpected.*vision_tower.gate"),
        (tower_tensors(lambda t: t.update({WO: torch.ones(3, 3)})), rf"{WO} has shape \(3, 3\).*\(144, 144\)"),
        (tower_tensors(lambda t: t.update({WO: t[WO].to(torch.int8)})), "quantized"),
        (lambda f: (f / TOWER_SHARD).write_bytes((K25 / TOWER_SHARD).read_bytes()[:-9]), f"{TOWER_SHARD}.*truncated"),
        (lambda f: (f / PROJECTOR_SHARD).unlink(), f"has no {PROJECTOR_SHARD}"),
        (lambda f: edit_json(f / INDEX, no_projector_in_the_index), "missing.*mm_projector"),
        (shard_at("../outside.safetensors"), "outside its own folder"),
        (shard_at(str(K25 / TOWER_SHARD)), "outside its own folder"),
        (only_pickle, "only pickle"),
        (only_gguf(), "GGUF conversion"),
        (only_gguf("config.json"), "GGUF conversion"),
        (saved_by_mlx, "MLX conversion"),
        (tower_tensors(channels_last), "MLX conversion"),
        (lambda f: edit_json(f / "config.json", lambda c: c.update(quantization={"group_size": 64})), "MLX conversion"),
        (lambda f: (f / "config.json").write_text('{"model_type": "bert"}'), "'bert' is unknown"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (vision_config(vt_num_hidden_layers=1), "unexpected.*blocks.1"),
        (vision_config(vt_hidden_size="wide"), "hidden_size"),
        (vision_config(merge_type="learned"), "merge_type is 'learned'"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_bad_checkpoints(tmp_path, damage, message):
    folder = copy_checkpoint(tmp_path)
    damage(folder)
    with pytest.raises(CheckpointError, match=message) as caught:
        Encoder.from_pretrained(folder)
    assert str(folder) in str(caught.value)


@pytest.mark.parametrize(
    "options", [{"backend": "cuda"}, {"dtype": "int8"}, {"device": "tpu9"}, {"decoder": "opencv"}, {"quantize": "int4"}]
)
def test_nonsense_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Encoder.from_pretrained(K25, **options)


def test_plan_needs_no_weights(tmp_path):
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(K25 / name, tmp_path)
    assert plan(noise(61, 100), tmp_path).tokens == 12


@pytest.mark.parametrize("family", ["kimi-k25-tiny", "kimi-k3-tiny", "kimi-vl-tiny"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_saving_loads_back_bit_for_bit(tmp_path, family, dtype):
    encoder, clip = Encoder.from_pretrained(CHECKPOINTS / family, dtype=dtype), Clip(noise(5, 40, 60), fps=2)
    encoder.save_pretrained(tmp_path / "saved")
    loaded = Encoder.from_pretrained(tmp_path / "saved", dtype=dtype)
    assert loaded.config == encoder.config
    assert same_weights(loaded.model, encoder.model)
    assert loaded.model.identity.fingerprint == encoder.model.identity.fingerprint
    assert torch.equal(loaded.encode(clip).tokens, encoder.encode(clip).tokens)


def test_saving_keeps_the_text_encoder(tmp_path, siglip):
    siglip.save_pretrained(tmp_path)
    Encoder.from_pretrained(tmp_path, device="cpu").save_pretrained(tmp_path)  # over the files that it is reading
    loaded = Encoder.from_pretrained(tmp_path, device="cpu")
    assert same_weights(loaded.model, siglip.model)
    assert relative_error(loaded.encode_text("a cat"), siglip.encode_text("a cat")) < 1e-6


def test_saving_never_overwrites_another_model(tmp_path, tiny):
    folder = copy_checkpoint(tmp_path)
    with pytest.raises(CheckpointError, match="holds another model"):
        tiny.save_pretrained(folder)
    assert (folder / "config.json").read_bytes() == (K25 / "config.json").read_bytes()


@pytest.mark.parametrize("theirs", ["model.safetensors", "video_lm.json"])
def test_saving_never_overwrites_bare_weights_or_half_of_a_vlm(tmp_path, tiny, theirs):
    (tmp_path / theirs).write_text("{}")
    with pytest.raises(CheckpointError, match="holds another model"):
        tiny.save_pretrained(tmp_path)


def test_a_failed_save_leaves_what_was_there(tmp_path, tiny, monkeypatch):
    tiny.save_pretrained(tmp_path / "old")

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("moonvit3d._utils.tensor_files.save_file", full_disk)
    for name in ("old", "new"):
        with pytest.raises(OSError, match="No space"):
            MoonViT3D(small_config()).save_pretrained(tmp_path / name)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["config.json", "model.safetensors", "old"]
    assert same_weights(MoonViT3D.from_pretrained(tmp_path / "old", device="cpu"), tiny.model)


def test_a_newer_format_is_refused(tmp_path, tiny):
    tiny.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(format_version=99))
    with pytest.raises(CheckpointError, match=r"version 99.*Upgrade"):
        Encoder.from_pretrained(tmp_path)
