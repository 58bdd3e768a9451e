"""An index loses nothing to kills, damage, crashing decoders or other processes."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import count

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from PIL import Image

from helpers import DATA, K25, MEDIA, ROOT, SAMPLE, assert_same_rows, noise, run_python
from moonvit3d import Sampling
from moonvit3d._utils.atomic import exclusive_folder
from moonvit3d.config import ModelIdentity
from moonvit3d.index import Index, build_index, encoding, hits, scanning, search, store
from moonvit3d.index.header import HEADERS, IndexHeader
from moonvit3d.index.parts import Entry, IndexSettings, Record, Rows, Stamp

QUERY = np.ones(144)


@pytest.fixture
def index(library, tmp_path, tiny, monkeypatch):
    """Of several parts, beside a copy called `clean`."""
    monkeypatch.setattr(store, "PART_ROWS", 4)
    build_index(library, tmp_path / "index", tiny)
    shutil.copytree(tmp_path / "index", tmp_path / "clean")
    return tmp_path / "index"


def every_hit(folder):
    return search(folder, like=QUERY, top=1000, missing=True)


def test_kills_at_every_write_and_random_histories_end_with_the_rows_of_a_clean_build(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    stopped = json.loads(run_python(ROOT / "tests" / "index_runs.py", tmp_path, 8, env=environment).stdout)
    assert min(stopped.values()) >= 5


def test_old_rows_stay_until_their_replacements_are_committed(index, library, tiny, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    before = every_hit(index)
    for number in range(5):
        Image.fromarray(noise(20, 20, seed=number)).save(library / f"{number}.png")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(encoding, "encode_pieces", interrupted)
        build_index([library, SAMPLE], index, tiny)
    assert [replace(hit, missing=False) for hit in every_hit(index)] == before
    assert build_index([library, SAMPLE], index, tiny).indexed == 6


@pytest.mark.parametrize("writes_that_fit", range(5))
def test_a_full_disk(index, library, tmp_path, tiny, writes_that_fit):
    (library / "0.png").unlink()
    shutil.copy(MEDIA / "one_fps.mp4", library / "a.mp4")
    shutil.copy(MEDIA / "grey.jpg", library)
    room, fsync = iter(range(writes_that_fit)), os.fsync

    def filling_up(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", filling_up)
        patch.setattr(store, "COMMIT_SECONDS", 0)
        build_index(library, index, tiny, prune=True)
    build_index(library, index, tiny, prune=True)
    build_index(library, tmp_path / "fresh", tiny)
    assert_same_rows(index, tmp_path / "fresh")


def test_a_search_during_a_build_finds_every_file(index, library, tiny, monkeypatch):
    def rebuild():
        for seed in range(4):
            for number in range(5):
                Image.fromarray(noise(20 + seed, 20, seed=number)).save(library / f"{number}.png")
            assert build_index(library, index, tiny).indexed == 5

    monkeypatch.setattr(store, "COMMIT_SECONDS", 0)
    paths, searches = {hit.path for hit in every_hit(index)}, 0
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(rebuild)
        while not building.done():
            assert {hit.path for hit in every_hit(index)} == paths
            about = Index(index).info()
            assert (about.files, about.damaged_parts) == (8, [])
            searches += 1
        building.result()
    assert searches > 4


def test_no_overwritten_bytes_go_unnoticed(index):
    part, before = index / "part-000001.parquet", every_hit(index)
    content, rng, stopped = part.read_bytes(), np.random.default_rng(0), 0
    for offset in range(0, len(content) - 64, 61):
        part.write_bytes(content[:offset] + rng.bytes(64) + content[offset + 64 :])
        assert Index(index).info().damaged_parts == [part.name]
        try:
            assert every_hit(index) == before  # the rows are whole
        except ValueError as error:
            stopped += "part-000001.parquet: is damaged" in str(error)
    assert stopped > 50


@pytest.mark.parametrize("kept", [0, 0.5, 1], ids=["emptied", "cut short", "overwritten"])
def test_a_damaged_part_is_named_and_only_its_files_are_redone(index, library, tmp_path, kept):
    part = index / "part-000001.parquet"
    files, content = pd.read_parquet(part)["path"].nunique(), part.read_bytes()
    part.write_bytes(content := (content[:900] + b"\xff" * 4 + content[904:])[: int(kept * len(content))])
    with pytest.raises(ValueError, match=part.name):
        every_hit(index)
    assert Index(index).info().damaged_parts == [part.name]
    report = build_index(SAMPLE, index)  # also on other paths
    assert report.indexed == (1 if kept == 1 else files) + 1
    assert [path.read_bytes() for path in report.set_aside] == [content]
    build_index(SAMPLE, tmp_path / "clean")
    assert_same_rows(index, tmp_path / "clean")
    assert Index(index).info().damaged_parts == []


def test_a_flipped_bit_while_the_media_are_offline_costs_one_file(index, library, tmp_path):
    part = index / "part-000001.parquet"
    content, victim = bytearray(part.read_bytes()), pd.read_parquet(part).iloc[1]
    content[content.index(victim["embedding"].tobytes()[:64]) + 1] ^= 1
    part.write_bytes(content)
    library.rename(tmp_path / "unplugged")
    report = build_index(None, index)
    assert (list(report.failures), report.set_aside[0].read_bytes()) == ([victim["path"]], content)
    assert set(pl.read_parquet(index)["path"]) == set(pd.read_parquet(tmp_path / "clean")["path"]) - {victim["path"]}
    (tmp_path / "unplugged").rename(library)
    assert build_index(None, index).indexed == 1
    assert_same_rows(index, tmp_path / "clean")


@pytest.mark.parametrize("names", [HEADERS[:1], HEADERS[1:], HEADERS])
@pytest.mark.parametrize("how", ["deleted", "emptied", "overwritten"])
def test_a_damaged_header_forgets_no_exclusion(library, tmp_path, tiny, names, how):
    rows = build_index(library, folder := tmp_path / "index", tiny, exclude="*.png").rows
    for path in (folder / name for name in names):
        path.write_bytes(path.read_bytes().replace(b"*.png", b"*.pnf") if how == "overwritten" else b"")
        if how == "deleted":
            path.unlink()
    assert len(Index(folder).search(like=QUERY, per_file=1)) == 3
    with pytest.warns(UserWarning, match="Give any others again") if len(names) == 2 else nullcontext():
        assert build_index(library if len(names) == 2 else None, folder).rows == rows
    about = Index(folder).info()
    assert (about.paths, about.exclusions, about.damaged_parts) == ([str(library)], ["*.png"], [])


def test_a_search_decodes_no_vectors_and_writes_nothing(index, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(IndexHeader, "open_part", None)
    assert len({hit.path for hit in every_hit(index)}) == 8
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("width", [8, 1152])  # pyarrow would by default split the second's vectors into pages
def test_vectors_are_read_in_place_and_damage_that_keeps_their_length_is_noticed(tmp_path, width, monkeypatch):
    vectors = np.random.default_rng(0).standard_normal((600, width), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    writing = store.Store(IndexHeader(tmp_path, IndexSettings(ModelIdentity("test"), Sampling(), width)))
    record = Record(Stamp(SAMPLE.stat().st_size, 0), duration=600)
    writing.put(str(SAMPLE), Entry(record, Rows(np.r_[0.0:600], np.r_[1.0:601], vectors)))
    writing.commit()
    writing.save_header()
    with monkeypatch.context() as patch:
        patch.setattr(IndexHeader, "open_part", None)
        for row in (0, 255, 256, 599):
            (hit,) = search(tmp_path, like=vectors[row], top=1)
            assert (hit.best_seconds, hit.score) == (row, pytest.approx(1))

    part = tmp_path / "part-000001.parquet"
    content, own = part.read_bytes(), vectors[300:302].tobytes()
    for damaged in (vectors[[301, 300]], vectors[300:302] * np.float32([-1] + [1] * (width - 1))):
        part.write_bytes(content.replace(own, damaged.tobytes()))
        with pytest.raises(ValueError, match="is damaged"):
            search(tmp_path, like=np.ones(width))


def test_the_stored_index_of_todays_version_is_read_in_place(monkeypatch):
    monkeypatch.setattr(IndexHeader, "open_part", None)
    assert len(search(DATA / "formats" / "index-v4", like=np.ones(8), per_file=1, missing=True)) == 2


def test_a_part_that_is_replaced_during_a_search_is_scored_again(index, library, tiny, monkeypatch):
    def change_once(*arguments):
        monkeypatch.undo()
        shutil.copy(MEDIA / "one_fps.mp4", library / "0.png")
        build_index(library, index, tiny)
        return scanning.open_scored(*arguments)

    monkeypatch.setattr(hits, "open_scored", change_once)
    assert every_hit(index) == every_hit(index) != every_hit(index.parent / "clean")


@pytest.mark.parametrize("parts_read", [0, 1])
def test_info_starts_again_when_a_build_merges_parts_away(library, tmp_path, tiny, monkeypatch, parts_read):
    for number in range(3):
        build_index(library / f"{number}.png", tmp_path / "index", tiny)
    calls, open_part = count(), IndexHeader.open_part

    def merging_meanwhile(*arguments):
        if next(calls) == parts_read:
            build_index(library / "3.png", tmp_path / "index", tiny)
        return open_part(*arguments)

    monkeypatch.setattr(IndexHeader, "open_part", merging_meanwhile)
    about = Index(tmp_path / "index").info()
    assert (about.files, about.parts, about.damaged_parts) == (4, 1, [])


def test_a_lock_that_outlives_its_run_is_named(library, tmp_path, tiny, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_flock)
    (lock := tmp_path / "index" / ".moonvit3d-lock").parent.mkdir()
    with pytest.warns(UserWarning, match="flock"):
        with exclusive_folder(lock.parent), pytest.raises(ValueError, match=f"delete {lock}"):
            build_index(library, lock.parent, tiny)
        assert build_index(library, lock.parent, tiny).indexed == 8


def test_a_deleted_part_is_noticed(index, tmp_path):
    (index / "part-000002.parquet").unlink()
    with pytest.raises(ValueError, match=r"part-000002\.parquet: is missing"):
        every_hit(index)
    assert "Mended the damaged part-000002.parquet" in str(build_index(None, index))
    assert_same_rows(index, tmp_path / "clean")


@pytest.mark.parametrize("name", ["part-000001 (copy).parquet", "part-000009.parquet"])
def test_a_copied_part_counts_once(index, library, tmp_path, name):
    shutil.copy(index / "part-000001.parquet", index / name)
    assert [hit.path for hit in every_hit(index)] == [hit.path for hit in every_hit(tmp_path / "clean")]
    assert build_index(library, index).indexed == 0
    assert_same_rows(index, tmp_path / "clean")


@pytest.mark.parametrize("options", [{}, {"compression": "none", "use_dictionary": False, "data_page_size": 512}])
def test_a_part_that_pyarrow_wrote_again_is_as_good(index, library, tmp_path, options):
    for part in index.iterdir():
        pq.write_table(pq.read_table(part), part, row_group_size=3, **options)
    assert every_hit(index) == every_hit(tmp_path / "clean")
    assert build_index(library, index).indexed == 0
    assert_same_rows(index, tmp_path / "clean")


@pytest.mark.parametrize("writer", ["pyarrow", "pandas"])
def test_a_part_that_lost_rows_or_metadata_is_redone(index, library, tmp_path, writer):
    part = index / "part-000001.parquet"
    if writer == "pyarrow":
        pq.write_table(pq.read_table(part)[:-1], part)
    else:
        pd.read_parquet(part).to_parquet(part)
    with pytest.raises(ValueError, match=part.name):
        every_hit(index)
    build_index(library, index)
    assert_same_rows(index, tmp_path / "clean")


def test_a_later_version_is_refused_and_left_alone(index, library):
    part = index / "part-000001.parquet"
    table = pq.read_table(part)
    pq.write_table(table.replace_schema_metadata(table.schema.metadata | {b"format_version": b"5"}), part)
    content = part.read_bytes()
    with pytest.raises(ValueError, match="version 5"):
        build_index(library, index)
    assert part.read_bytes() == content


CRASHING_DECODER = """
import os, signal, sys

def crash_on_open(event, arguments):
    if event == "open" and sys.argv[0] == "-c" and str(arguments[0]).endswith("crash.mp4"):
        os.kill(os.getpid(), signal.SIGSEGV)

sys.addaudithook(crash_on_open)
"""


def test_files_that_crash_their_decoder_fail_by_name_in_the_same_run(library, tmp_path, tiny, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(CRASHING_DECODER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    build_index(library, tmp_path / "clean", tiny)
    crashing = [str(shutil.copy(SAMPLE, library / "1 crash.mp4")), str(library / "z crash.mp4")]
    shutil.copy(MEDIA / "one_fps.mp4", crashing[1])

    command = "index", library, "-o", tmp_path / "index", "--model", K25, "--dtype", "float32"
    run = run_python("-m", "moonvit3d", *command, check=False)
    failures = Index(tmp_path / "index").info().failures
    assert (run.returncode, sorted(failures)) == (3, crashing)
    assert all("crashed the decoder" in cause for cause in failures.values())
    assert_same_rows(tmp_path / "index", tmp_path / "clean")


HOLD_A_LOCK_AND_FORK = """
import os, pathlib, sys
from moonvit3d._utils.atomic import exclusive_folder
with exclusive_folder(pathlib.Path(sys.argv[1])):
    if os.fork() == 0:
        print(flush=True)
        sys.stdin.read()
    os._exit(0)
"""


def test_a_forked_child_does_not_hold_the_lock(tmp_path):
    command = [sys.executable, "-c", HOLD_A_LOCK_AND_FORK, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert (parent.stdout.readline(), parent.wait()) == (b"\n", 0)  # the child lives until its stdin closes
        with exclusive_folder(tmp_path):
            pass
