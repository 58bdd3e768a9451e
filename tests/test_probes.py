"""evaluate with probes, and with lists of options."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from helpers import K25, TINY_SIGLIP, run_cli
from material import write_video
from moonvit3d import Encoder, Sampling
from moonvit3d.evaluation import evaluate, probes


@pytest.fixture
def points():
    labels = torch.arange(300) % 4
    return F.normalize(torch.randn(300, 12) + torch.eye(12)[labels]), torch.stack([torch.arange(300), labels], 1)


def test_knn_is_scikit_learns_with_dinos_weights_and_leaves_one_out(points):
    vectors, examples = points
    oracle = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    for fitted, queries, theirs in ((100, torch.arange(100, 300), vectors[100:]), (300, torch.arange(300), None)):
        votes = probes.knn_scores(vectors, examples[:fitted], queries, 4)
        expected = oracle.fit(vectors[:fitted], examples[:fitted, 1]).predict_proba(theirs)
        np.testing.assert_allclose(votes / votes.sum(1, keepdim=True), expected, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_logistic_regression_is_scikit_learns(points, mode):
    vectors, labels = points[0], points[1][:, 1]
    with mode():
        weight, bias = probes.fit_logistic(vectors.clone(), labels.clone(), 0.1)
    expected = LogisticRegression(C=10, tol=1e-8).fit(vectors.double(), labels).predict_proba(vectors)
    np.testing.assert_allclose((vectors @ weight + bias).softmax(1), expected, atol=2e-3)


def test_the_linear_probe_reads_nearly_parallel_vectors_and_never_picks_an_unseen_class():
    labels = torch.arange(60) % 2 * 2
    vectors = F.normalize(1000 + torch.randn(60, 8) + 9 * torch.eye(8)[labels])
    scores = probes.linear_scores(vectors, torch.stack([torch.arange(40), labels[:40]], 1), torch.arange(40, 60), 3)
    assert torch.equal(scores.argmax(1), labels[40:]) and scores[:, 1].isneginf().all()


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """Clips 0 to 3 are red, and 4 to 7 are blue."""
    folder = tmp_path_factory.mktemp("clips")
    for k in range(8):
        colour = np.array([200 + 5 * k, 20, 20][:: 1 if k < 4 else -1], np.uint8)
        write_video(folder / f"{k}.mp4", [np.tile(colour, (56, 56, 1))] * 4, fps=2)
    (folder / "bad.mp4").touch()

    def write(*rows, header="path,label,split"):
        (folder / "labels.csv").write_text("\n".join([header, *(row.replace(",", ".mp4,", 1) for row in rows)]))
        return folder / "labels.csv"

    return write


TRAIN = [f"{k},{'red' if k < 4 else 'blue'},train" for k in (0, 1, 4, 5)]
TEST = ["2,red,test", "6,blue,test", "3,blue,test"]  # the last label is wrong


@pytest.mark.parametrize("probe", [None, "knn", "linear"])
def test_a_probe_is_fitted_on_train_and_scored_on_test(tiny, write, probe):
    leak = "3,blue,train"
    result = evaluate(write(*TRAIN, leak, "bad,red,train", *TEST, "7,red,val"), tiny, probe=probe)
    assert (result.probe, result.clips, result.training_clips, len(result.problems)) == (probe or "knn", 3, 4, 1)
    assert [method.scores["top-1"].value for method in result.methods] == [2 / 3] * 3
    assert "fitted on 4 clips" in str(result)


def test_without_splits_a_clip_does_not_vote_for_itself(write):
    rows = [row.removesuffix(",train") for row in TRAIN] + ["7,lonely"] * 2
    encoder = Encoder.from_pretrained(TINY_SIGLIP, device="cpu")
    with pytest.warns(UserWarning, match="no test split"):
        result = evaluate(write(*rows, header="path,label"), encoder, probe="knn", baselines=False)
    assert (result.methods[0].scores["top-1"].value, "k-NN leaving one out" in str(result)) == (4 / 5, True)


def test_a_label_that_train_lacks_is_named(tiny, write):
    with pytest.warns(UserWarning, match="'green' on line 6"):
        assert evaluate(write(*TRAIN, "2,green,test"), tiny, baselines=False).methods[0].scores["top-1"].value == 0
    with pytest.raises(ValueError, match="No other clip of the train split"):
        evaluate(write("bad,red,train", "2,red,test"), tiny, Sampling(num_frames=1))


def test_lists_give_a_table_a_csv_and_a_figure(write, tmp_path, capsys, monkeypatch):
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: drawn.append(self) or save(self, *a, **k))
    lists = "--num-frames", "4,1", "--max-patches", 4, "--max-patches", 16, "--frames-per-group", "1,4"
    status, out, _ = run_cli(
        capsys, "evaluate", write(*TRAIN, *TEST), "--model", K25, *lists, "-o", tmp_path / "s", "--json"
    )
    table = pd.read_csv(tmp_path / "s.csv")
    assert (status, len(table), len(json.loads(out)["methods"])) == (0, 8, 8)
    assert (table["frames_per_clip"] == table["num_frames"]).all()
    groups = np.ceil(table["num_frames"] / table["frames_per_group"])
    assert (table["tokens_per_clip"] == groups * table["max_patches"] / 4).all()
    assert np.allclose(table[["top-1", "top-1_low", "top-1_high"]], [2 / 3, 0.2077, 0.9385], atol=1e-4)

    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG") and len(drawn[0].legends[0].get_texts()) == 4
    for axes, column in zip(drawn[0].axes, ("frames", "tokens", "seconds"), strict=True):
        points = [x for line in axes.lines if line.get_linestyle() == "-" for x in line.get_xdata()]
        assert sorted(points) == pytest.approx(sorted(table[f"{column}_per_clip"]))
        assert np.allclose(axes.collections[0].get_segments()[0][:, 1], [20.77, 93.85], atol=0.01)


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ("path,label", ["--probe", "linear"], "Add a split column"),
        ("path,label,start_seconds,end_seconds", [], "start_seconds and end_seconds cannot be set"),
        ("path,caption", ["--probe", "knn"], "needs classes"),
        ("path,label", ["--probe", "svm"], "probe must be one of"),
        ("path,label", ["--probe", "knn", "--template", "a {}"], "template does not apply"),
        ("path,label", ["--num-frames", "1,x"], "--num-frames takes whole numbers"),
        ("path,label", ["--frames-per-group", "1,5"], "frames_per_group must be"),
        ("path,label", ["--num-frames", "1,2", "--fps", 1], "not both"),
        ("path,label", ["--format", "pdf"], "need -o"),
        ("path,label", ["-o", "labels"], "would overwrite an input"),
    ],
)
def test_what_is_refused_before_the_model_loads(write, capsys, monkeypatch, header, options, message):
    monkeypatch.chdir(write("0,red", "4,blue", header=header).parent)
    status, _, errors = run_cli(capsys, "evaluate", "labels.csv", "--model", ".", *options)
    assert (status, message in errors) == (1, True), errors


def test_a_held_out_split_of_another_name_must_be_named(tiny, write):
    file = write(*TRAIN, "2,red,testing", "6,blue,testing")
    with pytest.raises(ValueError, match="--split testing or --split all"):
        evaluate(file, tiny)
    result = evaluate(file, tiny, split="testing", baselines=False)
    assert (result.clips, result.training_clips) == (2, 4)


def test_a_clip_with_several_labels_is_named(tiny, write):
    with pytest.warns(UserWarning, match=r"1 clip\(s\) have several labels, such as on lines 6 and 7"):
        assert evaluate(write(*TRAIN, "2,red,test", "2,blue,test"), tiny, baselines=False).clips == 1
