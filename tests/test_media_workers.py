"""Decoding in child processes that really crash, hang and fill memory."""

import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from contextvars import copy_context

import numpy as np
import psutil
import pytest

import faulty_decoder
from helpers import DATA, MEDIA, ROOT, posix_only
from moonvit3d import MediaError, MediaWarning, Sampling, read_frames
from moonvit3d.inference import pipeline
from moonvit3d.inference.batcher import FairBatcher
from moonvit3d.inference.jobs import Finished, Job
from moonvit3d.inference.runner import Runner
from moonvit3d.media import isolated_decoding, open_media, opening, pool
from moonvit3d.media.source import pixel_limit

GOOD = MEDIA / "vfr.mp4"


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Gives a video that has the named fault, and isolates all decoding."""
    monkeypatch.setattr(opening, "_open_content", faulty_decoder.open_content)
    with isolated_decoding():
        yield lambda fault: shutil.copy(GOOD, tmp_path / f"{fault}.mp4")


def pixels_of(media, sampling=None):
    return [frame.pixels.tobytes() for frame in read_frames(media, sampling)]


def wait_until(condition):
    give_up = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def busy_children():
    return [child._usage for child in list(pool.pool.children) if child._call_began < math.inf and child.files]


@pytest.mark.parametrize("name", ["rotate_90.mp4", "hevc_pq.mp4", "animated.gif", "alpha.png", "exif_6.jpg"])
def test_embeddings_are_the_same(tiny, name):
    expected = tiny.encode(MEDIA / name, sampling := Sampling(num_frames=5))
    with isolated_decoding():
        for media in (MEDIA / name, (MEDIA / name).read_bytes()):
            assert np.array_equal(tiny.encode(media, sampling).tokens, expected.tokens)


def test_files_keep_their_position_and_an_archive_gives_its_member(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(GOOD, "a.mp4")
    expected = pixels_of(GOOD)
    with isolated_decoding(), GOOD.open("rb", buffering=0) as file, zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert pixels_of(file) == pixels_of(archive.open("a.mp4")) == expected
        assert file.tell() == 0


@posix_only
def test_a_file_is_read_as_it_was_opened_or_not_at_all(tmp_path):
    expected, path = pixels_of(GOOD), shutil.copy(GOOD, tmp_path / "a.mp4")
    with isolated_decoding(), path.open("rb") as file, open_media(path) as source:
        shutil.move(shutil.copy(MEDIA / "one_fps.mp4", tmp_path), path)
        assert pixels_of(file) == expected
        pool.pool.end()  # so that another child must open it
        with pytest.raises(MediaError, match="was replaced"):
            source.frame_times()


def test_warnings_errors_and_the_pixel_limit_cross_over():
    with isolated_decoding():
        with pytest.warns(MediaWarning) as caught, open_media(DATA / "media-reports" / "damaged_packet.mp4") as source:
            list(source.frames_at([0, 3.9]))
        assert source.warnings == tuple(str(each.message) for each in caught)
        assert "damaged from 1.4 to 2.0" in source.warnings[0]  # the frame at 1.4 s was skipped

        with pytest.raises(MediaError, match=r"no_moov\.mp4: .*moov"):
            pixels_of(MEDIA / "no_moov.mp4")
        (limited := copy_context()).run(pixel_limit.set, 1000)
        with pytest.raises(MediaError, match="limit of 1,000 pixels"):
            limited.run(pixels_of, GOOD)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crash", r"crashed the decoder \(" + ("exit status" if os.name == "nt" else "Segmentation fault")),
        ("late-crash", "crashed the decoder"),
        ("exit", "exit status 7"),
        ("raise", "ZeroDivisionError"),
        ("late-spin", r"no progress for 0\.5 s"),
        ("circle", "no progress"),
        ("swell", r"more memory than the limit of 0\.25 GiB"),
    ],
)
def test_a_fault_costs_only_its_file(tiny, faulty, monkeypatch, fault, cause):
    monkeypatch.setattr(pool, "MAX_CHILD_BYTES", 2**28)
    jobs = [Job(path, Sampling(max_patches=4)) for path in (faulty("torch"), faulty(fault), GOOD)]
    if "progress" in cause:
        impatient_with(monkeypatch, fault)
    before, failed, after = pipeline.embed_each(tiny.model, jobs, workers=2)
    with pytest.raises(MediaError, match=f"{fault}.mp4: .*{cause}"):
        raise failed.error
    np.testing.assert_allclose(before.embedding.vectors, after.embedding.vectors, atol=1e-6)


def impatient_with(monkeypatch, fault):
    """Lowers the limit for that file alone, so that a busy machine does not fail the others."""
    call, impatient = pool.Child.call, set()

    def noting_the_file(child, file, method, *arguments, **options):
        if method == "open" and f"{fault}.mp4" in arguments[0]:
            impatient.add(file)
        child.stall_seconds = 0.5 if file in impatient else 60
        return call(child, file, method, *arguments, **options)

    monkeypatch.setattr(pool.Child, "call", noting_the_file)


def test_neither_a_long_scan_nor_a_slow_reader_is_a_hang(faulty, monkeypatch):
    pixels_of(GOOD)  # so that the child has imported av
    impatient_with(monkeypatch, "scan")
    frames = read_frames(faulty("scan"))
    next(frames)
    time.sleep(0.7)
    assert len(list(frames)) == 11


def test_a_child_that_died_while_idle_fails_no_file(faulty):
    expected = pixels_of(GOOD)
    for child in pool.pool.children:
        child._process.kill()
    assert pixels_of(GOOD) == expected


@pytest.fixture
def started(monkeypatch):
    """The children that were started, for a new pool of two. No call counts as slow, however busy the machine is."""
    pool.pool.end()
    children, start = [], pool.pool._start
    monkeypatch.setattr(pool.pool, "size", 2)
    monkeypatch.setattr(pool.pool, "_start", lambda: children.append(start()) or children[-1])
    monkeypatch.setattr(pool, "_SLOW_CALL_SECONDS", 60)
    return children


def test_more_streams_than_children_take_turns(started):
    samplings = [Sampling(start_seconds=k / 4, end_seconds=k / 4 + 2) for k in range(8)]
    expected = [pixels_of(GOOD, sampling) for sampling in samplings]
    with isolated_decoding(), ExitStack() as stack:
        streams = [stack.enter_context(closing(read_frames(GOOD, sampling))) for sampling in samplings]
        turns = [[frame.pixels.tobytes() for frame in frames] for frames in zip(*streams, strict=True)]
    assert [list(frames) for frames in zip(*turns, strict=True)] == expected
    assert [child.files for child in started] == [{}, {}]


def test_two_streams_of_one_file_keep_their_places_when_its_child_ends(started):
    expected = pixels_of(GOOD)
    with isolated_decoding(), open_media(GOOD) as source:
        early, late = read_frames(source), read_frames(source, Sampling(start_seconds=3))
        for number in range(6):
            assert [next(each).pixels.tobytes() for each in (early, late)] == expected[number::6]
            if number == 2:
                pool.pool.end()
    assert len(started) == 2


def test_64_videos_at_once_share_the_pool(started):
    def read(_):
        with isolated_decoding():
            return pixels_of(GOOD, Sampling(end_seconds=1))

    with ThreadPoolExecutor(64) as threads:
        assert list(threads.map(read, range(64))) == [pixels_of(GOOD)[:2]] * 64
    assert [child.files for child in started] == [{}, {}]
    assert str(GOOD) not in {file.path for child in started for file in child._usage.open_files()}


@pytest.mark.parametrize("fault", ["crash", "swell"])
def test_files_that_share_a_child_with_a_faulty_one_read_on(started, faulty, monkeypatch, fault):
    monkeypatch.setattr(pool, "MAX_CHILD_BYTES", 2**28)
    monkeypatch.setattr(pool.pool, "size", 1)
    expected, frames = pixels_of(GOOD), read_frames(GOOD)
    first = next(frames)
    with pytest.raises(MediaError, match=f"{fault}.mp4"):
        pixels_of(faulty(fault))
    assert [frame.pixels.tobytes() for frame in (first, *frames)] == expected
    assert len(pool.pool.children) == 1


def test_more_hanging_files_than_children_hold_up_no_other(started, faulty, monkeypatch):
    monkeypatch.setattr(pool, "_SLOW_CALL_SECONDS", 0.2)
    monkeypatch.setattr(pool.pool, "size", 1)
    expected, frames, hanging = pixels_of(GOOD), read_frames(GOOD), faulty("hang")
    first = next(frames)
    with isolated_decoding() as decoding, ThreadPoolExecutor(3) as threads:
        hung = [threads.submit(copy_context().run, pixels_of, hanging) for _ in range(3)]
        try:
            wait_until(busy_children)
            assert [frame.pixels.tobytes() for frame in (first, *frames)] == expected
            assert not any(each.done() for each in hung)
        finally:
            decoding.cancel()
    assert len(pool.pool.children) <= 1


def test_cancelling_ends_a_spin_while_opening(faulty):
    with isolated_decoding() as decoding:
        threading.Thread(target=lambda: (wait_until(busy_children), decoding.cancel())).start()
        with pytest.raises(MediaError, match=r"spin\.mp4: .*cancelled"):
            pixels_of(faulty("spin"))
    assert not busy_children()
    assert len(pixels_of(GOOD)) == 12


@pytest.mark.parametrize("is_slow", [False, True])
def test_jobs_pass_those_that_spin_and_cancelling_ends_these(tiny, tmp_path, faulty, is_slow):
    batcher = FairBatcher(tiny.model, decoder="pyav", workers=1)
    with open_media(faulty("late-spin")) as source, closing(pipeline.run(batcher, Runner(tiny.model))) as events:
        spinning = [Job(source, Sampling()), Job(faulty("spin"), Sampling())]
        threads = [batcher.submit(job) for job in spinning]
        batcher.submit(good := Job(faulty("scan") if is_slow else GOOD, Sampling(max_patches=4)))
        assert next((job, event.error) for job, event in events if isinstance(event, Finished)) == (good, None)

        wait_until(lambda: len(list(tmp_path.glob("*.spinning"))) == len(busy_children()) == 2)
        children = busy_children()
        for job, thread in zip(spinning, threads, strict=True):
            batcher.cancel(job)
            thread.join(30)
        assert not any(child.is_running() for child in children)


@pytest.mark.parametrize("ending", ["kill", pytest.param("Ctrl-C", marks=posix_only)])
def test_no_child_outlives_a_script_without_a_main_guard(tmp_path, faulty, ending):
    (script := tmp_path / "script.py").write_text(f"""
import signal, sys, threading
sys.path[:0] = {[str(ROOT), str(ROOT / "tests")]}
import faulty_decoder
from moonvit3d.media import isolated_decoding, opening, read_frames

def read(path):
    with isolated_decoding():
        for frame in read_frames(path):
            print(frame.seconds, flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
opening._open_content = faulty_decoder.open_content
thread = threading.Thread(target=read, args=[{str(MEDIA / "grey.jpg")!r}])  # its children must outlive it
thread.start()
thread.join()
try:
    read({str(faulty("late-spin"))!r})
except KeyboardInterrupt:
    pass
""")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-W", "error", script], process_group=0, **pipes) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == ["0.0\n"] * 2
        children = psutil.Process(parent.pid).children()
        wait_until((tmp_path / "late-spin.spinning").exists)
        parent.kill() if ending == "kill" else os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate(timeout=30) == ("", "")  # the children hold its stderr for as long as they live
    assert len(children) == 2  # one decoder, and the guardian
