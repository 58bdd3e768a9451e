"""`train --objective retrieval`, with tiny random towers on clips that brighten or darken."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from helpers import K25, MEDIA, noise, run_cli, run_python, tiny_siglip, torchrun
from material import write_video
from moonvit3d import Encoder, Sampling, pack, plan
from moonvit3d.checkpoints.families.family import with_time_table
from moonvit3d.cli.options import sampling_flags
from moonvit3d.evaluation import evaluate
from moonvit3d.index import build_index, search
from moonvit3d.model.tower import Tower
from moonvit3d.sampling import search_sampling
from moonvit3d.training import stages
from moonvit3d.training.data import read_pairs
from servers import serving

CHANGED_FRAMES = Sampling(frames_apart=True, frames_per_group=1, skip_unchanged=True)
TEXTS = ("up", "down")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each clip has a twin with the same frames reversed, so only their order gives the label."""
    folder, rows = tmp_path_factory.mktemp("retrieval"), []
    torch.manual_seed(0)
    siglip, _ = tiny_siglip(folder / "siglip")
    siglip.logit_scale.data.fill_(3), siglip.logit_bias.data.fill_(-2)
    siglip.save_pretrained(folder / "siglip")
    for scene in range(6):
        frames = noise(56, 56, seed=scene) // 4 + np.array([0, 60, 120, 180], np.uint8)[:, None, None, None]
        for text, clip in zip(TEXTS, (frames, frames[::-1]), strict=True):
            write_video(folder / f"{text}{scene}.mkv", clip, fps=2, codec="ffv1", pixel_format="bgr0")
            rows.append((f"{text}{scene}.mkv", text, "train" if scene < 4 else "test"))
    (folder / "labels.csv").write_text("\n".join(map(",".join, [("path", "label", "split"), *rows])))
    write_lines(folder / "pairs.jsonl", [dict(zip(("media", "text", "split"), row, strict=True)) for row in rows])
    return folder


def write_lines(path, lines):
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def command(folder, output, *options, data="labels.csv"):
    run = "--objective", "retrieval", "--model", folder / "siglip", "--device", "cpu", "--steps", 4, "--batch-size", 8
    return "train", folder / data, "-o", output, *run, *options


def train(capsys, *arguments, **options):
    status, _, err = run_cli(capsys, *(arguments := command(*arguments, **options)))
    assert status == 0, err
    return [json.loads(line) for line in (arguments[3] / "metrics.jsonl").read_text().splitlines()]


def changed(folder, output):
    before, after = (
        with_time_table(Encoder.from_pretrained(folder / "siglip").model.state_dict()),
        load_file(output / "model.safetensors"),
    )
    return {name for name in after if name not in before or not torch.equal(before[name], after[name])}


def test_a_head_learns_order_from_cached_features_and_the_result_is_an_ordinary_model(folder, tmp_path, capsys):
    calls, forward, output = [], Tower.forward, tmp_path / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tower, "forward", lambda *args, **options: calls.append(1) or forward(*args, **options))
        log = train(capsys, folder, output, "--steps", 40, "--save-every", 20, "--learning-rate", 0.03)
    assert (len(calls), changed(folder, output)) == (12, {"vector_head.projection.weight"})
    assert [line["step"] for line in log if "held_out" in line] == [20, 40]
    assert (log[0]["held_out_before"]["top-1"], log[-1]["held_out"]["top-1"]) == (0.5, 1)

    encoder = Encoder.from_pretrained(output)
    assert search_sampling(None, encoder.config) == Sampling(frames_apart=True)
    assert [method.scores["top-1"].value for method in evaluate(folder / "labels.csv", encoder).methods][:2] == [1, 0.5]
    build_index([folder / "up5.mkv", folder / "down5.mkv"], tmp_path / "index", encoder)
    for text in TEXTS:
        assert search(tmp_path / "index", text=f"a video of {text}", top=1)[0].path.endswith(f"{text}5.mkv")

    further = train(capsys, folder, tmp_path / "further", "--model", output, "--steps", 1)
    assert further[0]["loss"] == pytest.approx(log[-1]["loss"], rel=0.2)


def test_the_first_loss_is_siglips_with_equal_texts_as_positives(folder, tmp_path, capsys):
    encoder = Encoder.from_pretrained(folder / "siglip")
    clips = [folder / f"{text}{scene}.mkv" for text in TEXTS for scene in range(4)]
    vectors = torch.stack([each.vector for each in encoder.encode(clips)])
    logits = torch.e**3 * vectors @ encoder.encode_text(TEXTS).T - 2
    expected = F.binary_cross_entropy_with_logits(logits, torch.eye(2).repeat_interleave(4, 0), reduction="sum") / 8
    log = train(capsys, folder, tmp_path, "--steps", 1, data="pairs.jsonl")
    assert (log[0]["loss"], "top-1" in log[0]["held_out"]) == (pytest.approx(expected.item(), rel=1e-4), True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_trained_tower_records_joint_groups_and_decodes_in_other_processes(folder, tmp_path, capsys, dtype):
    decoded_here, pack_each = [], stages.pack_each
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "pack_each", lambda *arguments: decoded_here.append(1) or pack_each(*arguments))
        log = train(capsys, folder, tmp_path, "--train", "tower", "--dtype", dtype)
    model = Encoder.from_pretrained(tmp_path).model
    assert (decoded_here, log[-1]["loss"] < log[0]["loss"]) == ([], True)
    assert {"tower.positions.time", "tower.blocks.0.wo.weight", "vector_head.attention.latent"} <= changed(
        folder, tmp_path
    )
    assert (model.config.frames_apart, search_sampling(None, model.config)) == (False, Sampling(frames_apart=False))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--no-frames-apart"], Sampling(frames_apart=False)),
        (["--train", "tower", "--frames-apart"], Sampling(frames_apart=True)),
        (["--train", "tower", "--frames-per-group", 1], CHANGED_FRAMES),
    ],
)
def test_a_search_uses_the_method_of_the_training(folder, tmp_path, capsys, options, expected):
    train(capsys, folder, tmp_path, "--steps", 1, "--workers", 0, *options)
    assert search_sampling(None, Encoder.from_pretrained(tmp_path).config) == expected


@pytest.mark.parametrize("rate", [{"fps": 1.5}, {"num_frames": 3}])
def test_a_trained_model_brings_its_rate_size_and_template(folder, tmp_path, capsys, rate):
    sampling, clip = Sampling(**rate, max_patches=4), folder / "up5.mkv"
    train(capsys, folder, tmp_path, "--steps", 1, "--template", "{} it goes", *sampling_flags(sampling))
    encoder = Encoder.from_pretrained(tmp_path)
    plain, spelled_out = encoder.encode(clip), encoder.encode(clip, sampling)
    assert torch.equal(plain.vectors, spelled_out.vectors) and plain.grid_thw[0, 1:].prod() == 4
    assert torch.equal(pack([clip], encoder.config).grid_thw, plain.grid_thw)
    assert plan(clip, tmp_path).frames == plain.grid_thw[:, 0].sum()
    assert search_sampling(None, encoder.config).num_frames is None

    literal = encoder.encode_text(["up it goes"], template="{}")
    assert all(torch.equal(encoder.encode_text(text), literal) for text in ("up", "up it goes"))
    assert not torch.equal(encoder.encode_text("up", template="{}"), literal)
    own, given = (evaluate(folder / "labels.csv", encoder, template=each) for each in (None, "{} it goes"))
    assert own.methods[0].scores == given.methods[0].scores


def test_a_tower_without_a_text_encoder_gets_one(folder, tmp_path, capsys):
    output = tmp_path / "run"
    err = run_cli(capsys, *command(folder, output, "--model", K25))[2]
    assert ("Set --text-model" in err, "Loading" in err) == (True, False)
    options = "--model", K25, "--text-model", folder / "siglip", "--steps", 40, "--learning-rate", 0.03
    assert train(capsys, folder, output, *options)[-1]["held_out"]["top-1"] == 1

    encoder = Encoder.from_pretrained(output)
    assert encoder.config.vector_size == 16 != encoder.config.hidden_size
    build_index([folder / "up5.mkv", folder / "down5.mkv"], tmp_path / "index", encoder)
    assert search(tmp_path / "index", text="a video of down", top=1)[0].path.endswith("down5.mkv")
    with serving(encoder) as served:
        (text,) = served.client.embeddings.create(model="any", input="down", dimensions=16).data
    assert text.embedding == pytest.approx(encoder.encode_text("down")[0].tolist(), abs=1e-6)


@pytest.mark.parametrize("mode", ["head", "tower"])
def test_ranks_do_not_change_a_run_with_toggle(folder, tmp_path, capsys, mode):
    options = "--train", mode, "--batch-size", 3, "--steps", 6, "--toggle-tokens", 9, "--toggle-every", 3
    plain = train(capsys, folder, tmp_path / "plain", *options)
    torchrun(2, "-m", "moonvit3d", *command(folder, tmp_path / "split", *options))
    split = [json.loads(line) for line in (tmp_path / "split" / "metrics.jsonl").read_text().splitlines()]
    assert sum(line["budgeted"] for line in plain) > 0
    for key in ("loss", "gradient_norm", "right", "budgeted"):
        assert [line[key] for line in split] == pytest.approx([line[key] for line in plain], rel=1e-3)
    assert split[-1]["held_out"] == plain[-1]["held_out"]


@pytest.mark.parametrize("mode", ["head", "tower"])
def test_a_run_that_stopped_inside_a_budgeted_phase_resumes_to_the_same_weights(folder, tmp_path, capsys, mode):
    options = "--train", mode, "--steps", 12, "--save-every", 4, "--toggle-tokens", 9, "--toggle-every", 3
    options = *options, "--learning-rate", 0.1, "--workers", 0
    whole, steps, step = train(capsys, folder, tmp_path / "whole", *options), iter(range(5)), torch.optim.AdamW.step

    def failing(optimizer):
        if next(steps, None) is None:
            raise OSError("stopped")
        step(optimizer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.optim.AdamW, "step", failing)
        assert "stopped" in run_cli(capsys, *command(folder, tmp_path / "stopped", *options))[2]
    resumed = train(capsys, folder, tmp_path / "stopped", *options)
    assert [line | {"seconds": 0} for line in resumed] == [line | {"seconds": 0} for line in whole]
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "stopped")}) == 1
    # Every batch is the whole data set, so a budgeted phase holds as many as were right just before it.
    expected = [0] * 3 + [whole[2]["right"]] * 3 + [0] * 3 + [whole[8]["right"]] * 3
    assert ([line["budgeted"] for line in whole], whole[2]["right"] > 0) == (expected, True)
    changed_budget = run_cli(capsys, *command(folder, tmp_path / "stopped", *options, "--toggle-tokens", 10))
    assert "other toggle_tokens (9, not 10)" in changed_budget[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lm", "x"], "--lm is only for --objective answers"),
        (["--objective", "answers", "--text-model", "x"], "--text-model is only for --objective retrieval"),
        (["--train", "projector"], "'head'"),
        (["--text-model", K25], "has a text encoder of its own"),
        (["--template", "a video"], "must hold {}"),
        (["--held-out", "val"], "one of: test, none"),
        (["--toggle-every", 2], "needs both"),
        (["--toggle-every", 2, "--toggle-tokens", 9, "--max-tokens", 9], "less than --max-tokens"),
        (["--toggle-every", 2, "--toggle-tokens", 1], "in --toggle-tokens 1. The smallest budget that works"),
        (["--objective", "answers"], "needs --objective retrieval"),
    ],
)
def test_unfit_options_are_refused_before_anything_is_written(folder, tmp_path, capsys, options, message):
    status, _, err = run_cli(capsys, *command(folder, tmp_path / "run", *options))
    assert (status, message in err, list(tmp_path.iterdir())) == (1, True, []), err


def test_bad_lines_are_named(folder):
    good = [{"media": "up0.mkv", "text": "up"}, {"media": "down0.mkv", "text": "down"}]
    bad = [{"media": "up1.mkv"}, {"video": "up1.mkv", "text": "a"}, {"media": ["up1.mkv", "up2.mkv"], "text": "a"}]
    with pytest.raises(ValueError, match=r'3 bad .* 3: needs "text".* 4: has "video".* 5: needs "media" as one'):
        read_pairs(write_lines(folder / "bad.jsonl", good + bad), None)
    bad = [{"media": "absent.mkv", "text": "a"}, good[0] | {"split": "Val"}]
    with pytest.raises(ValueError, match=r"2 bad .* 3: .*absent.* 4: up0.mkv is held out, but also trained on"):
        read_pairs(write_lines(folder / "bad.jsonl", good + bad), None)
    (folder / "array.json").write_text(json.dumps(good, indent=2))
    with pytest.raises(ValueError, match="is one JSON array"):
        read_pairs(folder / "array.json", None)
    with pytest.raises(ValueError, match="two or more different texts"):
        read_pairs(write_lines(folder / "bad.jsonl", [good[0], good[1] | {"text": " UP"}]), None)


def test_what_would_silently_do_nothing_is_named(folder, tmp_path, capsys):
    lines = [{"media": "up0.mkv", "text": "up"}, {"media": "down0.mkv", "text": "down"}]
    write_lines(folder / "typo.jsonl", [*lines, {"media": "up1.mkv", "text": "up", "split": "trian"}])
    typo = command(folder, tmp_path, "--steps", 1, data="typo.jsonl")
    with pytest.warns(UserWarning, match="nothing is held out"), pytest.warns(match="line 3, whose split is 'trian'"):
        assert "only for a label column" in run_cli(capsys, *typo, "--template", "a {}")[2]
    with pytest.warns(UserWarning, match='"end_seconds" is ignored'):
        read_pairs(write_lines(folder / "range.jsonl", [line | {"end_seconds": 1} for line in lines]), "none")
    with pytest.warns(UserWarning, match="will budget none"):
        train(capsys, folder, tmp_path, "--steps", 1, "--toggle-tokens", 9, "--toggle-every", 1)


def test_pairs_without_the_objective_are_told_of_it(folder, tmp_path, capsys):
    err = run_cli(capsys, *command(folder, tmp_path, "--objective", "answers", data="pairs.jsonl"))[2]
    assert "add --objective retrieval" in err


def test_the_suggested_evaluation_repeats_the_held_out_score(folder, tmp_path, capsys):
    (folder / "val.csv").write_text((folder / "labels.csv").read_text().replace(",test", ",val"))
    arguments = command(folder, tmp_path, "--template", "it goes {}", "--max-patches", 4, data="val.csv")
    _, out, err = run_cli(capsys, *arguments)
    suggested = shlex.split(out.partition("Try: moonvit3d")[2])
    table = run_cli(capsys, *suggested, "--dtype", "float32")[1]
    assert "4 clips of the test split" in table
    assert re.findall(r"top-1 (.*?\))", err)[-1] in table.splitlines()[2]
    assert "Resuming: 4 of 4 steps are done." in run_cli(capsys, *arguments)[2]

    (folder / "whole.csv").write_text("path,label\nup0.mkv,up\ndown0.mkv,down")
    with pytest.warns(UserWarning, match="its scores are too high"):
        evaluate(folder / "whole.csv", Encoder.from_pretrained(tmp_path), baselines=False)


def test_names_are_found_as_windows_and_macos_spell_them(tmp_path):
    (tmp_path / "clips").mkdir()
    files = [Path(shutil.copy(MEDIA / "grey.jpg", tmp_path / name)) for name in ("clips/caf\u00e9.jpg", "~draft.jpg")]
    rows = [("clips\\cafe\u0301.jpg", "up"), ("~draft.jpg", "down")]
    (table := tmp_path / "labels.csv").write_text("\n".join(map(",".join, [("path", "label"), *rows])), "utf-8")
    lines = write_lines(tmp_path / "pairs.jsonl", [{"media": name, "text": text} for name, text in rows])
    for data in (table, lines):
        assert [example.path for example in read_pairs(data, "none").training] == files


def test_a_file_without_splits_has_a_tenth_of_its_clips_held_out(tmp_path):
    for index in range(50):
        shutil.copy(MEDIA / "grey.jpg", tmp_path / f"{index}.jpg")
    path = write_lines(tmp_path / "data", [{"media": f"{i}.jpg", "text": text} for i in range(50) for text in TEXTS])
    _, training, held_out = read_pairs(path, None)
    assert (len(training), len(held_out), len({example.path for example in held_out})) == (90, 10, 5)
    assert read_pairs(path, "none").held_out == []


def test_the_suggested_evaluation_scores_only_the_tenth_that_was_held_out(folder, tmp_path, capsys):
    rows = [
        f"{shutil.copy(folder / f'{text}0.mkv', tmp_path / f'{text}{n}.mkv')},{text}"
        for n in range(25)
        for text in TEXTS
    ]
    (table := tmp_path / "whole.csv").write_text("\n".join(["path,label", *rows]))
    with pytest.warns(UserWarning, match="no gain on the held-out clips"):
        _, out, _ = run_cli(capsys, *command(folder, tmp_path / "run", "--steps", 1, data=table))
    assert "On the held-out clips, top-1 went from" in out
    assert "5 clips of the test split" in run_cli(capsys, *shlex.split(out.partition("Try: moonvit3d")[2]))[1]


def test_a_trained_tower_is_saved_without_the_projector_that_no_longer_fits(folder, tmp_path, capsys):
    with pytest.warns(UserWarning, match="has no projector"):
        train(capsys, folder, tmp_path, "--model", K25, "--text-model", folder / "siglip", "--train", "tower")
    assert Encoder.from_pretrained(tmp_path).config.projector == "none"


def test_it_needs_no_extra(folder, tmp_path):
    code = "import sys; sys.modules.update(transformers=None, pyarrow=None); import moonvit3d.cli as c; c.main()"
    run_python("-c", code, *command(folder, tmp_path / "tuned"))
    assert Encoder.from_pretrained(tmp_path / "tuned").encode_text(TEXTS).shape[0] == 2
