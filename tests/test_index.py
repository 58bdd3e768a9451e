"""Building an index, keeping it up to date, surviving failures, and searching it."""

import errno
import json
import os
import shutil
import signal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from PIL import Image

from helpers import CHECKPOINTS, K25, MEDIA, SAMPLE, assert_same_rows, noise, run_cli, run_python, small_config
from material import footage, photo, slide, write_video
from moonvit3d import Encoder, MoonViT3D, Sampling
from moonvit3d._utils.locking import exclusive_folder
from moonvit3d.index import build_index, parts, search, searching, store
from moonvit3d.inference.runner import Runner


@pytest.fixture
def library(tmp_path):
    folder = tmp_path / "my media"
    (folder / "отпуск 2024").mkdir(parents=True)
    for source, name in {"vfr.mp4": "a.mp4", "rotate_180.mov": "отпуск 2024/猫 [1].MOV", "exif_6.jpg": "B.JPG"}.items():
        shutil.copy(MEDIA / source, folder / name)
    for index in range(5):
        Image.fromarray(noise(30, 40 + index, seed=index)).save(folder / f"{index}.png")
    return folder


def test_the_rows_are_the_embeddings_and_any_reader_opens_them(library, tmp_path, tiny):
    folder = tmp_path / "index"
    report = build_index([library], folder, tiny, Sampling(fps=1))
    assert (report.indexed, report.rows, report.failures) == (8, 10, {})
    table = pd.read_parquet(folder)
    assert list(table) == ["path", "group", "start_seconds", "end_seconds", "embedding"]
    for path, rows in table.groupby("path"):
        expected = tiny.encode(path, Sampling(fps=1))
        assert rows["group"].tolist() == list(range(len(rows)))
        assert rows["end_seconds"].tolist() == expected.end_seconds.tolist()
        np.testing.assert_allclose(np.stack(rows["embedding"]), expected.vectors, atol=1e-6)
    assert pl.read_parquet(folder)["embedding"].to_numpy().shape == (10, 144)
    assert duckdb.sql(f"select count(*), max(len(embedding)) from '{folder}/*.parquet'").fetchall() == [(10, 144)]
    metadata = pq.read_schema(parts.list_parts(folder)[-1]).metadata
    assert (metadata[b"format_version"], json.loads(metadata[b"sampling"])) == (b"1", {"fps": 1})
    assert json.loads(metadata[b"model"])["fingerprint"] == tiny.model.identity.fingerprint


def test_small_inputs_share_passes(library, tmp_path, tiny, monkeypatch):
    passes, run_pass = [], Runner._run
    monkeypatch.setattr(Runner, "_run", lambda *a: passes.append(len(a[1])) or run_pass(*a))
    build_index(library, tmp_path / "index", tiny)
    assert sum(passes) == 12
    assert len(passes) <= 2


def test_ordinary_folders(library, tmp_path, tiny):
    (library / "notes.txt").write_text("not media")
    (library / "app.ts").write_text("const notMedia = true;")
    shutil.copy(MEDIA / "interlaced_mpeg2.ts", library / "tv.ts")
    (library / "._a.mp4").write_bytes(b"a resource fork")
    shutil.copytree(library / "отпуск 2024", library / ".thumbnails")
    (library / "отпуск 2024" / "loop").symlink_to(library)
    (library / "00 alias.mp4").symlink_to(library / "a.mp4")
    (library / "outside.png").symlink_to(MEDIA / "alpha.png")
    report = build_index([library, library / "a.mp4"], library / "index", tiny, progress=True)
    assert (report.indexed, report.ignored, report.failures) == (10, 2, {})
    assert str(library / "a.mp4") in set(pd.read_parquet(library / "index")["path"])


def test_bad_files_are_recorded_and_the_rest_go_on(library, tmp_path, capsys):
    damaged = bytearray(footage("bikes.mp4").read_bytes())
    damaged[400_000:460_000] = bytes(60_000)  # fails after several groups have been encoded
    (library / "1 damaged.mp4").write_bytes(damaged)
    shutil.copy(MEDIA / "truncated.jpg", library)
    (library / "dangling.mp4").symlink_to(library / "nowhere")
    (library / "itself.mp4").symlink_to(library / "itself.mp4")
    os.mkfifo(library / "pipe.mp4")
    shutil.copy(MEDIA / "grey.jpg", library / os.fsdecode(b"caf\xe9.jpg"))
    for _ in range(2):
        status, out, err = run_cli(capsys, "index", library, "-o", tmp_path / "index", "--model", K25)
        assert (status, err.count("failed: "), "6 failed; 12 rows" in out) == (3, 6, True)
    recorded = json.loads(pq.read_metadata(tmp_path / "index" / "part-000000.parquet").metadata[b"failures"])
    assert "damaged at" in recorded[str(library / "1 damaged.mp4")]
    assert not recorded.keys() & set(pd.read_parquet(tmp_path / "index")["path"])


def test_a_rerun_does_only_what_changed(library, tmp_path, tiny):
    folder = tmp_path / "index"
    build_index([library], folder, tiny)
    again = build_index([library], folder, tiny)
    assert (again.indexed, again.unchanged, again.removed) == (0, 8, 0)
    (library / "0.png").unlink()
    shutil.copy(MEDIA / "still.gif", library / "a.mp4")
    shutil.copy(MEDIA / "truncated.jpg", library / "B.JPG")
    shutil.copy(MEDIA / "vp8.webm", library)
    report = build_index([library], folder, tiny)
    assert (report.indexed, report.unchanged, report.removed, len(report.failures)) == (2, 5, 1, 1)
    build_index([library], tmp_path / "clean", tiny)
    assert_same_rows(folder, tmp_path / "clean")
    assert build_index([SAMPLE], folder, tiny).rows == report.rows + 3  # other paths add to it


def test_an_unplugged_drive_keeps_its_rows(library, tmp_path, tiny):
    rows = build_index([library], tmp_path / "index", tiny).rows
    library.rename(tmp_path / "unplugged")
    assert build_index([MEDIA / "grey.jpg"], tmp_path / "index", tiny).rows == rows + 1


def test_skipped_groups_extend_a_row(tmp_path, tiny):
    video = write_video(tmp_path / "slides.mp4", [slide(0)] * 12 + [slide(1)] * 7, fps=2)
    build_index([video], tmp_path / "index", tiny, Sampling(skip_unchanged=True))
    assert pd.read_parquet(tmp_path / "index")["end_seconds"].tolist() == [6, 9.5]


def test_refusals_leave_the_index_alone(library, tmp_path, tiny):
    folder = tmp_path / "index"
    build_index([library], folder, tiny)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match="fps=5"):
        build_index([library], folder, tiny, Sampling(fps=5))
    with pytest.raises(ValueError, match="kimi-k3-tiny"):
        build_index([library], folder, Encoder.from_pretrained(CHECKPOINTS / "kimi-k3-tiny"))
    with exclusive_folder(folder), pytest.raises(ValueError, match="another run"):
        build_index([library], folder, tiny)
    library.rename(tmp_path / "unplugged")
    with pytest.raises(ValueError, match="no such file or folder"):
        build_index([library], folder, tiny)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_someone_elses_parquet_is_refused(library, tmp_path, tiny):
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "part-000000.parquet")
    with pytest.raises(ValueError, match="not part of a moonvit3d index"):
        build_index([library], tmp_path, tiny)


KILL_AT_EVERY_WRITE = """
import os, pathlib, shutil, signal, sys, torch
torch.set_num_threads(1)  # so that it is safe to fork
from moonvit3d import Encoder
from moonvit3d.index import build_index, store
store._COMMIT_SECONDS, store.PART_ROWS = 0, 3
library, start, model = sys.argv[1:]
encoder = Encoder.from_pretrained(model, device="cpu")
for moment in range(1000):
    folder = shutil.copytree(start, f"{start}-killed-{moment}")
    if os.fork() == 0:
        countdown, replace = iter(range(moment)), pathlib.Path.replace
        def maybe_die():
            if next(countdown, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
        pathlib.Path.replace = lambda *paths: (maybe_die(), replace(*paths), maybe_die())
        build_index([library], folder, encoder)
        os._exit(0)
    print(status := os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    if status == 0:
        break
"""


@pytest.fixture
def outdated(library, tmp_path, tiny):
    """An index from before some files changed, beside a clean one of the files as they are now."""
    build_index([library / name for name in ("0.png", "1.png", "2.png", "a.mp4")], tmp_path / "index", tiny)
    (library / "0.png").unlink()
    shutil.copy(MEDIA / "one_fps.mp4", library / "a.mp4")
    build_index([library], tmp_path / "clean", tiny)
    return tmp_path / "index"


def test_kill_9_before_and_after_every_write(library, outdated, tmp_path, tiny):
    statuses = [int(line) for line in run_python("-c", KILL_AT_EVERY_WRITE, library, outdated, K25).stdout.split()]
    assert statuses[:-1] == [-signal.SIGKILL] * 16
    for folder in tmp_path.glob("index-killed-*"):
        build_index([library], folder, tiny)
        assert_same_rows(folder, tmp_path / "clean")
        assert sorted(folder.iterdir()) == parts.list_parts(folder)


@pytest.mark.parametrize("writes_that_fit", range(5))
def test_a_full_disk(library, outdated, tmp_path, tiny, writes_that_fit):
    room, fsync = iter(range(writes_that_fit)), os.fsync

    def filling_up(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", filling_up)
        patch.setattr(store, "_COMMIT_SECONDS", 0)
        build_index([library], outdated, tiny)
    build_index([library], outdated, tiny)
    assert_same_rows(outdated, tmp_path / "clean")


@pytest.fixture(scope="module")
def real_index(tmp_path_factory, siglip):
    folder = tmp_path_factory.mktemp("real")
    photo("astronaut.png").save(folder / "astronaut.jpg")
    build_index([SAMPLE, folder], folder / "index", siglip, Sampling(frames_per_group=1, max_patches=100))
    return folder / "index"


def test_text_search_merges_a_scene_into_one_moment(real_index, siglip):
    for text, moment in {"a cat": (0, 2), "a cup of coffee": (2, 4), "an astronaut": (0, 0)}.items():
        hits = search(real_index, text=text, top=3, encoder=siglip)
        assert (hits[0].start_seconds, hits[0].end_seconds) == moment
        assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
        assert len(hits) == 3


def test_search_on_the_command_line(real_index, tmp_path, capsys):
    photo("rocket.jpg").save(tmp_path / "like.png")
    arguments = "--like", tmp_path / "like.png", "--top", 2, "--json", "--sheet", tmp_path / "sheet.png"
    best, _ = json.loads(run_cli(capsys, "search", real_index, *arguments)[1])
    assert best == {"path": str(SAMPLE), "start_seconds": 4, "end_seconds": 6, "score": pytest.approx(0.9, abs=0.1)}
    red, _, blue = np.asarray(Image.open(tmp_path / "sheet.png"))[30:180, 20:300].mean((0, 1))
    assert blue > red + 15  # the evening sky behind the rocket


def test_searches_that_cannot_work(library, tmp_path, tiny, capsys):
    build_index([library], tmp_path / "index", tiny)
    assert "--like" in run_cli(capsys, "search", tmp_path / "index", "a cat")[2]
    assert "B.JPG" in run_cli(capsys, "search", tmp_path / "index", "--like", MEDIA / "exif_6.jpg", "--top", 1)[1]
    assert "one of the two" in run_cli(capsys, "search", tmp_path / "index")[2]
    assert "holds no index" in run_cli(capsys, "search", library, "a cat")[2]


def test_an_embedding_serves_as_the_example(library, tmp_path, tiny, capsys):
    build_index([library], tmp_path / "index", tiny)
    tiny.encode(library / "0.png", tokens=False).save(tmp_path / "like.safetensors")
    from_image, from_embedding = (
        run_cli(capsys, "search", tmp_path / "index", "--like", like, "--top", 1)
        for like in (library / "0.png", tmp_path / "like.safetensors")
    )
    assert from_embedding[:2] == from_image[:2]
    assert "1.000" in from_embedding[1]
    with pytest.raises(ValueError, match="Use that model"):
        search(tmp_path / "index", like=Encoder(MoonViT3D(small_config())).encode(library / "0.png"))


def test_a_retrained_model_does_not_pass_for_the_indexs_own(library, tmp_path):
    MoonViT3D(small_config()).save_pretrained(tmp_path / "model")
    build_index([library / "0.png"], tmp_path / "index", Encoder.from_pretrained(tmp_path / "model"))
    MoonViT3D(small_config()).save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="index again"):
        search(tmp_path / "index", like=library / "0.png")


def test_an_empty_index(tmp_path, tiny):
    assert build_index([tmp_path], tmp_path / "index", tiny).rows == 0
    assert search(tmp_path / "index", like=noise(28, 28)) == []


@pytest.mark.parametrize(
    "rewritten", [None, {}, {"compression": "none", "use_dictionary": False, "data_page_size": 4096}]
)
def test_the_scan_is_exact_however_a_part_was_written(tmp_path, tiny, monkeypatch, rewritten):
    settings, count = parts.Settings(tiny.model.identity, Sampling(), 48), parts.PART_ROWS + 300
    vectors = np.random.default_rng(0).standard_normal((count, 48), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    table = parts.Rows(np.arange(count, dtype=float), np.arange(count) + 1.0, vectors).to_table("a.mp4", settings)
    path = parts.part_path(tmp_path, 1)
    if rewritten is None:
        parts.write_part(path, table, settings)
        monkeypatch.setattr(pq.ParquetFile, "read_row_group", None)  # our own parts need no decoding
    else:
        pq.write_table(table, path, **rewritten)
    with path.open("rb") as file:
        np.testing.assert_allclose(parts.Part(file).score(vectors[-7]), vectors @ vectors[-7], atol=1e-6)
    assert searching.scan([path], settings, vectors[-7], 1)[0].start_seconds == count - 7
