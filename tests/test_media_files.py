"""Which files of a folder are taken, and what is said of the rest."""

import os

from helpers import posix_only
from moonvit3d.media.files import find_media


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("text")
    return [str(folder / name) for name in names]


def test_other_suffixes_are_counted(tmp_path):
    media = touch(tmp_path, "a.CR2", "b.dav", "c.dng", "d.insp", "e.insv", "f.nef")
    touch(tmp_path, "a.xmp", "b.XMP", "code.ts", "README", ".hidden.txt")
    found = find_media([str(tmp_path)])
    assert (found.files, found.passed_over) == (media, {".xmp": 2, ".ts": 1, "": 1})


def test_a_proxy_is_passed_over_where_its_original_is_beside_it(tmp_path):
    proxies = touch(tmp_path, "GOPR0001.LRV", "GL010002.LRV", "GL020002.LRV", "LRV_20240101_120000_11_003.lrv")
    kept = touch(tmp_path, "GH020002.MP4", "GL010004.LRV", "GOPR0001.MP4", "GX010002.MP4")
    kept += touch(tmp_path, "VID_20240101_120000_00_003.insv", "elsewhere/GOPR0001.LRV")
    found = find_media([str(tmp_path)])
    assert (found.files, found.passed_over) == (kept, {".lrv": 4})
    assert proxies[0] in find_media([str(tmp_path), proxies[0]]).files


@posix_only
def test_dead_links_and_folders_that_cannot_be_listed(tmp_path, monkeypatch):
    touch(tmp_path, "locked/a.jpg")
    for name, target in {"nas": "gone", "a.jpg": "gone.jpg", "b.jpg": "gone.jpg", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scandir(path.replace("locked", "absent")))

    found = find_media([str(tmp_path)])
    assert found.files == [str(tmp_path / name) for name in ("a.jpg", "b.jpg")]  # to fail by name
    assert (list(found.failures), found.passed_over) == ([str(tmp_path / "locked")], {})
