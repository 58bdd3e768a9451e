"""The train command, with the tiny K2.5 tower and a small random language model."""

import json
import shlex
import shutil
import signal
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file

from helpers import (
    K25,
    MEDIA,
    SAMPLE,
    relative_error,
    run_cli,
    run_python,
    single_frame_vlm,
    tiny_language_model,
    torchrun,
    training_command,
)
from moonvit3d import Encoder, Sampling
from moonvit3d.model.tower import Tower
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.training import answers
from moonvit3d.training.conversations import read_conversations_file
from moonvit3d.training.data import batch_for
from moonvit3d.vlm import VideoLM
from moonvit3d.vlm.prompts import Message, substitute

LINES = [
    {"question": "What moves?", "answer": "A block, slowly.", "media": "media/vfr.mp4"},
    {"question": "Qu'est-ce que c'est\u2028?", "answer": "Une image", "media": "media/grey.jpg"},
    {"question": "Two and two?", "answer": "Four"},
    {"question": "Same?", "answer": "No", "media": ["media/grey.jpg", "media/alpha.png"], "id": 4},
    {"question": "And three?", "answer": "Five <|im_end|>", "media": None},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "media").mkdir()
    for name in ("vfr.mp4", "grey.jpg", "alpha.png", "truncated.jpg"):
        shutil.copy(MEDIA / name, folder / "media")
    (folder / "data.jsonl").write_text(
        "\n".join(json.dumps(line, ensure_ascii=False) for line in LINES), encoding="utf-8"
    )
    torch.manual_seed(0)
    for part in tiny_language_model():
        part.save_pretrained(folder / "lm")
    return folder


def command(folder, output, *options):
    models = "--model", K25, "--lm", folder / "lm", "--device", "cpu"
    return "train", folder / "data.jsonl", *models, "-o", output, "--steps", 6, "--batch-size", 4, *options


def metrics(output, key="loss"):
    return [json.loads(line)[key] for line in (output / "metrics.jsonl").read_text().splitlines()]


def scale_the_loss(monkeypatch, factors):
    loss = answers.answer_loss

    def scaled(*arguments):
        summed, results = loss(*arguments)
        return summed * next(factors), results

    monkeypatch.setattr(answers, "answer_loss", scaled)


def changed(output):
    before, after = (
        Encoder.from_pretrained(K25, device="cpu").model.state_dict(),
        Encoder.from_pretrained(output).model.state_dict(),
    )
    return [name for name in before if name.startswith("tower.") and not torch.equal(before[name], after[name])]


@pytest.mark.filterwarnings("error:The projector is untrained")
def test_the_projector_learns_and_the_tower_runs_once_per_input(folder, tmp_path, capsys, monkeypatch):
    calls, forward = [], Tower.forward
    monkeypatch.setattr(Tower, "forward", lambda *args, **options: calls.append(1) or forward(*args, **options))
    status, out, err = run_cli(capsys, *command(folder, tmp_path, "--batch-size", 5, "--steps", 12))
    assert (status, "Saved to" in out, "100%" in err, len(calls), changed(tmp_path)) == (0, True, True, 3, [])
    assert metrics(tmp_path)[-1] < metrics(tmp_path)[0] - 0.05
    assert run_cli(capsys, "ask", MEDIA / "vfr.mp4", "What?", "--model", tmp_path, "--max-new-tokens", 2)[0] == 0

    further = "--model", tmp_path, "--train", "tower", "--steps", 1, "--batch-size", 5, "-o", tmp_path / "further"
    assert run_cli(capsys, "train", folder / "data.jsonl", *further)[0] == 0
    assert metrics(tmp_path / "further")[0] < metrics(tmp_path)[-1]
    assert len(changed(tmp_path / "further")) == 29


def test_the_loss_is_on_the_answer_only(folder, tiny):
    vlm, samples = VideoLM.attach(tiny, *tiny_language_model()), read_conversations_file(folder / "data.jsonl")
    video = vlm.encoder.encode(samples[0].files[0])
    rows = [
        vlm.prompts.label(substitute(samples[k].messages, defaultdict(lambda: MediaPlaceholder.of(video))))
        for k in (0, 4)
    ]
    labelled = [[token for token in labels if token >= 0] for _, labels in rows]
    assert vlm.tokenizer.batch_decode(labelled) == ["A block, slowly.<|im_end|>", "Five <|im_end|><|im_end|>"]
    expected = 0
    for (ids, labels), own, tokens in zip(rows, labelled, (video.tokens, None), strict=True):
        expected += vlm.model(**vlm.prompts.inputs([ids], [], labels=[labels]), visual_tokens=tokens).loss * len(own)
    assert relative_error(answers.answer_loss(vlm, rows, video.tokens)[0], expected) < 1e-5


def test_messages_train_as_questions_and_answers_do(folder, tmp_path, capsys):
    def as_messages(line):
        names = [line["media"]] if isinstance(line.get("media"), str) else line.get("media") or []
        parts = [*({"type": "video", "path": name} for name in names), {"type": "text", "text": line["question"]}]
        return [{"role": "user", "content": parts}, {"role": "assistant", "content": line["answer"]}]

    for name, turns in (("one", 1), ("two", 2)):
        (folder / "messages.jsonl").write_text(
            "\n".join(json.dumps({"messages": as_messages(x) * turns}) for x in LINES)
        )
        assert run_cli(capsys, "train", folder / "messages.jsonl", *command(folder, tmp_path / name)[2:])[0] == 0
    run_cli(capsys, *command(folder, tmp_path / "plain"))
    assert metrics(tmp_path / "plain") == metrics(tmp_path / "one") != metrics(tmp_path / "two")


@pytest.mark.parametrize("mode", ["projector", "tower"])
def test_ranks_and_accumulation_do_not_change_the_run(folder, tmp_path, capsys, mode):
    run_cli(capsys, *command(folder, tmp_path / "plain", "--train", mode, "--batch-size", 3))
    torchrun(
        2,
        "-m",
        "moonvit3d",
        *command(folder, tmp_path / "split", "--train", mode, "--batch-size", 3, "--gradient-accumulation", 2),
    )
    for key in ("loss", "gradient_norm"):
        assert metrics(tmp_path / "split", key) == pytest.approx(metrics(tmp_path / "plain", key), rel=1e-4)


KILLED_WHILE_SAVING = """
import os, pathlib, signal
from moonvit3d.cli import main
saves, replace = iter(range(1)), pathlib.Path.replace
def dying(staged, target):
    if target.name == "checkpoint.safetensors" and next(saves, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(staged, target)
pathlib.Path.replace = dying
main()
"""


@pytest.mark.parametrize("mode", ["projector", "tower"])
def test_a_killed_run_resumes_to_the_same_weights(folder, tmp_path, capsys, mode):
    whole, killed = (
        command(folder, tmp_path / name, "--train", mode, "--save-every", 2) for name in ("whole", "killed")
    )
    assert run_python("-c", KILLED_WHILE_SAVING, *killed, check=False).returncode == -signal.SIGKILL
    assert metrics(tmp_path / "killed", "step") == [1, 2, 3, 4]
    assert run_cli(capsys, *whole)[0] == run_cli(capsys, *killed)[0] == 0
    assert metrics(tmp_path / "killed") == metrics(tmp_path / "whole")
    assert (tmp_path / "killed" / "model.safetensors").read_bytes() == (
        tmp_path / "whole" / "model.safetensors"
    ).read_bytes()
    assert not list((tmp_path / "killed").glob(".*"))
    assert "other batch_size (4, not 2)" in run_cli(capsys, *killed, "--batch-size", 2)[2]


def test_a_nan_loss_stops_the_run_and_keeps_the_checkpoint(folder, tmp_path, capsys, monkeypatch):
    factors = iter([1, 1, 1, torch.nan])
    scale_the_loss(monkeypatch, factors)
    status, _, err = run_cli(capsys, *command(folder, tmp_path, "--save-every", 2))
    assert (status, "at step 4" in err, "still holds step 2" in err) == (1, True, True)
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "checkpoint.safetensors").values())
    monkeypatch.undo()
    assert run_cli(capsys, *command(folder, tmp_path))[0] == 0


def test_a_file_saved_on_windows(folder):
    text = (folder / "data.jsonl").read_text(encoding="utf-8")
    (folder / "windows.jsonl").write_text(text + "\n\n  \n", encoding="utf-8-sig", newline="\r\n")
    windows, clean = (read_conversations_file(folder / name) for name in ("windows.jsonl", "data.jsonl"))
    assert [(each.describe(), each.files) for each in windows] == [(each.describe(), each.files) for each in clean]
    (folder / "windows.jsonl").write_text(text, encoding="utf-16")
    with pytest.raises(ValueError, match="line 1 is not UTF-8"):
        read_conversations_file(folder / "windows.jsonl")


def test_every_bad_line_is_reported_before_anything_is_loaded(folder, tmp_path, capsys):
    good = {"question": "Q", "answer": "A"}
    bad = [
        [1],
        {"question": "Q"},
        good | {"answer": 4},
        good | {"media": "absent.mp4"},
        good | {"clip": "media/vfr.mp4"},
    ]
    lines = [json.dumps(LINES[0]), "", "{oops", *map(json.dumps, [*bad, good | {"media": "media/truncated.jpg"}, good])]
    (folder / "bad.jsonl").write_text("\n".join(lines))
    status, _, err = run_cli(
        capsys, "train", folder / "bad.jsonl", "--model", tmp_path / "absent", "-o", tmp_path / "out", "--steps", 1
    )
    assert (status, err.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert [number for number in range(1, 11) if f"Line {number}:" in err] == [3, 4, 5, 6, 7, 8, 9]


def test_a_text_too_long_for_the_context_is_reported(folder, tmp_path, capsys):
    (folder / "long.jsonl").write_text(json.dumps(LINES[0] | {"answer": "word " * 3000}))
    assert "Line 1: " in run_cli(capsys, "train", folder / "long.jsonl", *command(folder, tmp_path)[2:])[2]


@pytest.mark.filterwarnings("ignore:.*so it is sampled with max_tokens")
@pytest.mark.parametrize("mode", ["projector", "tower"])
@pytest.mark.parametrize("single_frames", [False, True])
def test_the_command_and_trainers_collator_see_the_same_frames(
    folder, tmp_path, capsys, monkeypatch, single_frames, mode
):
    def row(content, **columns):
        return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "A."}], **columns}

    video, frames = str(SAMPLE), [str(MEDIA / name) for name in ("exif_2.jpg", "progressive.jpg", "exif_3.jpg")]
    rows = [
        row("<video>What is at 0:03?", videos=[video]),
        row("What?", images=frames[:1]),
        row([{"type": "video", "video": video, "video_start": 1, "video_end": 3}]),
        row("What?", videos=[frames]),
        row([{"type": "video", "video": frames, "fps": 1}]),
        {"prompt": "What?", "completion": "B.", "video": video, **({} if single_frames else {"fps": 30})},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    vlm = single_frame_vlm(context=600)
    vlm.sampling = Sampling(max_patches=36)
    vlm.model.configure_vision(vlm.encoder.config.with_method(single_frames))
    vlm.save_pretrained(tmp_path / "vlm")
    options = "--model", tmp_path / "vlm", "-o", tmp_path / "run", "--steps", 1, "--batch-size", 6, "--train", mode
    assert run_cli(capsys, "train", tmp_path / "rows.jsonl", *options, "--workers", 0)[0] == 0

    # Training the tower asks for joint attention.
    vlm = VideoLM.from_pretrained(tmp_path / "vlm", frames_apart=False if mode == "tower" else None)
    assert metrics(tmp_path / "run") == [pytest.approx(vlm.model(**vlm.processor.collate(rows)).loss.item(), rel=1e-5)]
    trained = VideoLM.from_pretrained(tmp_path / "run")
    assert trained.sampling == vlm.sampling
    assert torch.equal(trained.processor.collate(rows)["input_ids"], vlm.processor.collate(rows)["input_ids"])


def test_training_never_overwrites_a_model(folder, tmp_path, capsys, tiny):
    tiny.save_pretrained(tmp_path)
    for output in (tmp_path, folder / "lm"):
        assert "overwrite" in run_cli(capsys, *command(folder, output))[2]


def test_a_merge_that_cannot_be_applied_is_refused(tmp_path, capsys):
    assert "--merge needs --lm" in run_cli(capsys, *training_command(tmp_path), "--steps", 1, "--merge", 3)[2]


def test_a_tower_learning_rate_that_is_not_applied_gets_a_warning(tmp_path, capsys):
    with pytest.warns(UserWarning, match="--tower-learning-rate has no effect without --train tower"):
        assert run_cli(capsys, *training_command(tmp_path), "--steps", 1, "--tower-learning-rate", 2e-5)[0] == 0
    status, _, err = run_cli(capsys, *training_command(tmp_path), "--steps", 2)  # the default is the same rate
    assert (status, "Resuming" in err) == (0, True)


def test_training_leaves_another_programs_files_alone(folder, tmp_path, capsys):
    for name in ("metrics.jsonl", "checkpoint.safetensors"):
        (tmp_path / name).write_text(content := '{"step": 1, "loss": 2.5}\n')
    status, _, err = run_cli(capsys, *command(folder, tmp_path))
    assert (status, name in err, (tmp_path / name).read_text()) == (1, True, content)
    (tmp_path / name).unlink()
    assert run_cli(capsys, *command(folder, tmp_path))[0] == 0
    assert (tmp_path / "metrics.1.jsonl").read_text() == content


def test_a_run_that_ended_before_its_first_checkpoint_starts_again(folder, tmp_path, capsys, monkeypatch):
    factors = iter([1, 1, torch.nan])
    scale_the_loss(monkeypatch, factors)
    assert (run_cli(capsys, *command(folder, tmp_path))[0], metrics(tmp_path, "step")) == (1, [1, 2])
    monkeypatch.undo()
    assert (run_cli(capsys, *command(folder, tmp_path, "--steps", 1))[0], metrics(tmp_path, "step")) == (0, [1])


def test_the_result_stores_its_sampling(folder, tmp_path, capsys):
    out = run_cli(capsys, *command(folder, tmp_path / "my vlm", "--steps", 1, "--fps", 0.5, "--skip-unchanged"))[1]
    assert shlex.split(out)[-2:] == ["--model", str(tmp_path / "my vlm")]
    assert Encoder.from_pretrained(tmp_path / "my vlm").sampling == Sampling(fps=0.5, skip_unchanged=True)
    assert Encoder.from_pretrained(tmp_path / "my vlm").encode(SAMPLE).grid_thw[:, 0].sum() == 3  # 6 s at 0.5 fps


def test_a_home_folder_that_the_shell_left_unexpanded(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert [run_cli(capsys, *command(folder, "~/run", "--steps", steps))[0] for steps in (1, 2)] == [0, 0]
    assert ([path.name for path in tmp_path.glob("[~r]*")], metrics(tmp_path / "run", "step")) == (["run"], [1, 2])
    assert "starts from" in run_cli(capsys, *command(folder, tmp_path / "run", "--model", "~/run"))[2]


def test_every_epoch_sees_every_sample_once():
    seen = [sample for step in range(5) for sample in batch_for(step, 10, 4, seed=0)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert seen[:10] != seen[10:]


@pytest.mark.parametrize("mode", ["projector", "tower"])
def test_toggle_holds_only_solved_samples_to_the_budget(folder, tmp_path, capsys, monkeypatch, mode):
    sizes, loss = [], answers.answer_loss

    def solving_the_video(vlm, rows, tokens):
        sizes.append(sorted(ids.count(vlm.prompts.image_token_id) for ids, _ in rows))
        lengths = [sum(token >= 0 for token in labels) for _, labels in rows]
        return loss(vlm, rows, tokens)[0], [length == max(lengths) for length in lengths]

    monkeypatch.setattr(answers, "answer_loss", solving_the_video)
    (folder / "toggle.jsonl").write_text("\n".join(json.dumps(LINES[0] | {"answer": a}) for a in ("A block", "No")))
    _, _, *options = command(folder, tmp_path, "--train", mode, "--batch-size", 2, "--toggle-every", 2)
    assert run_cli(capsys, "train", folder / "toggle.jsonl", *options, "--toggle-tokens", 12)[0] == 0
    (whole, _), (budgeted, _) = sizes[0], sizes[2]
    assert sizes == [[whole, whole]] * 2 + [[budgeted, whole]] * 2 + [[whole, whole]] * 2
    assert (budgeted <= 12 < whole, metrics(tmp_path, "budgeted")) == (True, [0, 0, 1, 1, 0, 0])


def test_an_answer_is_right_if_each_of_its_tokens_is_the_likeliest(tiny):
    vlm = VideoLM.attach(tiny, *tiny_language_model())
    prompt = vlm.prompts.tokenize([Message("user", ["Two and two?"])])
    ids = vlm.language_model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0].tolist()
    rows = [(each, [-100] * len(prompt) + each[len(prompt) :]) for each in (ids, ids[:-2], [*ids[:-1], ids[-1] + 1])]
    assert answers.answer_loss(vlm, rows, torch.empty(0, 24))[1] == [True, True, False]
