"""The batcher and the runner: threads, shared batches, and whose fault a failure is."""

import builtins
import io
import logging
import threading
import time
from itertools import count, islice

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import K25, MEDIA, SAMPLE, noise, relative_error, run_python, small_config
from moonvit3d import Clip, Encoder, MediaError, MoonViT3D, Sampling, plan
from moonvit3d.inference import pipeline
from moonvit3d.inference.batcher import FairBatcher
from moonvit3d.inference.jobs import EncodedGroup, Finished, Job
from moonvit3d.inference.runner import Runner
from moonvit3d.media import open_media


def decoding_threads():
    return [thread for thread in threading.enumerate() if thread.name == "moonvit3d-decode"]


def test_decoding_stays_a_bounded_step_ahead_and_ends_with_its_consumer(tiny):
    made = []
    camera = (made.append(index) or noise(28, 28, seed=index) for index in count())
    stream = tiny.stream(Clip(camera, fps=30))
    assert len(list(islice(stream, 2))) == 2
    time.sleep(0.3)  # gives an unbounded thread the chance to run away
    assert len(decoding_threads()) == 1
    stream.close()
    assert decoding_threads() == []
    assert len(made) <= 4 * (2 + 2)


def test_a_live_group_does_not_wait_for_the_next_frame(tiny):
    consumed, buffer = threading.Event(), np.empty((28, 28, 3), np.uint8)

    def camera():
        for frame in noise(4, 28, 28):
            buffer[:] = frame  # cameras reuse their buffer
            yield buffer
        assert consumed.wait(30)

    for group in tiny.stream(Clip(camera(), fps=30)):
        consumed.set()
        assert torch.equal(group.tokens, tiny.encode(Clip(noise(4, 28, 28), fps=30)).tokens)
    assert consumed.is_set()


def test_failures_reach_the_caller_and_end_the_thread(tiny):
    def camera():
        yield from noise(5, 28, 28)
        raise RuntimeError("unplugged")

    with pytest.raises(RuntimeError, match="unplugged"):
        tiny.encode(Clip(camera(), fps=2))
    with pytest.raises(MediaError, match=r"empty\.mp4"):
        tiny.encode([SAMPLE, MEDIA / "empty.mp4", SAMPLE])
    assert decoding_threads() == []


def test_overflow_and_a_full_gpu_are_named(monkeypatch):
    encoder = Encoder(MoonViT3D(small_config()))
    encoder.model.projector.proj.fc2.bias.data[0] = torch.inf
    with pytest.raises(ValueError, match="not finite"):
        encoder.encode(noise(28, 28))

    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(encoder.model.tower, "forward", full)
    with pytest.raises(MemoryError, match="max_patches"):
        encoder.encode(noise(28, 28))


def test_a_stream_left_open_does_not_hold_up_exit():
    code = f"""
import av, moonvit3d
av.logging.set_level(av.logging.DEBUG)
stream = moonvit3d.Encoder.from_pretrained({str(K25)!r}).stream({str(SAMPLE)!r}, moonvit3d.Sampling(fps=500))
print(next(stream).start_seconds.item())
"""
    assert run_python("-c", code).stdout == "0.0\n"


@pytest.fixture
def batches(monkeypatch):
    """The grids of each run of the model."""
    seen, run = [], Runner._run
    monkeypatch.setattr(Runner, "_run", lambda self, work: seen.append([g.grid for _, g in work]) or run(self, work))
    return seen


@pytest.mark.parametrize(("workers", "ahead"), [(2, 0), (5, 0), (3, 1)])
def test_results_are_bit_equal_for_any_workers_and_launching_ahead(tiny, batches, monkeypatch, workers, ahead):
    file = io.BytesIO(SAMPLE.read_bytes())
    inputs = [file, file, *(noise(30 + 9 * k, 90, seed=k) for k in range(20)), MEDIA / "animated.gif", SAMPLE]
    expected, expected_batches = Encoder(tiny.model, workers=1).encode(inputs), batches.copy()
    batches.clear()
    monkeypatch.setattr(Runner, "batches_ahead", ahead)
    for ours, alone in zip(Encoder(tiny.model, workers=workers).encode(inputs), expected, strict=True):
        assert torch.equal(ours.tokens, alone.tokens)
    assert batches == expected_batches


def test_inputs_decode_side_by_side_and_while_the_model_runs(tiny):
    together, model_is_running, decoded_meanwhile = threading.Barrier(2), threading.Event(), threading.Event()

    def frames(index):
        if index < 2:
            together.wait(30)
        if index == 2:
            assert model_is_running.wait(30)
            decoded_meanwhile.set()
        yield noise(28, 28)

    def hook(*_):
        model_is_running.set()
        assert decoded_meanwhile.wait(30)

    with tiny.model.tower.register_forward_hook(hook):
        assert len(Encoder(tiny.model, workers=2).encode([Clip(frames(index), fps=2) for index in range(4)])) == 4


def test_a_long_list_is_read_a_bounded_step_ahead(tiny, monkeypatch):
    made = []
    monkeypatch.setattr("moonvit3d.inference.jobs.open_media", lambda *args: made.append(1) or open_media(*args))
    jobs = [Job(noise(112, 112), Sampling()) for _ in range(200)]  # 16 to a batch
    results = pipeline.embed_each(tiny.model, jobs, workers=2)
    next(results)
    time.sleep(0.3)  # gives an unbounded thread the chance to run away
    results.close()
    assert len(made) <= 16 * 4
    assert decoding_threads() == []


def test_different_samplings_share_a_batch(tiny, batches):
    clip = Clip(noise(4, 56, 56), fps=2)
    samplings = [Sampling(), Sampling(max_patches=4), Sampling(num_frames=2), Sampling(frames_apart=True)]
    results = list(pipeline.embed_each(tiny.model, [Job(clip, each, keep_tokens=True) for each in samplings]))
    assert batches == [[(4, 4, 4), (4, 2, 2), (2, 4, 4)], [(4, 4, 4)]]  # another method is another run
    for result, sampling in zip(results, samplings, strict=True):
        assert relative_error(result.embedding.tokens, tiny.encode(clip, sampling).tokens) < 1e-5


def test_a_lone_job_leaves_an_open_queue(tiny):
    batcher = FairBatcher(tiny.model, decoder="pyav", workers=1)
    events = pipeline.run(batcher, Runner(tiny.model))
    for _ in range(2):
        batcher.submit(Job(noise(28, 28), Sampling()))
        assert [type(event) for _, event in islice(events, 3)][1:] == [EncodedGroup, Finished]
    batcher.stop()
    assert list(events) == []


def test_an_endless_job_does_not_starve_a_short_one_and_can_be_cancelled(tiny):
    batcher = FairBatcher(tiny.model, decoder="pyav", workers=1)
    endless, short = Job(Clip((noise(28, 28) for _ in count()), fps=2), Sampling()), Job(noise(28, 28), Sampling())
    thread = batcher.submit(endless)
    batcher.submit(short)
    for job, event in pipeline.run(batcher, Runner(tiny.model)):
        if job is short and isinstance(event, Finished):
            batcher.cancel(endless)
            thread.join(30)
            assert not thread.is_alive()
            batcher.stop()
    assert decoding_threads() == []


def slow_frames(made, count):
    for frame in noise(count, 28, 28):
        time.sleep(0.002)
        made.append(frame)
        yield frame


def test_jobs_take_turns_to_decode(tiny):
    """With a model that keeps up, nothing but the turns makes the long job pause."""
    batcher, made = FairBatcher(tiny.model, decoder="pyav", workers=1), []
    long, short = Job(Clip(slow_frames(made, 400), fps=2), Sampling()), Job(noise(28, 28), Sampling())
    batcher.submit(long)
    batcher.submit(short)
    before = len(made)
    assert any(job is short and isinstance(event, Finished) for batch in batcher.batches() for job, event in batch)
    during = len(made) - before
    batcher.stop()
    assert during <= 100


def test_a_job_that_is_cancelled_before_its_turn_is_never_opened(tiny, monkeypatch):
    monkeypatch.setattr("moonvit3d.inference.batcher._SLOW_TURN_SECONDS", 30)
    batcher, made = FairBatcher(tiny.model, decoder="pyav", workers=1), []
    entered, release = threading.Event(), threading.Event()

    def blocked():
        entered.set()
        assert release.wait(30)
        yield noise(28, 28)

    batcher.submit(Job(Clip(blocked(), fps=2), Sampling()))
    assert entered.wait(30)
    batcher.submit(waiting := Job(Clip(slow_frames(made, 4), fps=2), Sampling()))
    time.sleep(0.05)  # lets its thread join the queue
    batcher.cancel(waiting)
    release.set()
    batcher.stop()
    assert made == []


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (torch.OutOfMemoryError(), MemoryError),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), MemoryError),
        (None, ValueError),
    ],
)
def test_a_failure_in_the_model_belongs_to_its_input(tiny, tmp_path, failure, expected):
    def fail_on_large_groups(_, arguments, pooled):
        if arguments[1][:, 1].max() > 4 and failure:
            raise failure
        return tuple(each * torch.nan for each in pooled) if arguments[1][:, 1].max() > 4 else pooled

    Image.fromarray(noise(112, 112)).save(tmp_path / "large.png")
    long_clip = Clip(noise(40, 112, 112), fps=2)
    inputs = [noise(28, 28), tmp_path / "large.png", MEDIA / "empty.mp4", long_clip, noise(56, 56)]
    with tiny.model.tower.register_forward_hook(fail_on_large_groups):
        first, large, empty, video, last = tiny.encode(inputs, on_error="return")
        with pytest.raises(expected, match=r"large\.png"):
            tiny.encode(inputs)
    assert [type(empty), isinstance(large, expected), isinstance(video, expected)] == [MediaError, True, True]
    assert "large.png" in str(large)
    for embedding, media in ((first, inputs[0]), (last, inputs[-1])):
        assert relative_error(embedding.tokens, tiny.encode(media).tokens) < 1e-5


def test_a_batch_that_is_too_large_is_retried_smaller(tiny, caplog):
    def fail_on_large_batches(_, arguments):
        if len(arguments[1]) > 2:
            raise torch.OutOfMemoryError

    inputs = [noise(28, 28, seed=seed) for seed in range(7)]
    with tiny.model.tower.register_forward_pre_hook(fail_on_large_batches), caplog.at_level(logging.DEBUG, "moonvit3d"):
        retried = tiny.encode(inputs)
    assert relative_error(*(torch.cat([e.tokens for e in each]) for each in (retried, tiny.encode(inputs)))) < 1e-5
    assert "tried again" in caplog.text


@pytest.mark.parametrize("where", ["moonvit3d.preprocess.grouping.cut_patches", "moonvit3d.inference.runner.normalise"])
def test_a_bug_is_not_reported_as_a_bad_file(tiny, monkeypatch, where):
    monkeypatch.setattr(where, lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        tiny.encode([SAMPLE, SAMPLE], on_error="return")


def test_an_input_without_room_fails_alone(tiny, monkeypatch):
    monkeypatch.setattr("moonvit3d._utils.memory.available_bytes", lambda: 1000)
    video, image = tiny.encode([SAMPLE, noise(28, 28)], on_error="return")
    assert "tokens=False" in str(video)
    assert len(image.tokens) == 1


def test_inputs_that_fail_count_towards_the_progress(tiny):
    steps, jobs = [], [Job(each, Sampling()) for each in (MEDIA / "empty.mp4", SAMPLE, MEDIA / "absent.mp4")]
    list(pipeline.embed_each(tiny.model, jobs, advance=steps.append, count_inputs=True))
    assert sum(steps) == pytest.approx(3)


def test_a_file_is_opened_once_and_plan_decodes_no_still(tiny, tmp_path, monkeypatch):
    Image.fromarray(noise(64, 64)).save(tmp_path / "photo.jpg")
    opened, real_open = [], io.open
    for module in (io, builtins):
        monkeypatch.setattr(module, "open", lambda file, *a, **k: opened.append(file) or real_open(file, *a, **k))
    tiny.encode([SAMPLE, tmp_path / "photo.jpg"], progress=True)
    assert opened.count(SAMPLE) == opened.count(tmp_path / "photo.jpg") == 1

    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("decoded"))
    assert plan(tmp_path / "photo.jpg", tiny.config).frames == 1
