"""An index loses nothing to kills, damage, crashing decoders or other processes."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

from helpers import K25, MEDIA, ROOT, SAMPLE, assert_same_rows, downgrade_index, noise, run_python
from moonvit3d._utils.atomic import exclusive_folder
from moonvit3d.index import Index, build_index, embedding, search
from moonvit3d.index.storage import store

QUERY = np.ones(144)


@pytest.fixture
def index(library, tmp_path, tiny, monkeypatch):
    """Of several parts, beside a copy called `clean`."""
    monkeypatch.setattr(store, "PART_ROWS", 4)
    build_index(library, tmp_path / "index", tiny)
    shutil.copytree(tmp_path / "index", tmp_path / "clean")
    return tmp_path / "index"


def every_hit(folder):
    return search(folder, like=QUERY, top=1000)


def test_kills_at_every_write_and_random_histories_end_with_the_rows_of_a_clean_build(library, tmp_path, tiny):
    upgrade = tmp_path / "upgrade"
    build_index(shutil.copytree(library, upgrade / "library"), upgrade / "clean", tiny)
    downgrade_index(upgrade / "clean", upgrade / "index")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    stopped = json.loads(run_python(ROOT / "tests" / "index_runs.py", tmp_path, 4, env=environment).stdout)
    assert min(stopped.values()) >= 5


def test_old_rows_stay_until_their_replacements_are_committed(index, library, tiny, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    before = every_hit(index)
    for number in range(5):
        Image.fromarray(noise(20, 20, seed=number)).save(library / f"{number}.png")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(embedding, "encode_here", interrupted)
        build_index(SAMPLE, index, tiny)
    assert every_hit(index) == before
    assert build_index(SAMPLE, index, tiny).indexed == 6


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
        build_index(library, index, tiny)
    build_index(library, index, tiny)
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
            searches += 1
        building.result()
    assert searches > 4


def test_no_overwritten_bytes_go_unnoticed(index):
    part, before = index / "part-000001.parquet", every_hit(index)
    content, rng = part.read_bytes(), np.random.default_rng(0)
    for offset in range(20, len(content), 251):
        part.write_bytes(content[:offset] + rng.bytes(64) + content[offset + 64 :])
        with pytest.raises(ValueError, match=r"part-000001\.parquet: is damaged"):
            every_hit(index)
    part.write_bytes(content[:4] + bytes(64) + content[68:])  # only the marker and the checksum: the rows are whole
    assert every_hit(index) == before


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("kept", [0, 0.5, 1], ids=["emptied", "cut short", "overwritten"])
def test_a_damaged_part_is_named_and_only_its_files_are_redone(index, library, tmp_path, number, kept):
    part = index / f"part-{number:06d}.parquet"
    files, content = pd.read_parquet(part)["path"].nunique(), part.read_bytes()
    part.write_bytes((content[:900] + b"\xff" * 64 + content[964:])[: int(kept * len(content))])
    with pytest.raises(ValueError, match=part.name):
        every_hit(index)
    assert Index(index).info().damaged_parts == [part.name]
    assert build_index(SAMPLE if number else library, index).indexed == files + number  # also on other paths
    build_index(SAMPLE if number else library, tmp_path / "clean")
    assert_same_rows(index, tmp_path / "clean")
    assert Index(index).info().damaged_parts == []


def test_a_deleted_part_is_noticed(index, tmp_path):
    (index / "part-000002.parquet").unlink()
    with pytest.raises(ValueError, match=r"part-000002\.parquet: is missing"):
        every_hit(index)
    assert "Redid the damaged part-000002.parquet" in str(build_index(None, index))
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
    pq.write_table(table.replace_schema_metadata(table.schema.metadata | {b"format_version": b"3"}), part)
    content = part.read_bytes()
    with pytest.raises(ValueError, match="version 3"):
        build_index(library, index)
    assert part.read_bytes() == content


CRASHING_DECODER = """
import os, pathlib, signal, sys

def crash_on_open(event, arguments):
    if event == "open" and "crash" in pathlib.Path(str(arguments[0])).name and str(arguments[0]).endswith(".mp4"):
        caller = sys._getframe(1)
        while caller and "/moonvit3d/media/" not in caller.f_code.co_filename:
            caller = caller.f_back
        if caller:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(crash_on_open)
"""


def test_the_next_run_names_the_files_that_crash_their_decoder(library, tmp_path, tiny, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(CRASHING_DECODER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    build_index(library, tmp_path / "clean", tiny)
    crashing = [str(shutil.copy(SAMPLE, library / "1 crash.mp4")), str(library / "z crash.mp4")]
    shutil.copy(MEDIA / "one_fps.mp4", crashing[1])

    first = run_python("-m", "moonvit3d", "index", library, "-o", tmp_path / "index", "--model", K25, check=False)
    assert first.returncode == -signal.SIGKILL
    for _ in range(2):
        report = build_index(library, tmp_path / "index", tiny)
        assert sorted(report.failures) == crashing
        assert all("crashes" in cause for cause in report.failures.values())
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
