"""Libraries, indexes and files that move."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from helpers import K25, MEDIA, SAMPLE, assert_same_rows, noise
from moonvit3d import Encoder
from moonvit3d.index import Hit, Index, build_index, search, store
from moonvit3d.index.parts import Part

QUERY = np.ones(144)


def paths_of_hits(folder, **options):
    return sorted(hit.path for hit in search(folder, like=QUERY, top=100, per_file=1, missing=True, **options))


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


@pytest.mark.parametrize("how", ["alone, to another card", "with its library, which is then edited"])
def test_a_file_of_another_size_beside_a_moved_index_does_not_take_the_rows(library, tmp_path, tiny, how):
    shutil.copytree(library, (old := tmp_path / "old") / "DCIM")
    build_index(old / "DCIM", old / "index", tiny)
    new, own = old.rename(tmp_path / "new"), str(old / "DCIM/0.png")
    if how.startswith("alone"):
        (new / "DCIM").rename(tmp_path / "unplugged"), (new / "DCIM").mkdir()
    shutil.copy(MEDIA / "grey.jpg", new / "DCIM/0.png")
    for _ in range(2):
        (hit,) = search(new / "index", like=Hit(own, 0, 0, 1), top=1, missing=True)
        assert (hit.path, hit.missing) == (own, True)
        assert own in build_index(None, new / "index", tiny).missing
    assert str(old / "DCIM") in Index(new / "index").info().paths


def test_a_folder_that_was_away_during_a_move_is_found_once_it_is_named(library, tmp_path, tiny):
    roots = [shutil.move(library / "отпуск 2024", tmp_path / "old/B"), library.rename(tmp_path / "old/A")]
    build_index(roots, tmp_path / "old/index", tiny)
    new = (tmp_path / "old").rename(tmp_path / "new")
    (new / "B").rename(tmp_path / "away")
    assert len(build_index(None, new / "index").missing) == 1
    (tmp_path / "away").rename(new / "B")
    report = build_index(new / "B", new / "index")
    assert (report.indexed, report.reused, report.missing) == (0, 1, [])


def test_a_library_moves_alone(library, tmp_path, tiny):
    build_index(library, tmp_path / "index", tiny)
    moved = shutil.move(library, tmp_path / "moved")
    report = build_index(moved, tmp_path / "index")
    assert (report.indexed, report.reused, report.rows) == (0, 8, 12)
    assert paths_of_hits(tmp_path / "index") == files_in(moved)


def test_an_exclusion_erases_the_rows_that_its_files_had_before_a_move(library, tmp_path, tiny):
    build_index(library, folder := tmp_path / "index", tiny)
    (library / "0.png").unlink()
    moved = library.rename(tmp_path / "moved")
    report = build_index(moved, folder, exclude=str(moved / "отпуск 2024"), prune=True)
    assert (report.reused, report.removed, report.missing) == (6, 1, [str(library / "0.png")])
    assert not any("отпуск" in path for path in paths_of_hits(folder))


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


def test_rows_follow_their_content_to_a_copy_and_back(library, tmp_path, tiny):
    rows = build_index(library, folder := tmp_path / "index", tiny).rows
    copy = shutil.copy(library / "0.png", tmp_path)
    library.rename(tmp_path / "unplugged")
    report = build_index(copy, folder)
    assert (report.reused, report.rows, len(report.missing)) == (1, rows, 7)
    os.unlink(copy)  # noqa: PTH108
    assert build_index(None, folder).rows == rows
    (tmp_path / "unplugged").rename(library)
    report = build_index(None, folder)
    assert (report.indexed, report.missing, paths_of_hits(folder)) == (0, [], files_in(library))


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
    assert [failures[path].split(": ")[0] for path in paths] == paths
