"""Searching an index, and what can be done with a hit."""

import json
import os
import shutil
import time
import warnings
from collections import Counter
from dataclasses import replace
from datetime import date, datetime, timedelta
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from helpers import DATA, MEDIA, SAMPLE, noise, run_cli, small_config
from material import footage, photo, slide, write_video
from moonvit3d import Encoder, MoonViT3D, Sampling, read_frames
from moonvit3d.config import ModelIdentity
from moonvit3d.errors import CheckpointError, MediaWarning
from moonvit3d.index import Hit, Index, build_index, draw_sheet, search, store, write_clips
from moonvit3d.index.header import IndexHeader
from moonvit3d.index.parts import Entry, IndexSettings, Record, Rows, Stamp
from moonvit3d.inference.jobs import search_job
from moonvit3d.inference.pipeline import embed_each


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


def test_a_new_index_has_a_row_for_each_frame_that_changed(tmp_path, siglip, capsys):
    video = write_video(tmp_path / "a.mp4", [slide(0)] * 5 + [slide(1)] + [slide(0)] * 2, fps=2)
    build_index(video, tmp_path / "index", siglip)
    assert Index(tmp_path / "index").info().sampling.frames_apart
    assert pd.read_parquet(tmp_path / "index")["end_seconds"].tolist() == [2.5, 3, 4]


def test_frames_that_the_decoder_shrinks_keep_their_vectors(tmp_path, siglip):
    large = photo("motorcycle_left.png").resize((1920, 1080))
    large.save(tmp_path / "large.jpg")
    paths = [tmp_path / "large.jpg", write_video(tmp_path / "large.mp4", [np.asarray(large)], fps=2)]
    jobs = [search_job(path, Sampling(frames_per_group=1), siglip.config) for path in paths]
    for shrunk, exact in zip(embed_each(siglip.model, jobs), siglip.encode(paths), strict=True):
        assert 0.999 < shrunk.embedding.vector @ exact.vector < 0.999999


def test_a_text_search_gives_probabilities_and_loads_no_vision_tower(real_index, siglip, capsys, monkeypatch):
    (expected,) = search(real_index, text="a photo of a cat", top=1, encoder=siglip)
    assert expected.probability == pytest.approx(1 / (1 + np.exp(12.93 - 117.33 * expected.score)), rel=0.02)
    monkeypatch.setattr(Encoder, "from_pretrained", None)
    out = run_cli(capsys, "search", real_index, "a photo of a cat", "--top", 1)[1]
    assert out.split()[:2] == [f"{expected.score:.3f}", f"p={expected.probability:.3f}"]


def test_a_text_search_passes_the_hub_options_on(real_index, tmp_path):
    index = Index(real_index, load_options={"cache_dir": tmp_path, "local_files_only": True})
    with pytest.raises(CheckpointError):  # that cache is empty
        index.search("a cat")


def test_an_embedding_by_another_method_is_a_query_too(real_index, siglip):
    joint = siglip.encode(SAMPLE, Sampling(frames_apart=False, max_patches=4), tokens=False)
    assert search(real_index, like=joint)


def test_dates(tmp_path, tiny, capsys):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9003] = "2019:07:01 12:00:00"
    Image.fromarray(noise(20, 20)).save(tmp_path / "taken.jpg", exif=exif)
    Image.fromarray(noise(20, 20)).save(tmp_path / "saved.png")
    os.utime(tmp_path / "saved.png", (datetime(2021, 1, 1, 12).timestamp(),) * 2)
    build_index(tmp_path, tmp_path / "index", tiny)
    for options, expected in [
        ({"after": "2019-07-01", "before": date(2019, 7, 2)}, ["taken.jpg"]),
        ({"after": datetime(2019, 7, 1, 12, 1)}, ["saved.png"]),
        ({"before": "2019-07-01T12:00"}, []),
    ]:
        assert [Path(hit.path).name for hit in search(tmp_path / "index", like=np.ones(144), **options)] == expected
    command = "search", tmp_path / "index", "--like", tmp_path / "saved.png"
    assert run_cli(capsys, *command, "--before", "2020-01-01")[1].count("\n") == 1
    assert "must be a date" in run_cli(capsys, *command, "--after", "yesterday")[2]


@pytest.fixture
def time_zone(monkeypatch):
    yield lambda name: (monkeypatch.setenv("TZ", name), time.tzset())
    monkeypatch.undo()
    time.tzset()


def test_a_bare_date_is_the_day_on_the_cameras_clock(tmp_path, tiny, time_zone):
    library = shutil.copytree(DATA / "media-reports-3", tmp_path / "library", copy_function=shutil.copy)
    expected = json.loads((library / "expected.json").read_text())
    days = {name: date.fromisoformat(case["captured"][:10]) for name, case in expected.items() if "captured" in case}
    cases = {name: {"after": str(day), "before": day + timedelta(1)} for name, day in days.items()}
    assert len(cases) == 5
    exif = Image.Exif()
    exif.get_ifd(0x8769).update({0x9003: "2020:01:05 23:30:00", 0x9011: "+00:00"})
    Image.fromarray(noise(20, 20)).save(library / "london.jpg", exif=exif)
    cases["london.jpg"] = {"after": "2020-01-05", "before": "2020-01-06"}
    build_index([library / name for name in cases], tmp_path / "index", tiny)

    def found(**dates):
        return {Path(hit.path).name for hit in search(tmp_path / "index", like=np.ones(144), **dates)}

    for zone in ("UTC", "WEST+10", "EAST-9"):
        time_zone(zone)
        for name, dates in cases.items():
            assert found(**dates) == {other for other in cases if cases[other] == dates}, name
    assert found(after="2024-03-09T21:00Z", before="2024-03-09T22:00Z") == {"morning_plus10.jpg"}
    time_zone("EAST-13")  # Takeout gives only the instant, 12:00 UTC, so the searcher's day counts
    assert found(after="2018-06-16", before="2018-06-17") == {"takeout.jpg"}


def test_a_sidecar_is_read_for_a_copy_and_for_a_touched_file(tmp_path, tiny):
    sidecar = DATA / "media-reports-3" / "takeout.jpg.supplemental-metadata.json"
    shutil.copy(MEDIA / "grey.jpg", tmp_path / "a.jpg")
    build_index(tmp_path, tmp_path / "index", tiny)
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(MEDIA / "grey.jpg", tmp_path / name)
        shutil.copy(sidecar, tmp_path / f"{name}.json")
    assert build_index(tmp_path, tmp_path / "index").indexed == 0
    assert len(search(tmp_path / "index", like=np.ones(144), before="2019-01-01")) == 2

    (tmp_path / "a.jpg.json").unlink()
    os.utime(tmp_path / "a.jpg")
    moved = (tmp_path / "b.jpg").rename(tmp_path / "c.jpg")  # it leaves its sidecar behind
    build_index(tmp_path, tmp_path / "index")
    assert [hit.path for hit in search(tmp_path / "index", like=np.ones(144), before="2019-01-01")] == [str(moved)]


def test_a_file_of_another_size_is_missing_and_a_touched_one_is_not(library, tmp_path, tiny):
    build_index(library, folder := tmp_path / "index", tiny)
    query = Hit(str(shutil.copy(MEDIA / "grey.jpg", library / "0.png")), 0, 0, 1)
    os.utime(library / "1.png", (0, 0))
    with pytest.warns(UserWarning, match=r"Left out 1 .*0\.png"):
        assert len(search(folder, like=query, per_file=1)) == 7
    (hit,) = search(folder, like=query, top=1, missing=True)
    with pytest.warns(MediaWarning, match="has changed since it was indexed"):
        assert write_clips([hit], tmp_path / "clips") == []
    draw_sheet([hit], tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").getpixel((166, 30)) == (0, 0, 0)
    assert Index(folder).info().missing == [query.path]


def test_missing_files_are_left_out_or_marked(library, tmp_path, tiny, capsys):
    build_index(library, folder := tmp_path / "index", tiny)
    query = Hit(str(library / "0.png"), 0, 0, 1)
    best, *others = search(folder, like=query, top=4)
    (library / "0.png").unlink()
    with pytest.warns(UserWarning, match=r"Left out 1 of the best 3 .*0\.png.*--missing") as caught:
        assert search(folder, like=query, top=3) == others
    assert len(caught) == 1
    assert search(folder, like=query, top=4, missing=True) == [replace(best, missing=True), *others]
    lines = run_cli(capsys, "search", folder, "--like", query.path, "--at", 0, "--missing")[1].splitlines()
    assert [line.endswith("(missing)") for line in lines[:2]] == [True, False]
    with warnings.catch_warnings(action="error"):  # it holds no better hit
        assert search(folder, like=others[0], top=1)[0].path == others[0].path


@pytest.mark.parametrize(("frames", "flash", "best"), [(1, [10], 1), (4, range(18, 40), 3), (4, range(38, 44), 4)])
def test_a_hit_and_its_tile_show_a_frame_that_was_scored(tmp_path, tiny, frames, flash, best):
    dark, bright = (np.full((48, 64, 3), level, np.uint8) for level in (20, 220))
    video = write_video(tmp_path / "a.mp4", [bright if n in flash else dark for n in range(44)], fps=10)
    build_index(video, tmp_path / "index", tiny, Sampling(frames_per_group=frames))
    (hit,) = search(tmp_path / "index", like=Hit(str(video), best, best, 1), top=1)
    draw_sheet([hit], tmp_path / "sheet.png")
    assert (hit.best_seconds, Image.open(tmp_path / "sheet.png").getpixel((160, 60))[0] > 200) == (best, True)


def test_a_shot_is_one_hit_and_the_next_shot_is_another(tmp_path):
    """Each row has its score on the first axis, and the rest of its length on the axis of its shot."""
    scores = np.float32([0, 0.1, 0.2, 0.3, 0.2, 0.1, 0.2, 0.2, 0, 0, 0, 0.15, 0, 0, 0, 0, 0])
    vectors, seconds = np.zeros((len(scores), 4), np.float32), np.arange(len(scores), dtype=float)
    vectors[:, 0], vectors[np.arange(len(scores)), [1] * 6 + [2] * 2 + [3] * 9] = scores, np.sqrt(1 - scores**2)
    writing = store.Store(IndexHeader(tmp_path, IndexSettings(ModelIdentity("test"), Sampling(), 4)))
    writing.put(
        str(SAMPLE), Entry(Record(Stamp(SAMPLE.stat().st_size, 0), duration=17), Rows(seconds, seconds + 1, vectors))
    )
    writing.commit()
    writing.save_header()
    hits = search(tmp_path, like=[1, 0, 0, 0])
    assert [(hit.start_seconds, hit.end_seconds) for hit in hits] == [(3, 4), (6, 8), (11, 12)]


def test_search_on_the_command_line(real_index, tmp_path, capsys):
    photo("rocket.jpg").save(tmp_path / "like.png")
    arguments = "--like", tmp_path / "like.png", "--top", 2, "--json", "--sheet", tmp_path / "sheet.png"
    best, _ = json.loads(run_cli(capsys, "search", real_index, *arguments)[1])
    assert (best.pop("best_seconds") in (4, 4.5, 5, 5.5), best.pop("missing")) == (True, False)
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


@pytest.fixture
def index(library, tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(store, "PART_ROWS", 4)
    build_index([library, SAMPLE], tmp_path / "index", tiny, Sampling(frames_per_group=1))
    return Index(tmp_path / "index")


def test_the_scan_is_exact(index):
    table, query = pd.read_parquet(index.folder), np.random.default_rng(0).standard_normal(144)
    table["score"] = np.stack(table["embedding"]) @ query / np.linalg.norm(query)
    best = table.loc[table.groupby("path")["score"].idxmax()].sort_values("score", ascending=False)
    hits = index.search(like=query, per_file=1, top=100)
    assert [hit.path for hit in hits] == best["path"].tolist()
    np.testing.assert_allclose([hit.score for hit in hits], best["score"], atol=1e-6)
    np.testing.assert_allclose([hit.best_seconds for hit in hits], best["start_seconds"])


def test_filters_choose_among_the_same_hits(index, library, tmp_path, capsys):
    query = pd.read_parquet(index.folder)["embedding"][0]
    np.save(tmp_path / "query.npy", query)
    (library / "отпуск").mkdir()
    every = index.search(like=query, top=100)
    assert max(Counter(hit.path for hit in every).values()) > 1
    firsts = {hit.path: hit for hit in reversed(every)}
    for name, value, expected in [
        ("under", library / "отпуск 2024", [hit for hit in every if hit.path.endswith(".MOV")]),
        ("under", library / "отпуск", []),
        ("kind", "image", [hit for hit in every if hit.path.endswith((".png", ".JPG"))]),
        ("kind", "video", [hit for hit in every if hit.path.endswith((".mp4", ".MOV"))]),
        ("min_score", every[3].score, every[:4]),
        ("per_file", 1, [hit for hit in every if firsts[hit.path] is hit]),
    ]:
        assert search(index.folder, like=query, top=100, **{name: value}) == expected
        flags = "--like", tmp_path / "query.npy", "--top", 100, "--json", f"--{name.replace('_', '-')}", value
        assert [Hit(**hit) for hit in json.loads(run_cli(capsys, "search", index.folder, *flags)[1])] == expected


def test_hits_and_vectors_are_examples_that_need_no_model(index, capsys, monkeypatch):
    monkeypatch.setattr(Encoder, "from_pretrained", None)
    vector = pd.read_parquet(index.folder).query(f"path == '{SAMPLE}' and start_seconds == 4.5")["embedding"].item()
    (hit,) = index.search(like=vector, top=1)
    assert (hit.path, hit.best_seconds, hit.score) == (str(SAMPLE), 4.5, pytest.approx(1))
    for like in (hit, vector.tolist(), 3 * torch.tensor(vector)[None]):
        assert index.search(like=like, top=1)[0].best_seconds == 4.5
    found = run_cli(capsys, "search", index.folder, "--like", SAMPLE, "--at", 4.6, "--json")[1]
    assert json.loads(found)[0]["best_seconds"] == 4.5


def test_bad_queries_are_refused(index):
    for options, message in [
        ({"like": np.ones(5)}, "has 5 values"),
        ({"like": np.ones((3, 144))}, "holds 3 vectors"),
        ({"like": np.zeros(144)}, "is zero"),
        ({"like": Hit("/no/such.mp4", 0, 1, 1)}, "not in the index"),
        ({"like": Hit(str(SAMPLE), 90, 91, 1)}, "indexed from 0 to 6 s"),
        ({"like": np.ones(144), "under": "/no/such"}, "no such folder"),
        ({"like": SAMPLE, "kind": "audio"}, "kind"),
        ({"like": SAMPLE, "per_file": 0}, "per_file"),
        ({"like": SAMPLE, "min_score": float("nan")}, "min_score"),
    ]:
        with pytest.raises(ValueError, match=message):
            index.search(**options)


def test_an_open_index_loads_its_model_once_and_sees_new_rows(index, tiny, monkeypatch):
    loads = []
    monkeypatch.setattr(Encoder, "from_pretrained", lambda *_, **__: loads.append(1) or tiny)
    assert index.search(like=MEDIA / "grey.jpg")[0].path != str(MEDIA / "grey.jpg")
    build_index(MEDIA / "grey.jpg", index.folder, tiny)
    assert index.search(like=MEDIA / "grey.jpg")[0].path == str(MEDIA / "grey.jpg")
    assert loads == [1]


def test_a_hit_ends_with_its_video_and_its_tile_is_drawn(tmp_path, tiny):
    video = write_video(tmp_path / "short.mp4", [np.full((48, 64, 3), 200, np.uint8)] * 11, fps=10)
    build_index(video, tmp_path / "index", tiny, Sampling(fps=0.1))
    (hit,) = search(tmp_path / "index", like=video, encoder=tiny)
    assert (hit.end_seconds, hit.best_seconds) == pytest.approx((1.1, 0))
    draw_sheet([hit], tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").getpixel((160, 60)) == pytest.approx((200, 200, 200), abs=3)


def test_a_sheet_is_limited_by_the_hits_that_it_would_hold(index, tmp_path, capsys):
    with pytest.raises(ValueError, match="at most 200 hits, not 201"):
        draw_sheet([Hit(str(SAMPLE), 0, 1, 1)] * 201, tmp_path / "sheet.png")
    flags = "--like", SAMPLE, "--at", 0, "--top", 1000, "--kind", "image", "--sheet", tmp_path / "sheet.png"
    assert run_cli(capsys, "search", index.folder, *flags)[0] == 0


def test_clips_show_their_hits(tmp_path):
    ramp = write_video(tmp_path / "ramp.mp4", [np.full((48, 64, 3), 5 * n, np.uint8) for n in range(40)], fps=10)
    hits = [
        Hit(str(ramp), 1.5, 3, 1),
        Hit(str(MEDIA / "rotate_90.mp4"), 0, 0.5, 1),
        Hit(str(tmp_path / "gone.mp4"), 0, 1, 1),
        Hit(str(MEDIA / "exif_6.jpg"), 0, 0, 1),
    ]
    with pytest.warns(MediaWarning, match="gone.mp4"):
        written = write_clips(hits, tmp_path / "clips")
    assert [path.name for path in written] == ["001-ramp-1.5s.mp4", "002-rotate_90-0.0s.mp4", "004-exif_6.jpg"]
    levels = [frame.pixels.mean() for frame in read_frames(written[0], Sampling(fps=10))]
    np.testing.assert_allclose(levels, 5 * np.arange(15, 30), atol=2.4)  # under half of the step between frames
    for path, hit in zip(written[1:], hits[1::2], strict=True):
        clip, source = (next(read_frames(each)).pixels.astype(int) for each in (path, hit.path))
        assert np.abs(clip - source).mean() < 5


@pytest.mark.filterwarnings("ignore:.*stands still")
def test_a_clock_that_jumps_costs_only_its_frames(tmp_path, tiny):
    """It holds 4 s of pictures, and claims 11 hours."""
    assert build_index(DATA / "media-reports-2" / "clock_jump.mp4", tmp_path / "index", tiny).rows <= 4
    last = pd.read_parquet(tmp_path / "index").iloc[-1]
    hits = search(tmp_path / "index", like=last["embedding"])
    assert hits[0].end_seconds > hits[0].best_seconds > 10 * 3600
    draw_sheet(hits[:1], tmp_path / "sheet.png")
    red, green, _ = np.asarray(Image.open(tmp_path / "sheet.png"))[30:180, 20:300].mean((0, 1))
    assert green > red + 30  # it begins red
    (clip,) = write_clips([replace(hits[0], start_seconds=0)], tmp_path)
    with av.open(str(clip)) as written:
        assert sum(1 for _ in written.decode(video=0)) < 200


def test_a_clip_keeps_its_sound(tmp_path):
    (path,) = write_clips([Hit(str(footage("bigbuckbunny.mp4")), 2, 2.4, 1)], tmp_path)
    with av.open(str(path)) as clip:
        assert [stream.codec_context.name for stream in clip.streams] == ["h264", "aac"]
        assert [float(s.duration * s.time_base) for s in clip.streams] == pytest.approx([0.4, 0.4], abs=0.03)
        assert max(np.abs(frame.to_ndarray()).max() for frame in clip.decode(audio=0)) > 0.001


def test_a_clip_that_cannot_be_encoded_is_left_out(tmp_path):
    wide = write_video(tmp_path / "wide.mkv", [np.zeros((2, 17_000, 3), np.uint8)] * 2, fps=2, codec="ffv1")
    with pytest.warns(MediaWarning, match="cannot be encoded as H.264"):
        assert write_clips([Hit(str(wide), 0, 1, 1)], tmp_path / "clips") == []


def test_control_characters_are_escaped(tmp_path, tiny, capsys):
    path = shutil.copy(MEDIA / "grey.jpg", tmp_path / "猫\x1b]0;title\x07\n\x9b.jpg")
    build_index(path, tmp_path / "index", tiny)
    command = "search", tmp_path / "index", "--like", path, "--at", 0
    assert run_cli(capsys, *command, "--clips", tmp_path / "clips")[1].endswith("猫\\x1b]0;title\\x07\\n\\x9b.jpg\n")
    assert [clip.name.isprintable() for clip in (tmp_path / "clips").iterdir()] == [True]
    as_json = run_cli(capsys, *command, "--json")[1]
    assert (as_json.strip().isprintable(), json.loads(as_json)[0]["path"]) == (True, str(path))
