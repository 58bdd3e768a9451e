"""Every released format keeps opening. Never regenerate these files: add new ones beside them."""

import json
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from helpers import DATA, MEDIA, edit_json, noise, relative_error, retrieval_command, run_cli, training_command
from moonvit3d import Clip, Embedding, Encoder, Sampling
from moonvit3d.benchmark.results import read_rows
from moonvit3d.index import build_index, search
from moonvit3d.vlm import VideoLM, YesNo

FORMATS = DATA / "formats"
CLIP, SAMPLING = Clip(noise(6, 16, 24), fps=1), Sampling(fps=1, max_tokens=50)


@pytest.fixture
def encoder():
    return Encoder.from_pretrained(FORMATS / "model-v1", device="cpu")


def test_model_1_and_embedding_1(encoder):
    stored, fresh = Embedding.load(FORMATS / "embedding-v1.safetensors"), encoder.encode(CLIP, SAMPLING)
    assert (stored.model.fingerprint, stored.sampling) == (encoder.model.identity.fingerprint, SAMPLING)
    assert (stored.start_seconds.tolist(), stored.end_seconds.tolist()) == ([0, 4], [4, 6])
    assert torch.equal(stored.grid_thw, fresh.grid_thw)
    assert stored.method.pool_time_first and not fresh.method.pool_time_first
    assert relative_error(fresh.tokens, stored.tokens) < 1e-5
    assert relative_error(fresh.vectors, stored.vectors) < 1e-5


def test_model_2_and_embedding_2(encoder):
    limited = Encoder.from_pretrained(FORMATS / "model-v2", device="cpu")
    assert limited.config.video_limits == {"max_video_patches": 48, "max_video_frames": 5}
    stored = Embedding.load(FORMATS / "embedding-v2.safetensors")
    assert stored.model.fingerprint == limited.model.identity.fingerprint == encoder.model.identity.fingerprint
    assert stored.method == (True, False, False)
    assert relative_error(limited.encode(CLIP, stored.sampling).tokens, stored.tokens) < 1e-5


def test_model_3():
    trained, stored = (
        Encoder.from_pretrained(FORMATS / "model-v3"),
        Embedding.load(FORMATS / "model-v3.expected.safetensors"),
    )
    fresh = trained.encode(CLIP, SAMPLING)
    assert (fresh.model.fingerprint, fresh.sampling.frames_apart) == (stored.model.fingerprint, True)
    assert relative_error(fresh.vectors, stored.vectors) < 1e-5


def test_model_5():
    joint = Encoder.from_pretrained(FORMATS / "model-v5")
    stored, fresh = Embedding.load(FORMATS / "model-v5.expected.safetensors"), joint.encode(CLIP)
    assert (fresh.model.fingerprint, joint.config.frames_apart) == (stored.model.fingerprint, False)
    assert relative_error(fresh.vectors, stored.vectors) < 1e-5


def test_model_4():
    trained, stored = (
        Encoder.from_pretrained(FORMATS / "model-v4"),
        Embedding.load(FORMATS / "model-v4.expected.safetensors"),
    )
    fresh = trained.encode(Clip(noise(6, 16, 24), fps=2))
    assert (fresh.model.fingerprint, trained.config.fps, trained.config.text_template) == (
        stored.model.fingerprint,
        1,
        "it is {}",
    )
    assert relative_error(fresh.vectors, stored.vectors) < 1e-5


@pytest.mark.parametrize("version", [1, 2])
def test_benchmark_results(version):
    first, second, *_ = read_rows(FORMATS / f"benchmark-v{version}.json")
    assert (first["frames"], second["frames"], second["attention"], second["precision"]) == (1, 4, "group", "float32")


@pytest.mark.parametrize("name", ["model-v1", "model-v2", "model-v3", "model-v4"])
def test_a_model_that_is_saved_again_stays_the_same_model(tmp_path, name):
    stored = Encoder.from_pretrained(FORMATS / name)
    stored.save_pretrained(tmp_path)
    saved = Encoder.from_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 5
    assert (saved.config, saved.model.identity.fingerprint) == (stored.config, stored.model.identity.fingerprint)


@pytest.mark.parametrize("name", ["model-v1", "model-v3", "model-v4"])
def test_a_model_that_is_extracted_stays_the_same_model(tmp_path, capsys, name):
    assert run_cli(capsys, "extract", FORMATS / name, tmp_path)[0] == 0
    stored, extracted = (Encoder.from_pretrained(folder).model.identity for folder in (FORMATS / name, tmp_path))
    assert extracted.fingerprint == stored.fingerprint


def test_index_1(encoder):
    (hit,) = search(FORMATS / "index-v1", like=MEDIA / "grey.jpg", top=1, encoder=encoder, missing=True)
    assert (hit.path.endswith("grey.jpg"), hit.score) == (True, pytest.approx(1, abs=1e-4))


@pytest.mark.filterwarnings("ignore:.*earlier release's method")
@pytest.mark.parametrize(("name", "embedded"), [("index-v2", 2), ("index-v3", 0), ("index-v4", 0)])
def test_index_2_to_4(encoder, tmp_path, name, embedded):
    """It was built beside its two files, so here they have moved together."""
    folder = shutil.copytree(FORMATS / name, tmp_path / "index")
    paths = [str(shutil.copy(MEDIA / name, tmp_path)) for name in ("grey.jpg", "vfr.mp4")]
    (hit,) = search(folder, like=MEDIA / "grey.jpg", top=1, encoder=encoder)
    assert (hit.path, hit.score) == (paths[0], pytest.approx(1, abs=1e-4))
    stored = np.stack(pd.read_parquet(folder)["embedding"])
    report = build_index(paths, folder, encoder)
    assert (report.indexed, report.unchanged, report.damaged_parts) == (embedded, 2 - embedded, [])
    atol = 1e-3 if embedded else 0  # decoders vary
    np.testing.assert_allclose(np.stack(pd.read_parquet(folder)["embedding"]), stored, atol=atol, rtol=0)


@pytest.mark.parametrize("name", ["part-000000.parquet", "part-000001.parquet"])
def test_index_2_loses_no_row_to_a_flipped_bit_while_its_media_are_offline(tmp_path, name):
    content, expected = (FORMATS / "index-v2" / name).read_bytes(), pd.read_parquet(FORMATS / "index-v2")
    for offset in range(0, len(content), 211):
        folder = shutil.copytree(FORMATS / "index-v2", tmp_path / str(offset))
        (folder / name).write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        with warnings.catch_warnings(action="ignore"):
            build_index(None, folder)
        np.testing.assert_array_equal(np.stack(pd.read_parquet(folder)["embedding"]), np.stack(expected["embedding"]))


@pytest.mark.parametrize("version", [1, 2])
def test_vlm(version):
    with pytest.warns(UserWarning, match="untrained"):
        (decision,) = VideoLM.from_pretrained(FORMATS / f"pair-v{version}", device="cpu").decide(
            CLIP, [YesNo("Is it?")]
        )
    assert decision.probabilities["yes"] == pytest.approx(0.329012, abs=1e-5)


@pytest.mark.filterwarnings("ignore:Toggle budgets only")
@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("training-v1.safetensors", ()),
        ("training-v1-checksum.safetensors", ()),
        ("training-v4.safetensors", ()),
        ("training-v2.safetensors", ("--toggle-tokens", 50, "--toggle-every", 2)),
    ],
)
def test_training_checkpoints(tmp_path, capsys, file, options):
    command, run = (*training_command(tmp_path), *options), tmp_path / "run"
    run.mkdir()
    stored = load_file(shutil.copy(FORMATS / file, run / "checkpoint.safetensors"))
    assert run_cli(capsys, *command, "--steps", 2)[0] == 0  # no step is left, so its weights are saved as they are

    name = "projector.proj.fc2.weight"
    assert torch.equal(Encoder.from_pretrained(run).model.state_dict()[name], stored[f"weights/{name}"])
    assert run_cli(capsys, *command, "--steps", 3)[0] == 0
    assert load_file(run / "checkpoint.safetensors")[f"step/{name}"] == 3


@pytest.mark.parametrize(("version", "options"), [(2, ()), (3, ("--fps", 1, "--template", "it is {}"))])
def test_retrieval_checkpoints(tmp_path, capsys, version, options):
    command, run = (*retrieval_command(tmp_path), *options), tmp_path / "run"
    run.mkdir()
    stored = load_file(
        shutil.copy(FORMATS / f"training-v{version}-retrieval.safetensors", run / "checkpoint.safetensors")
    )
    assert run_cli(capsys, *command, "--steps", 2)[0] == 0

    name = "vector_head.projection.weight"
    assert torch.equal(Encoder.from_pretrained(run).model.state_dict()[name], stored[f"weights/{name}"])
    assert run_cli(capsys, *command, "--steps", 3)[0] == 0
    assert load_file(run / "checkpoint.safetensors")[f"step/{name}"] == 3


@pytest.mark.parametrize(("resumed", "limit"), [(True, None), (False, 48)])
def test_a_run_that_began_without_video_limits_stays_without(tmp_path, capsys, resumed, limit):
    model = shutil.copytree(FORMATS / "pair-v1", tmp_path / "model")
    edit_json(model / "config.json", lambda values: values["config"].update(max_video_patches=48))
    (run := tmp_path / "run").mkdir()
    if resumed:
        shutil.copy(FORMATS / "training-v1.safetensors", run / "checkpoint.safetensors")
    assert run_cli(capsys, *training_command(tmp_path), "--model", model, "--steps", 3)[0] == 0
    assert Encoder.from_pretrained(run).config.max_video_patches == limit
