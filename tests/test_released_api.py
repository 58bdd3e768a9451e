"""Programs written against the documented names and flags of commit 86a99e5. Add to this file, but never change it.

They import only public names, and keep their results where a result was documented.
"""

import inspect
import json
import shutil
from dataclasses import fields

import pandas as pd
import pytest
import timm
import torch

import moonvit3d
import moonvit3d.timm_models
from helpers import DATA, K25, MEDIA, SAMPLE, noise, relative_error, run_cli, tiny_kimi, tiny_language_model
from moonvit3d import (
    CheckpointError,
    Clip,
    Embedding,
    Encoder,
    MediaError,
    MoonViT3D,
    MoonViT3DConfig,
    Sampling,
    pack,
    plan,
    read_frames,
)
from moonvit3d.index import build_index, search
from moonvit3d.training import DecoupledEncoder
from moonvit3d.vlm import Choice, Score, VideoLM, YesNo, splice, swap_vision_tower

pytestmark = pytest.mark.filterwarnings("ignore:The projector is untrained")

PAIR = DATA / "formats" / "pair-v1"
HUB = {"revision": None, "cache_dir": None, "token": None, "local_files_only": False}
LOADING = {"device": "cpu", "dtype": "float32", "backend": "torch", "quantize": None}
LOADING_FLAGS = "--device", "cpu", "--dtype", "float32", "--backend", "auto", "--decoder", "pyav"
SAMPLING_FLAGS = (
    *("--fps", 2, "--start-seconds", 0, "--end-seconds", 4, "--max-patches", 16, "--frames-per-group", 4),
    *("--max-tokens", 100, "--skip-unchanged"),
)
SIGNATURES = {
    Encoder: "model, *, decoder",
    Encoder.from_pretrained: "source, *, device, dtype, backend, quantize, decoder, revision, cache_dir, token",
    Encoder.encode: "self, media, sampling, *, tokens, progress",
    Encoder.stream: "self, media, sampling",
    Encoder.encode_text: "self, texts",
    Encoder.save_pretrained: "self, folder",
    Embedding.save: "self, path",
    Embedding.load: "path",
    Clip: "frames, fps",
    plan: "media, source_or_config, sampling",
    read_frames: "media, sampling, *, decoder",
    pack: "media_list, config, sampling",
    MoonViT3D: "config, *, backend",
    MoonViT3D.forward: "self, pixel_values, grid_thw",
    MoonViT3D.forward_features: "self, pixel_values, grid_thw, *, layers",
    MoonViT3D.set_grad_checkpointing: "self, enable",
    MoonViT3D.save_pretrained: "self, folder",
    build_index: "paths, folder, encoder, sampling, *, scheduler, progress",
    search: "folder, *, text, like, top, encoder",
    DecoupledEncoder: "model, *, process_group, piece_patches",
    VideoLM.attach: "encoder, language_model, tokenizer, *, merge",
    VideoLM.ask: "self, media, question, *, sampling, max_new_tokens, progress, on_text",
    VideoLM.decide: "self, media, questions, *, sampling, progress",
    VideoLM.prepare: "self, conversations, *, sampling",
    YesNo: "text",
    Choice: "text, options",
    Score: "text, levels",
    splice: "text_embeddings, placeholder_mask, tokens",
    swap_vision_tower: "model, *, backend",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_released_arguments_bind_by_position_and_by_name(function):
    positional, _, keyword = (part.replace(",", " ").split() for part in SIGNATURES[function].partition("*"))
    signature = inspect.signature(function)
    by_position = signature.bind(*positional, **{name: name for name in keyword})
    by_name = signature.bind(**{name: name for name in positional + keyword})
    assert by_position.arguments == by_name.arguments == {name: name for name in positional + keyword}


def test_the_config_keeps_its_fields_and_defaults():
    stored = json.loads((DATA / "formats" / "model-v1" / "config.json").read_text())["config"]
    assert stored.keys() <= {field.name for field in fields(MoonViT3DConfig)}
    config = MoonViT3DConfig()
    assert (config.hidden_size, config.num_hidden_layers, config.head_size, config.token_size) == (1152, 27, 72, 7168)
    assert {"Clip", "Embedding", "Encoder", "MoonViT3D", "Sampling", "pack", "plan"} <= set(moonvit3d.__all__)


def test_a_program_that_encodes(tmp_path):
    encoder = Encoder.from_pretrained(K25, **LOADING, decoder="pyav", **HUB)
    assert encoder.model.identity.fingerprint == "a00b2b95e827bf6907727ec028e15542e80006986a664c0b420a4ff1b4108d9c"
    sampling = Sampling(fps=2, start_seconds=0, end_seconds=6, max_patches=24, frames_per_group=4, max_tokens=99)
    video, image = encoder.encode([SAMPLE, noise(30, 30)], sampling, tokens=True, progress=False)
    assert (video.tokens.shape, video.vectors.shape, video.vector.shape) == ((24, 48), (3, 144), (144,))
    assert (video.start_seconds.tolist(), video.end_seconds.tolist()) == ([0, 2, 4], [2, 4, 6])
    assert (video.grid_thw.tolist(), video.tokens_per_group.tolist()) == ([[4, 4, 8]] * 3, [8] * 3)
    assert (video.sampling, image.model.source, image.model.revision) == (sampling, str(K25), None)
    assert relative_error(torch.cat([group.tokens for group in encoder.stream(SAMPLE)]), video.tokens) < 1e-5
    content_aware = Sampling(num_frames=3, skip_unchanged=True, split_at_cuts=True)
    assert encoder.encode(Clip(noise(3, 28, 28), fps=2), content_aware, tokens=False).tokens is None

    video.save(tmp_path / "video.safetensors")
    assert torch.equal(Embedding.load(tmp_path / "video.safetensors").tokens, video.tokens)
    encoder.save_pretrained(tmp_path / "model")
    assert Encoder(MoonViT3D.from_pretrained(tmp_path / "model", **LOADING, **HUB)).config == encoder.config

    planned = plan(SAMPLE, K25, sampling)
    assert (planned.frames, planned.groups, planned.tokens, planned.is_upper_bound) == (12, 3, 24, False)
    assert (planned.fps, planned.max_patches, planned.grid_hw) == (2, 24, (4, 8))
    assert min(planned.flops, planned.memory_bytes, planned.output_bytes) > 0
    frame = next(read_frames(SAMPLE, Sampling(start_seconds=1), decoder="pyav"))
    assert (frame.pixels.shape, frame.seconds) == ((360, 640, 3), 1)
    with pytest.raises(MediaError):
        encoder.encode([SAMPLE, MEDIA / "empty.mp4"])
    with pytest.raises(CheckpointError):
        Encoder.from_pretrained(MEDIA)


def test_a_program_that_trains_the_module():
    model = MoonViT3D.from_pretrained(K25, device="cpu")
    batch = pack([SAMPLE, noise(28, 28)], model.config, Sampling(max_patches=8))
    assert batch.groups_per_input.tolist() == [3, 1]
    assert len(batch.tokens_per_group) == len(batch.start_seconds) == len(batch.end_seconds) == 4
    model.set_grad_checkpointing(True)
    tokens = model(batch.pixel_values, batch.grid_thw)
    assert torch.equal(model.projector(model.tower(batch.pixel_values, batch.grid_thw)), tokens)
    first, last = model.forward_features(batch.pixel_values, batch.grid_thw, layers=[0, -1])
    assert first.shape == last.shape == (len(batch.pixel_values), 144)

    decoupled = DecoupledEncoder(model, process_group=None, piece_patches=16)
    leaf = decoupled.forward(batch)
    leaf.square().sum().backward()
    decoupled.backward()
    (expected,) = torch.autograd.grad(tokens.square().sum(), model.tower.blocks[0].wqkv.weight)
    assert relative_error(model.tower.blocks[0].wqkv.weight.grad, expected) < 1e-4


def test_a_program_that_indexes(tmp_path, tiny):
    report = build_index([SAMPLE, MEDIA / "text.mp4"], tmp_path, tiny, Sampling(fps=1), scheduler=None, progress=False)
    assert (report.indexed, report.unchanged, report.removed, report.ignored, report.rows) == (1, 0, 0, 0, 2)
    assert list(report.failures) == [str(MEDIA / "text.mp4")]
    assert report.work_seconds >= report.critical_path_seconds > 0
    assert list(pd.read_parquet(tmp_path)) == ["path", "group", "start_seconds", "end_seconds", "embedding"]
    for like in (SAMPLE, tiny.encode(SAMPLE)):
        (hit,) = search(tmp_path, text=None, like=like, top=1, encoder=tiny)
        assert (hit.path, hit.start_seconds < hit.end_seconds, hit.score > 0.9) == (str(SAMPLE), True, True)


def test_a_program_with_a_language_model(tmp_path, tiny):
    VideoLM.attach(tiny, *tiny_language_model(), merge=2).save_pretrained(tmp_path)
    vlm, pieces = VideoLM.from_pretrained(tmp_path, **LOADING, decoder="pyav", **HUB), []
    video = vlm.encoder.encode(SAMPLE)
    answer = vlm.ask(video, "What?", sampling=None, max_new_tokens=2, progress=False, on_text=pieces.append)
    assert answer == "".join(pieces).strip()
    decisions = vlm.decide([video], [YesNo("Is it?"), Choice("Which?", ["a", "b"]), Score("How much?", 3)])
    assert [list(decision.probabilities) for decision in decisions] == [["yes", "no"], ["a", "b"], [1, 2, 3]]
    assert all(decision.answer in decision.probabilities for decision in decisions)
    content = [{"type": "video", "path": SAMPLE}, {"type": "text", "text": "What?"}]
    inputs = vlm.prepare([{"role": "user", "content": content}], sampling=Sampling(num_frames=4))
    assert vlm.language_model(**inputs).logits.shape[-1] == len(vlm.tokenizer)
    assert splice(torch.zeros(1, 2, 3), torch.tensor([[True, False]]), torch.ones(1, 3)).sum() == 3

    kimi = tiny_kimi()
    names = list(kimi.state_dict())
    assert sorted(swap_vision_tower(kimi, backend="auto").state_dict()) == sorted(names)


def test_a_program_on_timm():
    model = timm.create_model("moonvit3d_so400m", pretrained=True, pretrained_cfg_overlay={"file": K25}, num_classes=3)
    clips = torch.zeros(2, 3, 5, 28, 42)
    assert (model(clips).shape, model.forward_features(clips).shape) == ((2, 3), (2, 12, 144))
    assert model.forward_intermediates(clips)[1][0].shape == (2, 144, 5, 2, 3)


def test_a_shell_script(tmp_path, capsys):
    def run(*arguments, status=0):
        result = run_cli(capsys, *arguments)
        assert result[0] == status, result
        return result[1]

    model, embedding, index = tmp_path / "model", tmp_path / "e.safetensors", tmp_path / "index"
    run("extract", K25, model)
    run("embed", SAMPLE, "-o", embedding, "--model", model, *LOADING_FLAGS, *SAMPLING_FLAGS, "--no-tokens")
    run("embed", SAMPLE, "--output", embedding, "--model", model, "--num-frames", 4, "--split-at-cuts", "--tokens")
    assert json.loads(run("plan", SAMPLE, "--model", model, *SAMPLING_FLAGS, "--json"))["frames"] == 8
    run("embed", MEDIA / "empty.mp4", "-o", embedding, "--model", model, status=1)
    run("embed", "--no-such-flag", status=2)

    run("index", SAMPLE, MEDIA / "text.mp4", "-o", index, "--model", model, *LOADING_FLAGS, *SAMPLING_FLAGS, status=3)
    found = run(
        "search", index, "--like", embedding, "--top", 1, "--model", model, "--sheet", tmp_path / "s.png", "--json"
    )
    assert {"path", "start_seconds", "end_seconds", "score"} <= json.loads(found)[0].keys()

    asking = "ask", SAMPLE, "Is it?", "--model", PAIR, *LOADING_FLAGS, "--num-frames", 2, "--json"
    assert list(json.loads(run(*asking, "--max-new-tokens", 2))) == ["answer"]
    assert json.loads(run(*asking, "--yes-no"))["answer"] in ("yes", "no")
    assert list(json.loads(run(*asking, "--choices", "cat,dog"))["probabilities"]) == ["cat", "dog"]

    shutil.copy(MEDIA / "grey.jpg", tmp_path)
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "What?", "answer": "Grey", "media": "grey.jpg"}))
    run(
        *("train", tmp_path / "data.jsonl", "-o", tmp_path / "run", "--model", model, "--lm", PAIR / "language_model"),
        *("--steps", 1, "--batch-size", 1, "--train", "tower", "--learning-rate", 1e-3, "--tower-learning-rate", 1e-5),
        *("--gradient-accumulation", 1, "--merge", 2, "--save-every", 1, "--seed", 1, "--device", "cpu"),
    )
    assert {"checkpoint.safetensors", "metrics.jsonl"} <= {path.name for path in (tmp_path / "run").iterdir()}

    run(
        *("benchmark", "--model", "siglip-base", "--frames", 1, "--size", "32x32", "-o", tmp_path / "b", "--no-plot"),
        *("--keep-output", "--memory-limit-gb", 0.01, "--device", "cpu", "--dtype", "float32", "--backend", "torch"),
    )
    assert json.loads((tmp_path / "b.json").read_text())["rows"][0]["frames"] == 1


@pytest.mark.parametrize(
    ("command", "flag"),
    [*((command, "--quantize") for command in ("embed", "index", "ask", "benchmark")), ("index", "--scheduler")],
)
def test_flags_that_need_other_hardware(capsys, command, flag):
    assert flag in run_cli(capsys, command, "--help")[1]
