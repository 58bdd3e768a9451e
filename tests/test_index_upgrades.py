"""Indexes by retired methods. Releases 0.1 to 0.3 made these of two files, with a tiny SigLIP and `Sampling(fps=1)`."""

import shutil

import numpy as np
import pandas as pd
import pytest

from helpers import DATA, MEDIA, SAMPLE, assert_same_rows, run_cli
from index_runs import OLD_METHODS, old_library
from moonvit3d import Embedding, Encoder, Sampling
from moonvit3d.index import Index, build_index, encoding, search

pytestmark = pytest.mark.filterwarnings("ignore:.*earlier release's method")
every_old_index = pytest.mark.parametrize("name", ["v1", "v2", "v3-reuse", "v3-from-v1"])


@pytest.fixture(scope="module")
def encoder():
    return Encoder.from_pretrained(OLD_METHODS / "model", device="cpu")


def vectors_of(folder, name):
    table = pd.read_parquet(folder)
    return np.stack(table[table["path"].str.endswith(name)]["embedding"])


@every_old_index
def test_it_is_searched_as_it_is_with_any_stored_embedding(tmp_path, encoder, capsys, name):
    folder = old_library(tmp_path, name)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for like in (*(Embedding.load(OLD_METHODS / f"v{n}.safetensors") for n in (1, 2)), encoder.encode(SAMPLE)):
        best = search(folder, like=like, top=1, kind="video", missing=True)[0]
        assert best.score == pytest.approx((vectors_of(folder, "vfr.mp4") @ like.vector.numpy()).max(), abs=1e-6)
    assert "2, of which 2 by an earlier release's method" in run_cli(capsys, "info", folder)[1]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@every_old_index
def test_new_files_come_first_and_the_old_ones_get_todays_default(tmp_path, encoder, monkeypatch, name):
    folder, order, encode = old_library(tmp_path, name), [], encoding.encode_pieces
    monkeypatch.setattr(encoding, "encode_pieces", lambda *a: order.append(len(a[1])) or encode(*a))
    shutil.copy(SAMPLE, tmp_path / "z.mp4")
    with pytest.warns(UserWarning, match=r"2 file\(s\) were embedded by an earlier release's method"):
        report = build_index(tmp_path, folder, encoder)
    assert (order, report.indexed, report.unchanged, report.outdated, report.missing) == ([1, 2], 3, 0, 0, [])

    build_index(tmp_path, tmp_path / "clean", encoder, Sampling(fps=1))
    assert_same_rows(folder, tmp_path / "clean")
    todays = Sampling(fps=1, frames_per_group=1, skip_unchanged=True, frames_apart=True)
    assert (Index(folder).info().sampling, Index(folder).info().format_version) == (todays, 4)
    assert build_index(tmp_path, folder, encoder, Sampling(fps=1)).unchanged == 3


@every_old_index
def test_a_file_that_is_out_of_reach_keeps_its_rows(tmp_path, encoder, name):
    folder = old_library(tmp_path, name)
    stored, away = vectors_of(folder, "vfr.mp4"), (tmp_path / "vfr.mp4").rename(tmp_path / ".away")
    for indexed in (1, 0):
        report = build_index(tmp_path, folder, encoder)
        assert (report.indexed, report.outdated, len(report.missing)) == (indexed, 1, 1)
        np.testing.assert_array_equal(vectors_of(folder, "vfr.mp4"), stored)
    away.rename(tmp_path / "vfr.mp4")
    report = build_index(tmp_path, folder, encoder)
    assert (report.indexed, report.outdated, len(vectors_of(folder, "vfr.mp4")) > len(stored)) == (1, 0, True)


def test_an_upgrade_needs_no_model_until_there_is_work_and_takes_options_that_were_unset(tmp_path, encoder):
    folder = shutil.copytree(OLD_METHODS / "v2", tmp_path / "index")
    assert build_index(None, folder).outdated == 2
    with pytest.raises(ValueError, match="fps=2"):
        build_index(SAMPLE, folder, encoder, Sampling(fps=2))
    build_index(SAMPLE, folder, encoder, Sampling(frames_per_group=4))
    assert Index(folder).info().sampling == Sampling(fps=1, frames_per_group=4, frames_apart=True)


def test_damage_to_version_1_is_not_carried_over(tmp_path, encoder):
    folder = old_library(tmp_path, "v1")
    part, vector = folder / "part-000001.parquet", vectors_of(folder, "grey.jpg").tobytes()
    part.write_bytes(part.read_bytes().replace(vector, b"\x7f" * len(vector)))
    with pytest.raises(ValueError, match=r"part-000001\.parquet: is damaged"):
        search(folder, like=np.ones(16))
    build_index(tmp_path, folder, encoder, prune=True)
    np.testing.assert_allclose(vectors_of(folder, "grey.jpg"), np.frombuffer(vector, np.float32)[None], atol=1e-2)


def test_version_3_by_todays_method_only_has_its_dates_read_again(tmp_path):
    folder = shutil.copytree(DATA / "formats" / "index-v3", tmp_path / "index")
    shutil.copy(MEDIA / "grey.jpg", tmp_path)
    shutil.copy(DATA / "media-reports-3" / "takeout.jpg.supplemental-metadata.json", tmp_path / "grey.jpg.json")
    assert search(folder, like=np.ones(8), before="2019-01-01") == []
    report = build_index(None, folder)  # its model is not there
    assert (report.indexed, report.unchanged, report.outdated) == (0, 1, 0)
    assert [hit.path for hit in search(folder, like=np.ones(8), before="2019-01-01")] == [str(tmp_path / "grey.jpg")]
