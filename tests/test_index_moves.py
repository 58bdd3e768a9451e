"""Libraries, indexes and files that move, and the upgrade from version 1."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from helpers import K25, MEDIA, SAMPLE, assert_same_rows, downgrade_index, indexed_names, noise, run_cli
from moonvit3d import Encoder, Sampling
from moonvit3d.index import Index, build_index, search, store
from moonvit3d.index.parts import Part

QUERY = np.ones(144)


def paths_of_hits(folder, **options):
    return sorted(hit.path for hit in search(folder, like=QUERY, top=100, per_file=1, **options))


def files_in(library):
    return sorted(str(path) for path in library.rglob("*.*") if path.suffix != ".parquet")


@pytest.mark.parametrize("index", ["my media/index", "beside"])
@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_library_moves_with_its_index(library, tmp_path, tiny, how, index):
    old, new = tmp_path / "old", tmp_path / "new" / "deeper"
    shutil.copytree(library, old / library.name)
    build_index([old / library.name, SAMPLE], old / index, tiny)
    how(old, new)
    expected = files_in(new)
    assert paths_of_hits(new / index) == sorted([*expected, str(SAMPLE)])  # a file that stayed is still found
    assert paths_of_hits(new / index, under=new) == expected
    assert Index(new / index).info().missing == []
    assert Index(new / index).info().paths == [str(new / library.name), str(SAMPLE)]

    report = build_index(new / library.name, new / index)
    assert (report.indexed, report.unchanged, report.removed) == (0, 9, 0)
    build_index([new / library.name, SAMPLE], tmp_path / "clean", tiny)
    assert_same_rows(new / index, tmp_path / "clean")


def test_an_index_moves_alone(library, tmp_path, tiny):
    build_index(library, library / "index", tiny)
    moved = shutil.move(library / "index", tmp_path / "elsewhere" / "index")
    shutil.copy(SAMPLE, moved.parent)  # its new neighbour is no part of the library
    expected = files_in(library)
    assert paths_of_hits(moved) == expected

    library.rename(tmp_path / "unplugged")
    report = build_index(None, moved)
    assert (report.indexed, report.removed, Index(moved).info().paths) == (0, 0, [str(library)])
    assert paths_of_hits(moved) == expected


def test_a_library_moves_alone(library, tmp_path, tiny):
    build_index(library, tmp_path / "index", tiny)
    moved = shutil.move(library, tmp_path / "moved")
    report = build_index(moved, tmp_path / "index")
    assert (report.indexed, report.reused, report.rows) == (0, 8, 12)
    assert paths_of_hits(tmp_path / "index") == files_in(moved)


def test_a_model_moves_with_the_index(library, tmp_path):
    build_index(library, library / "index", Encoder.from_pretrained(shutil.copytree(K25, library / ".model")))
    moved = library.rename(tmp_path / "moved")
    assert search(moved / "index", like=moved / "3.png")[0].path == str(moved / "3.png")


def test_renamed_touched_and_copied_files_are_not_embedded_again(library, tmp_path, tiny):
    shutil.copy(library / "a.mp4", library / "first copy.mp4")
    first = build_index(library, tmp_path / "index", tiny)
    assert (first.indexed, first.reused) == (8, 1)

    (library / "B.JPG").rename(library / "отпуск 2024" / "renamed.jpg")
    shutil.copy(library / "a.mp4", library / "second copy.mp4")
    os.utime(library / "0.png", (0, 0))
    report = build_index(library, tmp_path / "index", tiny)
    assert (report.indexed, report.reused, report.unchanged, report.removed) == (0, 2, 8, 0)
    build_index(library, tmp_path / "clean", tiny)
    assert_same_rows(tmp_path / "index", tmp_path / "clean")


def test_a_copy_from_an_unplugged_drive_is_no_move(library, tmp_path, tiny):
    rows = build_index(library, tmp_path / "index", tiny).rows
    copy = shutil.copy(library / "0.png", tmp_path)
    library.rename(tmp_path / "unplugged")
    report = build_index(copy, tmp_path / "index")
    assert (report.reused, report.rows, len(report.missing)) == (1, rows + 1, 8)


def test_a_move_reads_and_writes_each_part_about_once(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(store, "PART_ROWS", 10)
    (library := tmp_path / "library").mkdir()
    for parity in range(3):  # so that the files alternate between the parts
        for number in range(parity, 30, 3):
            Image.fromarray(noise(14, 14, seed=number)).save(library / f"{number:02d}.png")
        build_index(library, tmp_path / "index", tiny)
    reads, read = [], Part.read
    monkeypatch.setattr(Part, "read", lambda part, settings: reads.append(part.path) or read(part, settings))
    assert build_index(library.rename(tmp_path / "moved"), tmp_path / "index").reused == 30
    assert len(reads) == 3


def test_a_copy_of_a_bad_file_fails_under_its_own_name(tmp_path, tiny):
    paths = [str(shutil.copy(MEDIA / "text.mp4", tmp_path / name)) for name in ("a.mp4", "b.mp4")]
    failures = build_index(paths, tmp_path / "index", tiny).failures
    assert [failures[path].split(":")[0] for path in paths] == paths


@pytest.fixture
def version_1(library, tmp_path, tiny):
    build_index(library, tmp_path / "clean", tiny, Sampling(fps=0.3))
    return downgrade_index(tmp_path / "clean", library / "index")


def test_version_1_is_searched_as_it_is_and_upgraded_without_embedding(version_1, library, tmp_path, capsys):
    before = {path: path.read_bytes() for path in version_1.iterdir()}
    hits = search(version_1, like=QUERY, top=100)
    assert hits == search(tmp_path / "clean", like=QUERY, top=100)
    assert "version 1" in run_cli(capsys, "info", version_1)[1]
    assert {path: path.read_bytes() for path in version_1.iterdir()} == before

    report = build_index(library, version_1)
    assert (report.indexed, report.unchanged, Index(version_1).info().format_version) == (0, 8, 3)
    assert_same_rows(version_1, tmp_path / "clean", atol=0)
    as_released = Sampling(fps=0.3, frames_apart=False)
    assert Index(version_1).info().sampling == as_released
    assert search(version_1, like=QUERY, top=100) == hits

    (library / "a.mp4").rename(library / "b.mp4")  # the upgrade has stored the hashes
    assert build_index(library, version_1).indexed == 0


def test_version_1_that_moved_before_its_upgrade(version_1, library, tmp_path):
    moved = library.rename(tmp_path / "moved")
    assert build_index(moved, moved / "index").indexed == 0
    assert sorted(set(pd.read_parquet(moved / "index")["path"])) == files_in(moved)


def test_damage_to_version_1_is_not_carried_over(version_1, library, tmp_path):
    part = version_1 / "part-000001.parquet"
    content = bytearray(part.read_bytes())
    content[1500:1564] = b"\x7f" * 64
    part.write_bytes(content)
    with pytest.raises(ValueError, match=r"part-000001\.parquet: is damaged"):
        search(version_1, like=QUERY)
    build_index(None, version_1)
    assert indexed_names(version_1) == indexed_names(tmp_path / "clean")
    assert_same_rows(version_1, tmp_path / "clean")
