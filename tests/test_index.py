"""Building an index, and keeping it up to date."""

import errno
import json
import os
import re
import shlex
import shutil
import unicodedata
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from PIL import Image

from helpers import CHECKPOINTS, K25, MEDIA, ROOT, SAMPLE, assert_same_rows, indexed_names, noise, run_cli, run_python
from material import footage, slide, write_video
from moonvit3d import Encoder, Sampling
from moonvit3d._utils.atomic import exclusive_folder
from moonvit3d.config import ModelIdentity
from moonvit3d.errors import MediaWarning
from moonvit3d.index import Index, build, build_index, encoding, store
from moonvit3d.index.header import IndexHeader
from moonvit3d.index.parts import Entry, IndexSettings, Record, Rows, Stamp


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
    metadata = pq.read_schema(folder / "part-000001.parquet").metadata
    assert metadata[b"format_version"] == b"4"
    assert json.loads(metadata[b"sampling"]) == {"fps": 1, "frames_apart": False}
    assert json.loads(metadata[b"model"])["fingerprint"] == tiny.model.identity.fingerprint


def test_small_inputs_share_batches(library, tmp_path, tiny):
    batches = []
    with tiny.model.tower.register_forward_hook(lambda *_: batches.append(1)):
        assert build_index(library, tmp_path / "index", tiny).rows == 12
    assert 1 <= len(batches) <= 2


def test_the_rows_do_not_depend_on_the_decoding_threads(library, tmp_path, capsys, monkeypatch):
    used, embed_each = [], encoding.embed_each
    monkeypatch.setattr(encoding, "embed_each", lambda *a, **k: used.append(k["workers"]) or embed_each(*a, **k))
    for workers in (1, 3):
        run_cli(capsys, "index", library, "-o", tmp_path / str(workers), "--model", K25, "--workers", workers)
    assert used == [1, 3]
    assert_same_rows(tmp_path / "1", tmp_path / "3", atol=0)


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
    assert "2 of other types (1 .ts, 1 .txt)" in str(report)
    assert str(library / "a.mp4") in set(pd.read_parquet(library / "index")["path"])


def test_system_folders_and_exclusions_are_passed_over(tmp_path, tiny, capsys):
    library, folder = tmp_path / "library", tmp_path / "index"
    system = ("@eaDir", "#recycle", "@Recycle", "$RECYCLE.BIN", "$Recycle.Bin", "#snapshot", "__MACOSX")
    for name in ("@home/kept.jpg", "a/Drafts/b/no.jpg", "a/no.JPEG", *(f"a/{each}/no.jpg" for each in system)):
        (library / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(MEDIA / "grey.jpg", library / name)
    run_cli(capsys, "index", library, "-o", folder, "--model", K25, "--exclude", "drafts", "--exclude", "a/*.jpeg")
    assert indexed_names(folder) == ["kept.jpg"]
    assert build_index(None, folder).rows == build_index(library, folder).rows == 1  # exclusions last
    with pytest.warns(UserWarning, match="is excluded"):
        assert build_index(library / "a/Drafts/b/no.jpg", folder).rows == 1
    (library / "shortcut.jpg").symlink_to(library / "a/Drafts/b/no.jpg")
    assert build_index(library, folder).rows == 1
    assert build_index(None, folder, include=["Drafts", "a/*.jpeg"]).rows == 3
    report = build_index(library, folder, exclude="drafts")
    assert (report.removed, report.unchanged, indexed_names(folder)) == (1, 2, ["kept.jpg", "no.JPEG"])
    assert build_index(library, folder, exclude=tmp_path.name).rows == 2  # a folder above the library
    assert Index(folder).info().exclusions == ["drafts", tmp_path.name.lower()]


@pytest.mark.parametrize(("stored", "typed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_folders_match_in_any_normal_form(tmp_path, tiny, stored, typed):
    (private := tmp_path / unicodedata.normalize(stored, "Privé")).mkdir()
    shutil.copy(MEDIA / "grey.jpg", private)
    for number, glob in enumerate(["PRIVÉ", "priv?", "*[é]", f"{tmp_path}/privé"]):
        build_index(tmp_path, folder := tmp_path / f".index-{number}", tiny)
        assert Index(folder).search(like=np.ones(144), under=tmp_path / unicodedata.normalize(typed, "Privé"))
        assert build_index(None, folder, exclude=unicodedata.normalize(typed, glob)).rows == 0


def test_camcorder_and_raw_stream_suffixes_are_found(tmp_path, tiny):
    names = ["a.MOD", "b.m2t", "c.265", "d.f4v"]
    for name in names:
        shutil.copy(MEDIA / "interlaced_mpeg2.ts", tmp_path / name)
    (tmp_path / "go.mod").write_text("module example")
    report = build_index(tmp_path, tmp_path / "index", tiny)
    assert (indexed_names(tmp_path / "index"), report.ignored, report.failures) == (names, 1, {})


def test_bad_files_are_recorded_and_the_rest_go_on(library, tmp_path, capsys):
    damaged = bytearray(footage("bikes.mp4").read_bytes())
    damaged[100_000:460_000] = bytes(360_000)  # fails after several groups have been encoded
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
    assert "damaged" in recorded[str(library / "1 damaged.mp4")].split(": ", 1)[1]
    assert not recorded.keys() & set(pd.read_parquet(tmp_path / "index")["path"])


def test_failures_are_kept_until_they_are_settled(library, tmp_path, tiny):
    folder, bad = tmp_path / "index", shutil.copy(MEDIA / "text.mp4", library / "bad.mp4")
    build_index(library, folder, tiny)
    assert build_index(SAMPLE, folder).failures == {}
    assert list(Index(folder).info().failures) == [str(bad)]
    shutil.copy(MEDIA / "vp8.webm", bad)
    build_index(library, folder)
    assert Index(folder).info().failures == {}


def test_warnings_are_stored_and_counted(library, tmp_path, tiny):
    pages = [Image.fromarray(noise(20, 20, seed=seed)) for seed in range(2)]
    pages[0].save(library / "scan.tif", save_all=True, append_images=pages[1:])
    with pytest.warns(MediaWarning, match="scan.tif: only the first of 2") as caught:
        report = build_index(library, tmp_path / "index", tiny)
    assert len(caught) == 1
    ((path, messages),) = report.warnings.items()
    assert (f"{path}: {messages[0]}", str(report)[:27]) == (str(caught[0].message), "9 indexed (1 with warnings)")

    renamed = (library / "scan.tif").rename(library / "letter.tif")
    build_index(library, tmp_path / "index")
    assert Index(tmp_path / "index").info().warnings == {str(renamed): messages}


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
    assert (report.indexed, report.unchanged, len(report.missing), len(report.failures)) == (2, 5, 1, 1)
    assert "B.JPG" in indexed_names(folder)  # nothing replaces its rows
    report = build_index([library], folder, tiny, prune=True)
    build_index([library], tmp_path / "clean", tiny)
    assert_same_rows(folder, tmp_path / "clean")
    assert build_index([SAMPLE], folder, tiny).rows == report.rows + 3  # other paths add to it


def test_a_rerun_takes_the_model_and_the_sampling_from_the_index(library, tmp_path, tiny, capsys, monkeypatch):
    folder = tmp_path / "index"
    build_index(library, folder, tiny, Sampling(max_patches=16))
    shutil.copy(SAMPLE, library)
    assert run_cli(capsys, "index", "-o", folder)[1].startswith("1 indexed, 8 unchanged")
    build_index(library, tmp_path / "clean", tiny, Sampling(max_patches=16))
    assert_same_rows(folder, tmp_path / "clean", atol=2e-2)  # the command may use bfloat16

    monkeypatch.setattr(Encoder, "from_pretrained", None)  # with nothing to do, no model is loaded
    defaults = "--fps", 2, "--frames-per-group", 4, "--start-seconds", 0
    assert run_cli(capsys, "index", library, "-o", folder, *defaults)[1].startswith("0 indexed, 9 unchanged")
    assert "max_patches=32" in run_cli(capsys, "index", library, "-o", folder, "--max-patches", 32)[2]


def test_an_unplugged_drive_keeps_its_rows_until_they_are_pruned(library, tmp_path, tiny, capsys):
    folder = tmp_path / "index"
    rows = build_index([library], folder, tiny).rows
    library.rename(tmp_path / "unplugged")
    assert build_index([MEDIA / "grey.jpg"], folder, tiny).rows == rows + 1
    assert build_index(None, folder).rows == rows + 1
    assert len(Index(folder).info().missing) == 8
    assert "8 removed" in run_cli(capsys, "index", "-o", folder, "--prune")[1]
    assert (indexed_names(folder), Index(folder).info().paths) == (["grey.jpg"], [str(MEDIA / "grey.jpg")])


@pytest.mark.parametrize("what_is_left", ["nothing", "an empty folder", "a dead link", "a stray file"])
@pytest.mark.parametrize("mounted", ["", "отпуск 2024"])
def test_a_folder_that_vanishes_keeps_its_rows(library, tmp_path, tiny, mounted, what_is_left):
    folder, point = tmp_path / "index", library / mounted
    build_index(library, folder, tiny)
    shutil.copytree(folder, tmp_path / "before")
    point.rename(tmp_path / "unplugged")
    if what_is_left == "a dead link":
        point.symlink_to(tmp_path / "nowhere")
    elif what_is_left != "nothing":
        point.mkdir()
    if what_is_left == "a stray file":
        shutil.copy(MEDIA / "grey.jpg", point)
    for paths in (None, library if os.path.lexists(library) else None, None):
        report = build_index(paths, folder)
        assert (report.removed, len(report.missing)) == (0, 1 if mounted else 8)
        assert "--prune" in str(report)

    shutil.rmtree(point, ignore_errors=True)
    point.unlink(missing_ok=True)
    (tmp_path / "unplugged").rename(point)
    report = build_index(library, folder, prune=True)
    assert (report.indexed, report.removed) == (0, what_is_left == "a stray file")
    assert_same_rows(folder, tmp_path / "before", atol=0)


def test_two_cards_at_one_path_keep_their_rows(tmp_path, tiny):
    point, folder, embedded = tmp_path / "card", tmp_path / "index", []
    for card in (0, 1):
        (tmp_path / str(card)).mkdir()
        for seed in (2 * card, 2 * card + 1):
            Image.fromarray(noise(20, 20, seed=seed)).save(tmp_path / str(card) / f"{seed}.png")
    for card in "0101":
        (tmp_path / card).rename(point)
        report = build_index(point, folder, tiny)
        embedded.append(report.indexed)
        point.rename(tmp_path / card)
    assert (embedded, report.rows, report.missing) == ([2, 2, 0, 0], 4, [str(point / "0.png"), str(point / "1.png")])
    assert "2 missing" in str(report)


def test_pruning_acts_only_under_the_paths_given(library, tmp_path, tiny):
    (drive := tmp_path / "drive").mkdir()
    shutil.copy(MEDIA / "grey.jpg", drive)
    build_index([library, drive], folder := tmp_path / "index", tiny)
    drive.rename(tmp_path / "unplugged")
    (library / "0.png").unlink()
    report = build_index(library, folder, prune=True)
    assert (report.removed, report.missing) == (1, [str(drive / "grey.jpg")])
    assert Index(folder).info().paths == [str(library), str(drive)]

    with pytest.raises(ValueError, match="no such file or folder"):
        build_index(tmp_path / "a typing error", folder, prune=True)
    assert (build_index(drive, folder, prune=True).removed, Index(folder).info().paths) == (1, [str(library)])


def test_the_hint_gives_a_command_for_each_root(library, tmp_path, tiny, capsys):
    (drive := tmp_path / "drive").mkdir()
    shutil.copy(MEDIA / "grey.jpg", drive)
    build_index([library, drive], folder := tmp_path / "index", tiny)
    drive.rename(tmp_path / "unplugged"), (library / "0.png").unlink(), (library / "1.png").unlink()
    hints = [line.strip().split(": ", 1) for line in str(build_index(None, folder)).splitlines()[2:]]
    commands = [[word.strip('"') for word in shlex.split(hint, posix=os.name != "nt")] for _, hint in hints]
    assert [count for count, _ in hints] == ["2 file(s)", "1 file(s)"]
    assert commands == [["moonvit3d", "index", str(root), "-o", str(folder), "--prune"] for root in (library, drive)]
    assert "2 removed" in run_cli(capsys, *commands[0][1:])[1]
    about = Index(folder).info()
    assert (about.paths, about.missing) == ([str(library), str(drive)], [str(drive / "grey.jpg")])


def test_a_run_leaves_changed_files_outside_its_paths_alone(library, tmp_path, tiny):
    build_index([library, SAMPLE], folder := tmp_path / "index", tiny)
    shutil.copytree(folder, tmp_path / "before")
    shutil.copy(MEDIA / "grey.jpg", library / "0.png")  # as if another card were mounted
    shutil.copy(library / "1.png", library / "2.png")
    os.utime(library / "3.png", (0, 0))
    report = build_index(SAMPLE, folder, prune=True)
    assert (report.indexed, report.reused, report.missing) == (0, 0, [str(library / "0.png"), str(library / "2.png")])
    assert_same_rows(folder, tmp_path / "before", atol=0)
    report = build_index(library, folder, tiny)
    assert (report.indexed, report.reused, report.missing) == (1, 1, [])


def test_load_options_may_name_a_revision(library, tmp_path, tiny, monkeypatch):
    asked = []
    monkeypatch.setattr(Encoder, "from_pretrained", lambda _, **options: asked.append(options) or tiny)
    build_index(library / "0.png", tmp_path / "index", "some/model", load_options={"revision": "v2"})
    assert asked == [{"revision": "v2"}]


def test_a_deleted_folder_is_pruned_through_a_link_to_its_parent(library, tmp_path, tiny):
    build_index(library, tmp_path / "index", tiny)
    (tmp_path / "link").symlink_to(library)
    shutil.rmtree(library / "отпуск 2024")
    assert build_index(tmp_path / "link" / "отпуск 2024", tmp_path / "index", prune=True).removed == 1


def test_the_new_place_of_a_model_is_saved(library, tmp_path):
    build_index(library, tmp_path / "index", model := shutil.copytree(K25, tmp_path / "model"))
    moved = model.rename(tmp_path / "moved")
    assert build_index(None, tmp_path / "index", moved).indexed == 0
    assert Index(tmp_path / "index").info().model.source == str(moved)


def test_an_index_keeps_the_attention_that_it_was_built_with(library, tmp_path, tiny):
    apart = Encoder.from_pretrained(K25, device="cpu", frames_apart=True)
    build_index(library, tmp_path / "index", apart)
    build_index(SAMPLE, tmp_path / "index", tiny)
    build_index([library, SAMPLE], tmp_path / "clean", apart)
    assert_same_rows(tmp_path / "index", tmp_path / "clean")


def test_builds_in_two_threads_leave_the_warning_filters_alone(library, tmp_path, tiny):
    build_index(library, tmp_path / "first", tiny)  # importing a library may add a filter
    before = list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda name: build_index(library, tmp_path / name, tiny).indexed, "ab")) == [8, 8]
    assert warnings.filters == before
    assert not [path for path in (ROOT / "moonvit3d").rglob("*.py") if "catch_warnings" in path.read_text("utf-8")]


def test_indexing_with_stdout_closed(library, tmp_path):
    command = "-m", "moonvit3d", "index", library, "-o", tmp_path / "index", "--model", K25
    run_python(*command, preexec_fn=lambda: os.close(1))
    assert Index(tmp_path / "index").info().files == 8


def test_a_touched_file_that_cannot_be_read_keeps_its_rows(library, tmp_path, tiny, monkeypatch):
    rows, opening = build_index(library, tmp_path / "index", tiny).rows, Path.open

    def refusing(path, *arguments, **options):
        if path.name == "a.mp4":
            raise OSError(errno.EIO, "Input/output error")
        return opening(path, *arguments, **options)

    os.utime(library / "a.mp4", (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refusing)
        report = build_index(library, tmp_path / "index", prune=True)
    assert (report.rows, list(report.failures)) == (rows, [str(library / "a.mp4")])
    assert (build_index(library, tmp_path / "index").indexed, Index(tmp_path / "index").info().failures) == (0, {})


def test_a_read_only_index(library, tmp_path, tiny, monkeypatch):
    def refuse(folder):
        raise OSError(errno.EROFS, "Read-only file system")  # permissions do not stop root

    build_index(library, tmp_path / "index", tiny)
    monkeypatch.setattr(build, "exclusive_folder", refuse)
    monkeypatch.setattr(os, "fsync", None)  # nothing is written
    assert build_index(library, tmp_path / "index").unchanged == 8
    with pytest.raises(OSError, match=r"cannot be written \(Read-only file system\), and there is work"):
        build_index(SAMPLE, tmp_path / "index")


def test_reading_an_index_imports_no_torch(library, tmp_path, tiny):
    build_index(library, tmp_path / "index", tiny)
    np.save(tmp_path / "query.npy", np.ones(144))
    for command in (["info", "index"], ["index", library, "-o", "index"], ["search", "index", "--like", "query.npy"]):
        imported = run_python("-X", "importtime", "-m", "moonvit3d", *command, cwd=tmp_path).stderr
        assert not re.search(r"\| +(torch|pandas|transformers)$", imported, re.MULTILINE)


def test_a_commit_costs_what_it_adds(tmp_path, monkeypatch):
    written, write_part = [], store.write_part

    def counting(path, settings, entries, **values):
        written.append(40 * len(entries))
        write_part(path, settings, entries, **values)

    monkeypatch.setattr(store, "write_part", counting)
    header = IndexHeader(tmp_path, IndexSettings(ModelIdentity("test"), Sampling(), 2))
    entry = Entry(Record(Stamp(0, 0)), Rows(np.zeros(40), np.zeros(40), np.ones((40, 2), np.float32)))
    for run in range(64):
        writing = store.Store(header)
        writing.put(f"/{run}.mp4", entry)
        writing.commit()
    assert (max(written), sum(written), len(writing.rows)) == (640, 3 * 64 * 40, 4)


def test_info(library, tmp_path, tiny, capsys):
    folder = tmp_path / "index"
    shutil.copy(MEDIA / "text.mp4", library / "bad\x1b[2J.mp4")
    build_index(library, folder, tiny, Sampling(fps=1))
    (library / "0.png").unlink()
    about = json.loads(run_cli(capsys, "info", folder, "--json")[1])
    assert (about["format_version"], about["files"], about["rows"], about["sampling"]["fps"]) == (4, 8, 10, 1)
    assert about["size_bytes"] == sum(path.stat().st_size for path in folder.iterdir())
    assert about["missing"] == [str(library / "0.png")]
    assert list(about["failures"]) == [str(library / "bad\x1b[2J.mp4")]
    text = run_cli(capsys, "info", folder)[1]
    assert all(fact in text for fact in ("kimi-k25-tiny", "fps=1", "bad\\x1b[2J.mp4", "0.png"))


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
