"""What differs between systems. `make test-windows` and `make test-arm` run this file too."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import DATA, K25, MEDIA, TINY_SIGLIP, noise, retrieval_command, run_cli, training_command
from moonvit3d import CheckpointError, Encoder
from moonvit3d._utils import files
from moonvit3d._utils.atomic import atomic_file
from moonvit3d.benchmark.isolation import PeakMemory
from moonvit3d.index import Index, build_index, search, store

QUERY = np.ones(144)
windows_only = pytest.mark.skipif(os.name != "nt", reason="only Windows protects a file that is open")


def succeeds(capsys, *command):
    status, out, err = run_cli(capsys, *command)
    assert status == 0, err
    return out


def test_the_commands_that_embed_and_search(library, tmp_path, capsys):
    model, video, index = ("--model", TINY_SIGLIP), library / "a.mp4", tmp_path / "index"
    assert json.loads(succeeds(capsys, "plan", video, *model, "--json"))["frames"] > 1
    succeeds(capsys, "embed", video, *model, "-o", tmp_path / "a.safetensors")
    succeeds(capsys, "embed", library, *model, "-o", tmp_path / "set")
    assert len(np.load(tmp_path / "set" / "vectors.npy")) == 8
    assert json.loads(succeeds(capsys, "timeline", video, "a cat", "a dog", *model, "--json"))

    succeeds(capsys, "index", library, *model, "-o", index, "--exclude", Path(library.name, "4.png"))
    assert json.loads(succeeds(capsys, "info", index, "--json"))["files"] == 7
    filters = "--under", library / "отпуск 2024", "--after", "1965-01-01", "--json"
    outputs = "--clips", tmp_path / "clips", "--sheet", tmp_path / "sheet.png"
    hits = json.loads(succeeds(capsys, "search", index, "a cat", *filters, *outputs))
    assert {hit["path"] for hit in hits} == {str(library / "отпуск 2024" / "猫 [1].MOV")}
    assert len(list((tmp_path / "clips").iterdir())) == len(hits)


def test_the_commands_that_train_and_ask(tmp_path, capsys):
    for steps in (1, 2):  # the second run replaces the files that it resumes from
        succeeds(capsys, *training_command(tmp_path), "--steps", steps)
    assert succeeds(capsys, "ask", MEDIA / "grey.jpg", "What?", "--model", tmp_path / "run", "--max-new-tokens", 2)

    (folder := tmp_path / "retrieval").mkdir()
    succeeds(capsys, *retrieval_command(folder), "--steps", 1)
    assert "%" in succeeds(capsys, "evaluate", folder / "labels.csv", "--model", folder / "run")


def test_the_commands_that_convert_and_measure(tmp_path, capsys, tiny):
    succeeds(capsys, "extract", K25, tmp_path / "tower")
    assert Encoder.from_pretrained(tmp_path / "tower").model.identity.fingerprint == tiny.model.identity.fingerprint
    succeeds(capsys, "verify", K25, "--max-patches", 16)
    succeeds(capsys, "benchmark", "--model", K25, "--video", MEDIA / "vfr.mp4", "-o", tmp_path / "result")
    assert json.loads((tmp_path / "result.json").read_text())["format_version"]


def test_the_server_reads_a_file_url(library, tiny):
    from servers import link, serving

    with serving(tiny, media_root=library) as served:
        video = library / "отпуск 2024" / "猫 [1].MOV"
        assert served.embed(link(video.as_uri())).data[0].embedding == served.embed(video).data[0].embedding


def test_a_pipe_gets_any_name_whatever_its_code_page(library, tmp_path, tiny):
    build_index(folder := library / "отпуск 2024", tmp_path / "index", tiny)
    command = [sys.executable, "-m", "moonvit3d", "info", tmp_path / "index"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, check=True)
    assert str(folder).encode() in result.stdout


def make_library(root):
    """Those in tests/data/platforms were indexed from this, with `exclude=["trip/drafts", library / "private.jpg"]`."""
    (root / "library" / "trip" / "drafts").mkdir(parents=True)
    names = {"trip/猫.mp4": "vfr.mp4", "grey.jpg": "grey.jpg", "bad.mp4": "text.mp4"}
    for name, source in (names | {"trip/drafts/a.png": "alpha.png", "private.jpg": "exif_6.jpg"}).items():
        shutil.copy(MEDIA / source, root / "library" / name)
    shutil.copytree(K25, root / "model")
    return root / "library"


@pytest.mark.parametrize("origin", ["linux", "windows"])
def test_an_index_is_copied_with_its_library_from_another_system(tmp_path, origin):
    library, index = make_library(tmp_path), shutil.copytree(DATA / "platforms" / origin, tmp_path / "index")
    about = Index(index).info()
    assert (about.paths, about.missing, list(about.failures)) == ([str(library)], [], [str(library / "bad.mp4")])
    (hit,) = search(index, like=library / "trip" / "猫.mp4", under=library / "trip", top=1)
    assert hit.path == str(library / "trip" / "猫.mp4")

    report = build_index(None, index, prune=True)
    assert (report.indexed, report.unchanged, report.removed) == (0, 2, 0)


@pytest.mark.parametrize("origin", ["linux", "windows"])
def test_an_index_that_is_copied_alone_keeps_its_rows(tmp_path, origin):
    index = shutil.copytree(DATA / "platforms" / origin, tmp_path / "index")
    missing = Index(index).info().missing
    assert (len(missing), build_index(None, index).missing) == (2, sorted(missing))
    assert Index(shutil.move(index, tmp_path / "deeper" / "index")).info().missing == missing


def test_a_path_with_a_drive_is_no_hub_id():
    with pytest.raises(CheckpointError, match="no such folder"):
        Encoder.from_pretrained(r"Q:\models\absent")


def test_a_model_is_saved_over_the_files_that_it_was_loaded_from(tmp_path):
    encoder = Encoder.from_pretrained(folder := shutil.copytree(TINY_SIGLIP, tmp_path / "model"))
    expected = encoder.encode_text("a cat")
    encoder.save_pretrained(folder)
    assert torch.equal(Encoder.from_pretrained(folder).encode_text("a cat"), expected)


def test_a_save_waits_for_a_reader(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with atomic_file(path) as staged:
        staged.write_text("new")
        threading.Timer(0.2, path.open().close).start()
    assert path.read_text() == "new"


@windows_only
def test_a_file_that_stays_open_costs_the_earlier_save_nothing(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(files, "IN_USE_SECONDS", 0.1)
    tiny.save_pretrained(tmp_path)
    with (tmp_path / "model.safetensors").open("rb"), pytest.raises(PermissionError, match=r"model\.safetensors"):
        Encoder.from_pretrained(TINY_SIGLIP).save_pretrained(tmp_path)
    assert Encoder.from_pretrained(tmp_path).model.identity.fingerprint == tiny.model.identity.fingerprint


@windows_only  # test_stored_files.py has it for the others
def test_saves_to_one_path_take_turns(tmp_path):
    def save(number):
        with atomic_file(tmp_path / "file") as staged:
            staged.write_text(str(number) * 1000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, [1, 2, 3, 4] * 20))
    assert len(set((tmp_path / "file").read_text())) == 1


@windows_only  # test_index_faults.py has it for the others
def test_searches_and_a_build_do_not_fail_each_other(library, tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(store, "COMMIT_SECONDS", 0)
    build_index(library, index := tmp_path / "index", tiny)
    for number in range(5):
        Image.fromarray(noise(20, 20, seed=number)).save(library / f"{number}.png")
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(build_index, library, index, tiny)
        while not building.done():
            assert len(search(index, like=QUERY, top=100, per_file=1, missing=True)) == 8
    assert building.result().indexed == 5


def test_peak_memory_sees_what_is_freed_again():
    with PeakMemory() as before:
        pass
    with PeakMemory() as peak:
        np.ones(2**25).cumsum()
    assert peak.bytes > before.bytes + 2**27
