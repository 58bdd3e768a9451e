"""Exported graphs against the packed model, under ONNX Runtime."""

import json
import os
import re

import pytest
import timm
import torch
from PIL import Image

import moonvit3d.timm_models  # noqa: F401
from helpers import CHECKPOINTS, K25, ROOT, copy_checkpoint, noise, relative_error, run_cli, small_config
from moonvit3d import Clip, Encoder, MoonViT3D, Sampling, export
from moonvit3d._utils import checks
from moonvit3d.architectures import ARCHITECTURES
from moonvit3d.config import TIME_GAIN
from moonvit3d.export import describe_preprocessing, export_onnx, export_program
from moonvit3d.model.dense import DenseMoonViT3D

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
onnxruntime = pytest.importorskip("onnxruntime")

# Groups, frames, and merge windows down and across. They shrink and enlarge the position table, down to one row.
SHAPES = [(1, 1, 1, 1), (1, 1, 3, 5), (2, 4, 2, 3), (3, 2, 1, 9), (1, 3, 7, 2)]


def runner(path):
    session = onnxruntime.InferenceSession(path)
    return lambda x: [torch.tensor(y) for y in session.run(None, {session.get_inputs()[0].name: x.numpy()})]


def inflated(**changes):
    """SigLIP's traits at a small size, with a time table that has been trained."""
    traits = {"time_embedding": "learned", "rope_theta": None, "resize": "stretch", "num_hidden_layers": 1}
    model = MoonViT3D(small_config(position_table_size=(3, 3), **traits, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        model.tower.positions.time_weight.div_(TIME_GAIN)
    return model


def assert_matches_encode(run, model, shapes=SHAPES, **method):
    config, encoder = model.config, Encoder(model)
    for groups, frames, *windows in shapes:
        frames = min(frames, config.frames_per_group)
        rows, columns = (count * config.merge_size for count in windows)
        video = noise(groups * frames, rows * config.patch_size, columns * config.patch_size)
        sampling = Sampling(frames_per_group=frames, max_patches=rows * columns, **method)
        expected = encoder.encode(Clip(video, 2), sampling)
        assert expected.grid_thw.tolist() == [[frames, rows, columns]] * groups

        tokens, vectors = run(torch.tensor(video).movedim(-1, 1).unflatten(0, (groups, frames)) / 127.5 - 1)
        assert relative_error(tokens, expected.tokens.unflatten(0, (groups, -1))) < 1e-4
        assert relative_error(vectors, expected.vectors) < 1e-4


def test_the_command_and_the_manuals_example(tmp_path, capsys, monkeypatch, tiny):
    path = tmp_path / "tower.onnx"
    status, out, err = run_cli(capsys, "export", K25, "-o", path)
    assert (status, err, list(tmp_path.iterdir())) == (0, f"Loading {K25}\n", [path])
    assert_matches_encode(runner(path), tiny.model)

    session = onnxruntime.InferenceSession(path)
    assert {value.name: value.shape for value in session.get_inputs() + session.get_outputs()} == {
        "pixel_values": ["groups", "frames", 3, "height", "width"],
        "tokens": ["groups", "tokens_per_group", tiny.config.token_size],
        "vectors": ["groups", 144],
    }
    about = session.get_modelmeta()
    assert about.description == describe_preprocessing(tiny.config)
    assert about.description in out
    assert json.loads(about.custom_metadata_map["model"])["fingerprint"] == tiny.model.identity.fingerprint
    assert not any(local.encode() in path.read_bytes() for local in ("dense.py", str(K25.parent)))

    monkeypatch.chdir(tmp_path)
    Image.fromarray(noise(50, 100)).save("photo.jpg")
    example = {}
    exec(
        re.search(r"```python\n(import os.*?)```", (ROOT / "docs" / "integrations.md").read_text(), re.DOTALL)[1],
        example,
    )
    assert relative_error(torch.tensor(example["tokens"][0]), tiny.encode("photo.jpg").tokens) < 1e-4


@pytest.mark.parametrize("family", ["kimi-k3-tiny", "kimi-vl-tiny", "siglip"])
def test_the_other_families(tmp_path, family):
    if family == "siglip":
        model = inflated(merge_size=1, projector="none", vector_pooling="attention")
    else:
        model = MoonViT3D.from_pretrained(CHECKPOINTS / family, device="cpu")
        del model.tower.blocks[1:]  # exporting takes seconds a block
    was_training = model.training
    (path,) = export_onnx(model, tmp_path / "new folder" / "tower.onnx")
    assert model.training == was_training
    assert_matches_encode(runner(path), model)


def test_a_model_that_was_trained_for_retrieval(tmp_path):
    model = inflated(merge_size=1, vector_pooling="attention", vector_head_size=8, frames_apart=True)
    assert_matches_encode(runner(*export_onnx(model, tmp_path / "tower.onnx")), model)
    for joint in (True, False):  # Kimi's traits, without a second export
        model = MoonViT3D(small_config(vector_head_size=8, frames_apart=not joint))
        assert_matches_encode(DenseMoonViT3D(model), model)


@pytest.mark.parametrize("frames_apart", [None, True, False])
def test_the_graph_attends_as_encode_does(frames_apart):
    untrained = inflated(merge_size=1, vector_pooling="attention", frames_apart=True)
    dense = DenseMoonViT3D(untrained, frames_apart)
    assert dense.frames_apart == (frames_apart is not False)
    assert_matches_encode(dense, untrained, frames_apart=frames_apart)


def test_a_large_model_replaces_both_of_its_files_or_neither(tmp_path, monkeypatch):
    model, path = inflated(merge_size=4, projector="linear", patch_size=4), tmp_path / "tower.onnx"  # as SmolVLM
    program = export_program(model)
    assert_matches_encode(program.module(), model, [shape for shape in SHAPES if min(shape[2:]) > 1])
    converted = torch.onnx.export(program, verbose=False)
    monkeypatch.setattr(export, "export_program", lambda model, **_: program)
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: converted)  # both are slow, and are tested above
    monkeypatch.setattr(export, "_SINGLE_FILE_BYTES", 0)
    files = [path, tmp_path / "tower.onnx.data"]
    for file in files:
        file.write_text("earlier")

    def fill_the_disk(destination, **_):
        destination.write_text("half")
        raise OSError("No space left")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(converted, "save", fill_the_disk)
        export_onnx(model, path)
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == ["earlier"] * 2

    assert export_onnx(model, path) == files == sorted(tmp_path.iterdir())
    assert_matches_encode(runner(path), model)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "float64"}])
def test_other_precisions_are_refused(options):
    with pytest.raises(ValueError, match="float32"):
        export_program(MoonViT3D.from_pretrained(K25, device="cpu", **options))


def test_the_output_and_the_extra_are_checked_before_loading(tmp_path, capsys, monkeypatch):
    model = copy_checkpoint(tmp_path)
    for output, message in ((tmp_path, "folder"), (model / "config.json", "overwrite")):
        status, _, err = run_cli(capsys, "export", model, "-o", output)
        assert (status, message in err, "Loading" in err) == (1, True, False)
    monkeypatch.setattr(checks, "find_spec", lambda name: None)
    assert run_cli(capsys, "export", model, "-o", tmp_path / "out")[2].endswith("pip install 'moonvit3d[onnx]'\n")


def test_the_instructions_follow_the_config():
    k25, so400m = (describe_preprocessing(ARCHITECTURES[name]) for name in ("k2.5", "siglip-so400m"))
    assert all(words in k25 for words in ("4,096 patches", "black to multiples of 28", "up to 4"))
    assert all(words in so400m for words in ("729 patches", "multiples of 14", "6 pixels longer"))


def backbone(**options):
    overlay = {"file": K25}
    return timm.create_model("moonvit3d_so400m", pretrained=True, pretrained_cfg_overlay=overlay, **options).eval()


@torch.no_grad()
def test_a_timm_classifier_exports_to_onnx(tmp_path):
    model, dynamic = backbone(num_classes=5), {0: "batch", 2: "height", 3: "width"}
    torch.onnx.export(model, (torch.randn(2, 3, 42, 70),), tmp_path / "timm.onnx", dynamic_shapes=(dynamic,))
    run = runner(tmp_path / "timm.onnx")
    for x in (torch.randn(1, 3, 14, 30), torch.randn(3, 3, 101, 56)):
        assert relative_error(run(x)[0], model(x)) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize("options", [{"global_pool": ""}, {"features_only": True, "out_indices": [0]}], ids=str)
def test_timm_clips_and_feature_maps_export(options):
    model, dynamic = backbone(**options), dict.fromkeys((0, 3, 4), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(model, (torch.randn(2, 3, 9, 42, 70),), dynamic_shapes=(dynamic,)).module()
    x = torch.randn(3, 3, 9, 60, 28)  # two whole groups and a single frame
    for actual, expected in zip(exported(x), model(x), strict=True):
        assert relative_error(actual, expected) < 1e-5
