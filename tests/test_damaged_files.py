"""A stored file with changed bytes gives the right result, or an error that names it."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from helpers import DATA, edit_json, noise, run_cli, tiny_siglip, training_command
from moonvit3d import CheckpointError, Clip, Embedding, Encoder, Sampling
from moonvit3d.vlm import VideoLM

FORMATS = DATA / "formats"
CLIP = Clip(noise(6, 16, 24), fps=1)


def damaged_versions(path, count):
    """Writes one damaged version of the file after another, and then restores it."""
    whole, draw = path.read_bytes(), random.Random(path.name)
    header = 8 + int.from_bytes(whole[:8], "little") if path.suffix == ".safetensors" else len(whole)
    digits = [at for at in range(header) if whole[at : at + 1].isdigit()] or [0]
    for number in range(count):
        data = bytearray(whole)
        match number % 5:
            case 0:
                data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
            case 1:
                data[draw.randrange(header)] ^= 1 << draw.randrange(7)
            case 2:
                data[draw.choice(digits)] = draw.choice(b"0123456789")  # the file still parses
            case 3:
                start = draw.randrange(len(data))
                data[start : start + 16] = draw.randbytes(16)
            case 4:
                del data[draw.randrange(len(data)) :]
        path.write_bytes(data)
        yield number
    path.write_bytes(whole)


def check_each_file(root, read, count):
    expected = read()
    for path in [root] if root.is_file() else sorted(path for path in root.rglob("*") if path.is_file()):
        refusals = 0
        for number in damaged_versions(path, count):
            try:
                assert read() == expected, (path, number)
            except ValueError as error:
                assert path.name in str(error), (path, number, error)
                refusals += 1
        assert refusals, path
    assert read() == expected


def as_lists(tensors):
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in tensors.items()}


def test_an_embedding(tmp_path):
    Encoder.from_pretrained(FORMATS / "model-v1").encode(CLIP, Sampling(fps=1)).save(path := tmp_path / "e.safetensors")
    check_each_file(path, lambda: as_lists(vars(Embedding.load(path))), 400)


def test_a_model_with_its_text_encoder(tmp_path):
    tiny_siglip(tmp_path / "source")
    Encoder.from_pretrained(tmp_path / "source").save_pretrained(folder := tmp_path / "saved")

    def read():
        encoder = Encoder.from_pretrained(folder, device="cpu")
        text = encoder.encode_text("a cat").tolist(), encoder.model.text_encoder_files.scale_and_bias()
        return encoder.config, as_lists(encoder.model.state_dict()), text

    check_each_file(folder, read, 30)


def test_a_vlm(tmp_path):
    VideoLM.from_pretrained(FORMATS / "pair-v1").save_pretrained(tmp_path)

    def read():
        vlm = VideoLM.from_pretrained(tmp_path, device="cpu")
        with pytest.warns(UserWarning, match="untrained"):
            inputs = vlm.prepare([[{"role": "user", "content": [{"type": "video", "video": CLIP}]}]])
        return vlm.language_model(**inputs).logits.tolist()

    check_each_file(tmp_path, read, 15)


def test_a_training_checkpoint(tmp_path, capsys):
    command, run = training_command(tmp_path), tmp_path / "run"
    assert run_cli(capsys, *command, "--steps", 2)[0] == 0

    def read():
        stored = (run / "checkpoint.safetensors").read_bytes()
        status, _, err = run_cli(capsys, *command, "--steps", 3)
        (run / "checkpoint.safetensors").write_bytes(stored)
        if status:
            raise ValueError(err)
        return as_lists(load_file(run / "model.safetensors"))

    check_each_file(run / "checkpoint.safetensors", read, 25)


@pytest.mark.filterwarnings("ignore")
def test_files_without_checksums_load_or_are_refused_by_name(tmp_path, capsys):
    formats = Path(shutil.copytree(FORMATS, tmp_path / "formats"))
    for _ in damaged_versions(path := formats / "embedding-v1.safetensors", 400):
        try:
            Embedding.load(path)
        except ValueError as error:
            assert path.name in str(error)

    for name in ("config.json", "model.safetensors", "video_lm.json"):
        for _ in damaged_versions(formats / "pair-v1" / name, 20):
            try:
                VideoLM.from_pretrained(formats / "pair-v1")
            except CheckpointError as error:
                assert "pair-v1" in str(error)

    (run := tmp_path / "run").mkdir()
    path = Path(shutil.copy(FORMATS / "training-v1.safetensors", run / "checkpoint.safetensors"))
    for _ in damaged_versions(path, 25):
        status, _, err = run_cli(capsys, *training_command(tmp_path), "--steps", 2)
        assert status == 0 or (path.name in err and err.count("error:") == 1), err


@pytest.mark.parametrize("change", [{"files": 3}, {"files": [3]}, {"prompt_format": "other"}, {"prompt_format": []}])
def test_a_vlm_description_of_the_wrong_shape(tmp_path, change):
    folder = Path(shutil.copytree(FORMATS / "pair-v1", tmp_path / "vlm"))
    edit_json(folder / "video_lm.json", lambda values: values.update(change))
    with pytest.raises(CheckpointError, match=r"video_lm\.json: is damaged"):
        VideoLM.from_pretrained(folder)


def test_a_config_may_be_reformatted_and_edited_on_purpose(tmp_path, tiny):
    tiny.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Encoder.from_pretrained(tmp_path).config == tiny.config

    path.write_text(text.replace('"fps": 2.0', '"fps": 5'))
    with pytest.raises(CheckpointError, match=r'remove "checksums" from config\.json'):
        Encoder.from_pretrained(tmp_path)
    edit_json(path, lambda values: values.pop("checksums"))
    assert Encoder.from_pretrained(tmp_path).config.fps == 5


def test_a_damaged_training_cache_is_made_again(tmp_path, capsys):
    assert run_cli(capsys, *training_command(tmp_path), "--steps", 1)[0] == 0
    (cached,) = (tmp_path / "run" / "cache").iterdir()
    tokens = Embedding.load(cached).tokens
    cached.write_bytes(cached.read_bytes()[:-4] + b"\xff" * 4)
    assert run_cli(capsys, *training_command(tmp_path), "--steps", 2)[0] == 0
    assert torch.equal(Embedding.load(cached).tokens, tokens)
