"""Saving that is interrupted or runs out of room, odd paths, and files that change after they were read."""

import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from helpers import DATA, K25, MEDIA, noise, run_cli, run_python, tiny_siglip, training_command
from moonvit3d import CheckpointError, Embedding, Encoder
from moonvit3d._utils.atomic import atomic_file, exclusive_folder
from moonvit3d.vlm import VideoLM

VLM = DATA / "formats" / "pair-v1"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "metrics.jsonl")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def zero_in_place(paths):
    """As `cp` does, keeping the inode. A mapped tensor would show it, where truncating would kill the test run."""
    for path in paths:
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))


def test_an_embedding_does_not_depend_on_its_file(tmp_path, tiny):
    (original := tiny.encode(noise(56, 56))).save(path := tmp_path / "e.safetensors")
    loaded = Embedding.load(path)
    zero_in_place([path])
    assert all(
        torch.equal(getattr(loaded, name), getattr(original, name)) for name in ("tokens", "vectors", "grid_thw")
    )


@pytest.mark.parametrize("resaved", [False, True])
def test_a_text_encoder_does_not_depend_on_its_file(tmp_path, resaved):
    tiny_siglip(folder := tmp_path / "source")
    if resaved:
        Encoder.from_pretrained(folder).save_pretrained(folder := tmp_path / "saved")
    used, unused = Encoder.from_pretrained(folder), Encoder.from_pretrained(folder)
    expected = used.encode_text("a cat")

    zero_in_place(folder.rglob("*.safetensors"))
    assert torch.equal(used.encode_text("a cat"), expected)
    for encoder in (unused, used):  # the rows of new tokens are still in the file
        with pytest.raises(CheckpointError, match=r"model\.safetensors: .*(has changed|checksum)"):
            encoder.encode_text("a dog")


def test_a_language_model_does_not_depend_on_its_file(tmp_path):
    model = VideoLM.from_pretrained(shutil.copytree(VLM, tmp_path / "vlm"), device="cpu").language_model
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    zero_in_place(tmp_path.rglob("*.safetensors"))
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_training_knows_its_media_by_content(tmp_path, capsys):
    for name, source in (("cats", "grey.jpg"), ("dogs", "progressive.jpg"), ("moved", "grey.jpg")):
        (tmp_path / name).mkdir()
        shutil.copy(MEDIA / source, tmp_path / name / "0.jpg")
    assert run_cli(capsys, *training_command(tmp_path, "cats/0.jpg"), "--steps", 1)[0] == 0
    assert "a run with other media" in run_cli(capsys, *training_command(tmp_path, "dogs/0.jpg"), "--steps", 2)[2]
    assert run_cli(capsys, *training_command(tmp_path, "moved/0.jpg"), "--steps", 2)[0] == 0


@pytest.mark.parametrize("renames", range(4))
def test_ctrl_c_during_the_last_save_lets_it_finish(tmp_path, capsys, monkeypatch, renames):
    command, replace, calls = (*training_command(tmp_path), "--steps", 1), Path.replace, []

    def interrupted(staged, target):
        if "moonvit3d-partial" not in str(target) and (calls or target.name == "config.json"):
            calls.append(target)
            if len(calls) == renames + 1:
                raise KeyboardInterrupt
        return replace(staged, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    assert run_cli(capsys, *command)[0] == 130
    interrupted_run = contents(tmp_path / "run")
    assert run_cli(capsys, *command)[0] == 0
    assert contents(tmp_path / "run") == interrupted_run


@pytest.mark.parametrize("absent", ["config.json", "model.safetensors", "processor_config.json", "*.json"])
def test_the_same_command_finishes_half_a_save(tmp_path, capsys, absent):
    train = *training_command(tmp_path), "--steps", 1
    for command, folder in ((train, tmp_path / "run"), (("extract", K25, tmp_path / "tower"), tmp_path / "tower")):
        assert run_cli(capsys, *command)[0] == 0
        whole = contents(folder)
        for path in folder.glob(absent):
            path.unlink()

        assert run_cli(capsys, *command)[0] == 0
        assert contents(folder) == whole


KILLED_WHILE_SAVING = """
import os, pathlib, signal, sys
from moonvit3d import Embedding, MoonViT3D
model, embedding = MoonViT3D.from_pretrained(sys.argv[1]), Embedding.load(sys.argv[2])
def saves():
    yield lambda: model.save_pretrained("new")
    yield lambda: model.save_pretrained("old")
    yield lambda: embedding.save("e.safetensors")
for save in saves():
    if os.fork() == 0:
        replace = pathlib.Path.replace
        def dying(staged, target):
            if target.suffix == ".json" or "partial" in str(target):
                return replace(staged, target)
            os.kill(os.getpid(), signal.SIGKILL)
        pathlib.Path.replace = pathlib.Path.rename = dying
        save()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_rerun_clears_what_a_kill_left(tmp_path, tiny):
    model, embedding = DATA / "formats" / "model-v1", DATA / "formats" / "embedding-v1.safetensors"
    tiny.save_pretrained(tmp_path / "old")
    statuses = run_python("-c", KILLED_WHILE_SAVING, model, embedding, cwd=tmp_path).stdout.split()
    assert (statuses, len(list(tmp_path.rglob(".*-partial")))) == ([str(-signal.SIGKILL)] * 3, 3)
    with pytest.raises(CheckpointError, match="checksum"):  # a new config beside old weights
        Encoder.from_pretrained(tmp_path / "old")

    for name in ("new", "old"):
        Encoder.from_pretrained(model).save_pretrained(tmp_path / name)
    Embedding.load(embedding).save(tmp_path / "e.safetensors")
    assert contents(tmp_path / "old") == contents(tmp_path / "new")
    assert not list(tmp_path.rglob(".*"))


def test_locking_a_folder_spares_the_saves_of_other_runs(tmp_path):
    (killed := tmp_path / ".01234567.moonvit3d-partial").mkdir()
    (killed / "half").touch()
    with atomic_file(tmp_path / "child" / "a") as below, atomic_file(tmp_path / "b") as beside:
        below.write_text("a"), beside.write_text("b")
        with exclusive_folder(tmp_path):
            assert [path.is_file() for path in tmp_path.glob(".*-lock")] == [True]
    assert contents(tmp_path) == {Path("child/a"): b"a", Path("b"): b"b"}


def test_saves_to_one_path_take_turns(tmp_path):
    def save(number):
        with atomic_file(tmp_path / "file") as staged:
            staged.write_text(str(number) * 1000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, [1, 2, 3, 4] * 20))
    assert [len(set(path.read_text())) for path in tmp_path.iterdir()] == [1]


@contextmanager
def file_size_limit(size):
    """Larger writes fail in the kernel, as on a full disk, whichever library makes them."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("weights", ["model.safetensors", "tokenizer.json"])
def test_a_full_disk_in_the_last_save(tmp_path, capsys, weights):
    command, run = (*training_command(tmp_path), "--steps", 1), tmp_path / "run"
    assert run_cli(capsys, *command)[0] == 0
    whole = contents(run)
    with file_size_limit((run / weights).stat().st_size - 1):
        status, _, err = run_cli(capsys, *command)
    assert (status, f"{run}: cannot be written" in err.splitlines()[-1]) == (1, True)
    assert contents(run) == whole


def test_saving_over_a_vlm_drops_its_stale_files_only(tmp_path):
    vlm = VideoLM.from_pretrained(shutil.copytree(VLM, tmp_path, dirs_exist_ok=True))
    (notes := tmp_path / "language_model" / "notes.txt").touch()
    vlm.tokenizer.chat_template = "{{ messages }}"
    vlm.save_pretrained(tmp_path)
    assert list(notes.parent.iterdir()) == [notes] and not (tmp_path / "video_lm.json").exists()
    VideoLM.from_pretrained(VLM).save_pretrained(tmp_path)
    assert (VideoLM.from_pretrained(tmp_path).tokenizer.chat_template, notes.exists()) == (None, True)


def test_paths_that_are_not_utf8(tmp_path, capsysbinary):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    tiny_siglip(tmp_path / "siglip")
    expected = Encoder.from_pretrained(tmp_path / "siglip").encode_text("a cat")
    status, out, _ = run_cli(capsysbinary, "extract", shutil.move(tmp_path / "siglip", folder), folder / "saved")
    assert (status, b"caf\xe9/saved" in out) == (0, True)
    encoder = Encoder.from_pretrained(folder / "saved")
    assert torch.equal(encoder.encode_text("a cat"), expected)

    encoder.encode(noise(16, 16)).save(folder / "e.safetensors")
    assert Embedding.load(folder / "e.safetensors").model == encoder.model.identity
    VideoLM.from_pretrained(VLM).save_pretrained(folder / "vlm")
    assert VideoLM.from_pretrained(folder / "vlm").tokenizer.encode("a cat")


def test_text_that_is_not_utf8(tmp_path):
    tiny_siglip(tmp_path)
    with pytest.raises(ValueError, match="Pass it as UTF-8"):
        Encoder.from_pretrained(tmp_path).encode_text(os.fsdecode(b"caf\xe9"))
