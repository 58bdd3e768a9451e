"""Labelling a video over time by text."""

import json
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from PIL import Image

from helpers import K25, SAMPLE, SIGLIP, run_cli
from moonvit3d import CheckpointError, Encoder, Sampling
from moonvit3d.checkpoints.files import CheckpointFiles
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.timeline import find_segments, label_timeline

LABELS = ["a cat", "a cup of coffee", "a rocket"]  # the sample shows each for 2 s
SAMPLING = Sampling(fps=1, frames_per_group=1)


@pytest.fixture(scope="module")
def embedding(siglip):
    return siglip.encode(SAMPLE, SAMPLING, tokens=False)


def spans(segments):
    return [(segment.label, segment.start_seconds, segment.end_seconds) for segment in segments]


def test_scenes_get_their_labels_or_none(siglip, embedding):
    assert spans(label_timeline(embedding, LABELS, siglip)) == [(LABELS[n], 2 * n, 2 * n + 2) for n in range(3)]
    segments = label_timeline(embedding, [LABELS[1], "a giraffe"], siglip)
    assert spans(segments) == [(None, 0, 2), (LABELS[1], 2, 4), (None, 4, 6)]
    assert spans(label_timeline(embedding, ["a giraffe"], siglip, min_score=0)) == [("a giraffe", 0, 6)]


def test_the_scale_and_bias_are_siglips_and_survive_a_save(siglip, tmp_path, monkeypatch):
    own = siglip.model.text_encoder_files
    assert own.scale_and_bias() == pytest.approx((117.33, -12.93), abs=0.01)  # exp(logit_scale), logit_bias
    monkeypatch.setattr(type(own), "tensors", lambda self: {})  # 440 MB that are not needed here
    own.save(tmp_path)
    saved = replace(own, files=CheckpointFiles(tmp_path), in_subfolder=True)
    assert saved.scale_and_bias() == own.scale_and_bias()
    (tmp_path / "text" / "calibration.safetensors").unlink()
    with pytest.raises(CheckpointError, match="moonvit3d extract"):
        saved.scale_and_bias()


def test_the_command_takes_a_video_or_its_embedding(siglip, embedding, tmp_path, capsys, monkeypatch):
    loaded = []
    monkeypatch.setattr(Encoder, "from_pretrained", lambda source, **_: loaded.append(source) or siglip)
    embedding.save(tmp_path / "saved.safetensors")
    saved = json.loads(run_cli(capsys, "timeline", tmp_path / "saved.safetensors", *LABELS, "--json")[1])
    assert [segment["label"] for segment in saved] == LABELS

    status, out, _ = run_cli(capsys, "timeline", SAMPLE, *LABELS, "--fps", 0.45, "--plot", tmp_path / "plot.png")
    assert (status, [line.split("  ")[-1] for line in out.splitlines()]) == (0, LABELS)
    assert "06.0" in out.splitlines()[-1]  # the video's end, although the last sample lasts until 6.7 s
    strip = np.asarray(Image.open(tmp_path / "plot.png").convert("RGB"))[:100]
    assert len(np.unique(strip.reshape(-1, 3), axis=0)) > 1000  # the thumbnails
    assert loaded == [SIGLIP, DEFAULT_MODEL]


def test_the_labels_are_the_best_sequence():
    rng, labels = np.random.default_rng(0), ["a", "b", None]
    for _ in range(30):
        logits, times = 2 * rng.standard_normal((5, 2)), np.cumsum(rng.uniform(0.2, 2, 6))
        evidence = np.column_stack([logits, np.zeros(5)]) * np.diff(times)[:, None]  # the logit of 0.5 is 0
        best = max(
            product(range(3), repeat=5),
            key=lambda path: evidence[range(5), path].sum() - 1.5 * np.count_nonzero(np.diff(path)),
        )
        segments = find_segments(logits, labels[:2], times[:-1], times[1:], min_score=0.5, smoothing=1.5)
        said = [next(s.label for s in segments if start < s.end_seconds) for start in times[:-1]]
        assert said == [labels[choice] for choice in best]
        assert all(a.end_seconds == b.start_seconds and a.label != b.label for a, b in pairwise(segments))
        assert all((segment.score > 0.5) == (segment.label is not None) for segment in segments)


def test_timelines_that_cannot_work(siglip, tiny, embedding, capsys):
    for arguments, message in [
        ((SAMPLE, "a cat", siglip), "list of texts"),
        ((SAMPLE, ["a cat", " "], siglip), "list of texts"),
        ((SAMPLE, LABELS, tiny), "no text encoder"),
        ((tiny.encode(SAMPLE), LABELS, siglip), "Use that model"),
        ((embedding, LABELS, siglip, Sampling(fps=5)), "pass the video"),
    ]:
        with pytest.raises(ValueError, match=message):
            label_timeline(*arguments)
    assert "absent.mp4" in run_cli(capsys, "timeline", "absent.mp4", "a cat", "--model", "no/such-model")[2]
    assert "below 1" in run_cli(capsys, "timeline", SAMPLE, "a cat", "--model", K25, "--min-score", 2)[2]
