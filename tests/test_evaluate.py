"""evaluate: its CSV files, its arithmetic, and one run on real weights."""

import json

import pytest
import torch

from helpers import SAMPLE, SIGLIP, run_cli
from material import photo
from moonvit3d import Sampling
from moonvit3d.evaluation import evaluate, read_labels, score_vectors

CLEAN = [("a.mp4", "café cat", "train"), ("sub/b.mp4", "dog, small", "test")]


@pytest.fixture
def write(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, _, _ in CLEAN:
        (tmp_path / name).touch()

    def write(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return tmp_path / "labels.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        'path,label,split\na.mp4,café cat,train\nsub/b.mp4,"dog, small",test',
        "\ufeffPath;Label;Split;;\r\na.mp4;café cat;Train;;\r\n;;;;\r\nsub\\b.mp4;dog, small;TEST;;\r\n",
        "My clips\r\rsplit\tnote\tlabel\tpath\rtrain\tx\tcafe\u0301\u00a0 cat\ta.mp4\rtest\t\tdog, small\tsub/b.mp4\r",
        'path, label, split\n./a.mp4 , café cat , train\npath,label,split\nsub/b.mp4, "dog,\nsmall", test\n',
    ],
    ids=["plain", "European Excel", "tabs under a title", "typed and joined"],
)
def test_files_as_people_save_them(write, tmp_path, text):
    labels = read_labels(write(text))
    assert [example[1:] for example in labels.examples] == [(tmp_path / name, *rest) for name, *rest in CLEAN]
    assert labels.problems == []
    assert labels.of_split(None) == ("test", labels.examples[1:])
    assert labels.of_split("all") == (None, labels.examples)


def test_bad_rows_are_named_by_line(write):
    rows = [
        "path,caption",
        "a.mp4,A Cat",
        "",
        "gone.mp4,x",
        "a.mp4,",
        "a.mp4,x, y",
        "sub/b.mp4,a cat",
        'a.mp4,"x',
        "a.mp4,y",
    ]
    labels = read_labels(write("\n".join(rows)))
    assert [example.text for example in labels.examples] == ["A Cat"] * 2
    causes = [
        "line 4: gone.mp4 is not a file",
        "line 5: has no caption",
        "line 6: has 3 cells",
        "line 8: its caption runs",
    ]
    assert all(cause in problem for cause, problem in zip(causes, labels.problems, strict=True))


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("path,label\na.mp4,café", "cp1252", "CSV UTF-8"),
        ("path,label\na.mp4,cat", "utf-16", "CSV UTF-8"),
        ("a.mp4,cat", "utf-8", "no header"),
        ("filename,class\r\na.mp4,cat", "utf-8", "it begins with 'filename,class'"),
        ("path,label,caption\na.mp4,cat,a cat", "utf-8", "one label or caption column"),
        ("path,label\n", "utf-8", "no rows"),
        ("path,label\ngone.mp4,cat", "utf-8", "line 2: gone.mp4"),
    ],
)
def test_files_that_are_refused(write, text, encoding, message):
    with pytest.raises(ValueError, match=message):
        read_labels(write(text, encoding))


def test_accuracy_has_wilsons_interval_and_a_tie_is_a_miss():
    clips = torch.eye(6)[[0] * 8 + [1]]
    clips = torch.cat([clips, torch.ones(1, 6)])
    scores = score_vectors("label", clips, torch.eye(6), [(clip, 0) for clip in range(10)])
    assert scores["top-1"] == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert scores["top-5"].value == 0.8  # the ninth clip ties with four other classes, behind one


def test_repeating_a_clips_captions_does_not_narrow_the_interval():
    texts = torch.eye(10)[[0, 1, 2, 3, 4, 5, 6, 7, 0, 0]]
    once = score_vectors("caption", torch.eye(10), texts, [(k, k) for k in range(10)])
    repeated = score_vectors("caption", torch.eye(10), texts.repeat(5, 1), [(k % 10, k) for k in range(50)])
    assert once["recall@1"] == pytest.approx(repeated["recall@1"])
    assert (once["recall@1"].value, once["recall@10"].value) == (0.8, 1)


def test_on_real_weights(siglip, write, tmp_path, capsys, monkeypatch):
    for name in ("chelsea.png", "coffee.png"):
        photo(name).save(tmp_path / name)
    rows = ["path,label", "chelsea.png,Cat", "coffee.png,rocket", f"{SAMPLE},cat", "a.mp4,coffee"]
    file, sampling = write("\n".join(rows)), Sampling(end_seconds=1, max_patches=64)
    result = evaluate(file, siglip, sampling)
    assert (result.clips, result.texts) == (3, 3)
    assert [(method.name, method.sampling.fps, method.scores["top-1"].value) for method in result.methods] == [
        ("changed frames", None, 2 / 3),
        ("every frame", None, 2 / 3),
        ("half of the frames", 1, 2 / 3),
    ]
    assert "66.7 (21 to 94)" in str(result)

    monkeypatch.setattr("moonvit3d.Encoder.from_pretrained", lambda *_, **__: siglip)
    flags = "--model", SIGLIP, "--end-seconds=1", "--max-patches=64", "--no-baselines", "--json"
    status, output, errors = run_cli(capsys, "evaluate", file, *flags)
    assert status == 3
    assert "line 5" in errors and "is empty" in errors
    assert [method["scores"]["top-1"]["value"] for method in json.loads(output)["methods"]] == [2 / 3]


@pytest.mark.parametrize("typo", ["test.", "tset"])
def test_a_row_with_a_mistyped_split_is_named(siglip, write, typo):
    splits = ["test", typo, "train", "val", ""]
    file = write("\n".join(["path,label,split", *(f"{SAMPLE},class {k},{split}" for k, split in enumerate(splits))]))
    with pytest.warns(UserWarning, match=rf"1 row\(s\) are left out, such as line 3, whose split is '{typo}'"):
        assert evaluate(file, siglip, Sampling(num_frames=1, max_patches=4), baselines=False).clips == 1
