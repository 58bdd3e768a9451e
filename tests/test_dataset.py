"""`embed` on several files, a folder or a CSV file."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from helpers import DATA, K25, MEDIA, SAMPLE, TINY_SIGLIP, edit_json, noise, run_cli
from moonvit3d import Clip, Embedding, Encoder, Sampling, embed_dataset
from moonvit3d._utils.atomic import exclusive_folder
from moonvit3d.inference import dataset


def picture(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(28, 28, seed=seed)).save(path, "PNG")
    return path


def read(folder):
    return pd.read_csv(folder / "vectors.csv", keep_default_na=False), np.load(folder / "vectors.npy")


def assert_is_right(folder, encoder, paths):
    table, matrix = read(folder)
    assert (table["row"].tolist(), table["path"].tolist()) == (list(range(len(paths))), list(map(str, paths)))
    expected = torch.stack([each.vector for each in encoder.encode(list(paths))]).numpy()
    np.testing.assert_allclose(matrix, expected, atol=1e-5, rtol=0, strict=True)
    assert np.array_equal(matrix, [Embedding.load(folder / name).vector.numpy() for name in table["embedding"]])


def counts(report):
    return report.embedded, report.unchanged, len(report.failures), report.rows


def test_a_folder_becomes_a_matrix_and_a_bad_file_is_named(tmp_path, capsys, tiny):
    clips, out = tmp_path / "clips", tmp_path / "clips/out"
    good = [picture(clips / "a/x.png"), picture(clips / "b/x.png"), picture(clips / "c/x.png", 1)]
    good += [picture(clips / f"{'猫' * 80}.png", 2), shutil.copy(MEDIA / "vfr.mp4", tmp_path)]
    (clips / "b/broken.mp4").write_text("no video")
    (clips / "notes.txt").touch()
    for summary in ("5 embedded, 0 unchanged, 2 failed; 5 rows", "0 embedded, 5 unchanged, 2 failed; 5 rows"):
        status, printed, errors = run_cli(capsys, "embed", clips, good[-1], "gone.mp4", "-o", out, "--model", K25)
        assert (status, summary in printed, "broken.mp4" in errors, "gone.mp4" in errors) == (3, True, True, True)
    assert_is_right(out, tiny, good)
    assert len(set(read(out)[0]["embedding"])) == len(list((out / "embeddings").iterdir())) == 5
    assert Embedding.load(out / read(out)[0]["embedding"][0]).tokens is not None


def test_a_csv_keeps_its_order_and_columns_and_its_text_stays_text(tmp_path, tiny):
    first, second = picture(tmp_path / "=b.png"), picture(tmp_path / "a.png", 1)
    rows = ["Label;path;row;=note", "café, small;=b.png;-1.5;=1+1", ";a.png;2;@home", "x;gone.png", "-x;=b.png;3"]
    (tmp_path / "list.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    report = embed_dataset(tmp_path / "list.csv", tmp_path / "out", tiny, tokens=False)
    assert (counts(report), "line 4: gone.png" in report.failures[0]) == ((2, 0, 1, 3), True)
    assert_is_right(tmp_path / "out", tiny, [first, second, first])
    assert read(tmp_path / "out")[0].iloc[:, 3:].to_dict("list") == {
        "Label": ["café, small", "", "'-x"],
        "input_row": [-1.5, 2, 3],
        "'=note": ["'=1+1", "'@home", ""],
    }
    assert (tmp_path / "out/vectors.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with pytest.raises(ValueError, match="would overwrite an input"):
        embed_dataset(tmp_path / "out/vectors.csv", tmp_path / "out", tiny)


def test_a_rerun_embeds_only_what_is_new_changed_or_damaged(tmp_path, tiny, monkeypatch):
    clips, out = tmp_path / "clips", tmp_path / "out"
    paths = [picture(clips / f"{seed}.png", seed) for seed in range(5)]
    embed_dataset(clips, out, tiny)
    with monkeypatch.context() as patch:
        patch.delattr(dataset, "_digest")  # no input is read
        assert counts(embed_dataset(clips, out, tiny)) == (0, 5, 0, 5)

    picture(paths[0], 9), os.utime(paths[1], (0, 0)), paths.append(picture(clips / "5.png", 5))
    damaged = out / read(out)[0]["embedding"][2]
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    assert counts(embed_dataset(clips, out, tiny)) == (3, 3, 0, 6)
    assert_is_right(out, tiny, paths)
    assert len(list((out / "embeddings").iterdir())) == 6

    assert counts(embed_dataset(paths[3:1:-1], out, tiny)) == (0, 2, 0, 2)
    assert_is_right(out, tiny, paths[3:1:-1])
    assert counts(embed_dataset(clips.rename(tmp_path / "moved"), out, tiny)) == (0, 6, 0, 6)


def test_a_file_that_changes_during_the_run_is_not_stored_under_its_old_content(tmp_path, tiny, monkeypatch):
    path, embed_each = picture(tmp_path / "a.png"), dataset.embed_each
    with monkeypatch.context() as patch:
        patch.setattr(dataset, "embed_each", lambda *a, **k: os.utime(picture(path, 1), (0, 0)) or embed_each(*a, **k))
        assert "changed during the run" in embed_dataset(path, tmp_path / "out", tiny).failures[0]
    embed_dataset(picture(path), tmp_path / "out", tiny)
    assert_is_right(tmp_path / "out", tiny, [path])


def test_a_killed_run_is_resumed(tmp_path, tiny):
    paths, out = [picture(tmp_path / f"clips/{seed:03}.png", seed) for seed in range(150)], tmp_path / "out"
    command = [sys.executable, "-m", "moonvit3d", "embed", tmp_path / "clips", "-o", out, "--model", K25]
    with subprocess.Popen([*command, "--device", "cpu"]) as process:
        while process.poll() is None and not any(out.glob("embeddings/*.safetensors")):
            time.sleep(0.002)
        process.kill()
    done = len(list(out.glob("embeddings/*.safetensors")))
    assert 0 < done < 150
    assert counts(embed_dataset(tmp_path / "clips", out, tiny)) == (150 - done, done, 0, 150)
    assert_is_right(out, tiny, paths)
    assert not list(out.rglob(".*"))


def test_files_are_decoded_in_child_processes(tmp_path, tiny, monkeypatch):
    path = picture(tmp_path / "a.png")
    monkeypatch.delattr(Image, "open")
    assert counts(embed_dataset(path, tmp_path / "out", tiny)) == (1, 0, 0, 1)


def test_other_settings_are_refused_and_change_nothing(tmp_path, tiny):
    path, out = picture(tmp_path / "a.png"), tmp_path / "out"
    assert counts(embed_dataset(path, out, tiny, Sampling(fps=3))) == (1, 0, 0, 1)
    shutil.rmtree(out / "embeddings")  # without embeddings, there is nothing to disagree with
    embed_dataset(path, out, tiny)
    before = {file: file.read_bytes() for file in out.rglob("*.*")}
    for encoder, options in [
        (Encoder.from_pretrained(TINY_SIGLIP, device="cpu"), {}),
        (Encoder.from_pretrained(K25, device="cpu", dtype="bfloat16"), {}),
        (tiny, {"sampling": Sampling(fps=1)}),
        (tiny, {"tokens": False}),
    ]:
        with pytest.raises(ValueError, match=r"was made by .* Use the same options"):
            embed_dataset(path, out, encoder, **options)
    with exclusive_folder(out), pytest.raises(ValueError, match="another run"):
        embed_dataset(path, out, tiny)
    assert before == {file: file.read_bytes() for file in out.rglob("*.*")}

    edit_json(out / "dataset.json", lambda values: values.update(format_version=2))
    with pytest.raises(ValueError, match="Upgrade moonvit3d"):
        embed_dataset(path, out, tiny)
    (out / "dataset.json").write_text('{"my": "own"}')
    with pytest.raises(ValueError, match="was not written by"):
        embed_dataset(path, out, tiny)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["empty", "-o", "out"], "no image or video"),
        (["gone", "gone too", "-o", "out"], "no such file"),
        ([SAMPLE, SAMPLE, "-o", "out.npy"], "Give a folder's name"),
        ([SAMPLE, SAMPLE, "-o", "mine/vectors.csv"], "is not a folder"),
        ([SAMPLE, SAMPLE, "-o", "out.csv"], "Give a folder's name"),
        ([SAMPLE, "-o", "out.NPZ"], "writes no .NPZ files"),
        ([SAMPLE, "-o", "out.csv"], "writes no .csv files"),
        ([SAMPLE, SAMPLE, "-o", "mine"], "holds vectors.csv"),
        ([SAMPLE, "mine/vectors.csv", "-o", "out"], "the only input"),
        (["mine/vectors.csv", "-o", "out"], "no header with a column 'path'"),
    ],
)
def test_what_is_refused_before_the_model_loads(tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir(), (tmp_path / "mine").mkdir(), (tmp_path / "mine/vectors.csv").write_text("mine")
    status, _, errors = run_cli(capsys, "embed", *arguments, "--model", "empty")
    assert (status, message in errors, len(list(tmp_path.rglob("*")))) == (1, True, 3), errors


def test_one_input_gives_a_numpy_file_or_with_a_slash_a_data_set(tmp_path, capsys, tiny):
    common = "embed", MEDIA / "vfr.mp4", "--model", K25, "--device", "cpu", "-o"
    assert run_cli(capsys, *common, tmp_path / "v.npy")[0] == run_cli(capsys, *common, f"{tmp_path}/out/")[0] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), tiny.encode(common[1]).vector.numpy(), strict=True)
    assert_is_right(tmp_path / "out", tiny, [MEDIA / "vfr.mp4"])


def test_format_version_1(tmp_path):
    out = shutil.copytree(DATA / "formats/dataset-v1", tmp_path / "out")
    stored, paths = np.load(out / "vectors.npy"), [MEDIA / "grey.jpg", MEDIA / "vfr.mp4"]
    encoder = Encoder.from_pretrained(DATA / "formats/model-v1", device="cpu")
    assert counts(embed_dataset(paths, out, encoder, tokens=False)) == (0, 2, 0, 2)
    assert np.array_equal(np.load(out / "vectors.npy"), stored)
    assert_is_right(out, encoder, paths)


def test_an_empty_folder_fails_and_other_types_are_counted(tmp_path, capsys):
    clips, empty = picture(tmp_path / "clips/inner/a.png").parents[1], tmp_path / "mount point"
    empty.mkdir(), (clips / "b.braw").touch(), (clips / "c").touch()
    for _ in range(2):  # the output is not counted
        status, printed, errors = run_cli(
            capsys, "embed", clips, clips / "inner", empty, "-o", clips / "out", "--model", K25
        )
        assert (status, f"{empty}: holds no image" in errors, "1 failed; 1 rows" in printed) == (3, True, True)
        assert printed.endswith("Passed over 2 of other types: 1 .braw, 1 without a suffix\n")


def test_what_is_no_whole_file_is_refused_by_name(tmp_path, tiny):
    frames, table = torch.rand(4, 3, 28, 28), pd.DataFrame({"path": [SAMPLE], "End_Seconds": [1]})
    table.to_csv(listed := tmp_path / "list.csv")
    for inputs, message in [
        ([frames], "not a Tensor"),
        ([Clip(frames)], "not a Clip"),
        (Clip(frames), "not a Clip"),
        (table, "not a table"),
        (listed, "end_seconds cannot be set for each row"),
    ]:
        with pytest.raises(ValueError, match=message):
            embed_dataset(inputs, tmp_path / "out", tiny)
