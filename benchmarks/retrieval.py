"""Training for retrieval on real video: what a head gains, whether a group carries order, and Toggle.

FOOTAGE holds workouts/, captions/ and order/, each with a labels.csv. docs/training.md says where they come from.
Each learning rate is chosen on the last third of the training split. --work keeps the tower's output for the next run.

Usage: python benchmarks/retrieval.py FOOTAGE [order] [workouts] [--work FOLDER]
"""

import argparse
import csv
import json
import random
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from moonvit3d.training.feed import FeatureCache, Input
from moonvit3d.training.pairs import read_pairs
from moonvit3d.training.towers import head_input_model
from moonvit3d.training.trainer import METRICS, Trainer, train
from torch import Tensor

from material import write_video
from measuring import DTYPE, SIGLIP, publish
from moonvit3d import Embedding, Encoder, Sampling, read_frames
from moonvit3d.evaluation import Score, evaluate, read_labels, score_vectors
from moonvit3d.evaluation.evaluating import DEFAULT_TEMPLATE
from moonvit3d.evaluation.labels import Example
from moonvit3d.model.heads import motion_weights
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks
from moonvit3d.training.retrieval import RetrievalObjective

SEEDS, RUN = (0, 1, 2), {"steps": 100, "batch_size": 32}
LEARNING_RATES, PROBE_PENALTIES = (5e-5, 2e-4, 1e-3, 5e-3), (1e-2, 1e-3, 1e-4, 1e-5)  # the first of equals wins
ONE_GROUP = Sampling(num_frames=4, max_patches=100, frames_apart=True, reuse_patches=True)
# A budget at most halves a frame's patches, so a quarter of the tokens needs two groups to start from.
TWO_GROUPS = replace(ONE_GROUP, frames_per_group=2)  # 216 tokens for a 4:3 clip
TOGGLE = {"toggle_tokens": 54, "toggle_every": 10}
QUARTER = replace(TWO_GROUPS, max_tokens=TOGGLE["toggle_tokens"])  # one group, of half the patches

Features = Callable[[Input], Embedding]  # what the head reads


class Result(NamedTuple):
    score: Score  # top-1 or recall at 1, as `evaluate` gives it
    hits: Tensor  # (clips,): the share of each clip's queries that were right


class UnsavedObjective(RetrievalObjective):
    def save(self, folder: Path) -> None:
        """Only the head is wanted, and it is read from memory."""


class Bench:
    """Runs the real trainer, and scores heads. All runs share one cache of the frozen tower's output."""

    def __init__(self, work: Path) -> None:
        self.work, self.output = work, work / "run"
        (work / "cache").mkdir(parents=True, exist_ok=True)
        self._encoder = Encoder.from_pretrained(SIGLIP, device="cpu", dtype=DTYPE)
        frozen = head_input_model(Encoder.from_pretrained(SIGLIP, device="cpu").model)
        on_disk = FeatureCache(frozen, getattr(torch, DTYPE), work / "cache", Ranks(), tokens=False)
        self.features = cache(on_disk.features)  # reading the files would be most of a step
        self._encode_text, self._loaded = cache(self._encoder.encode_text), (None, None)
        self.untrained = torch.eye(frozen.config.hidden_size, 2 * frozen.config.hidden_size)

    def new_run(self, data: Path, sampling: Sampling, **options: Any) -> Options:
        shutil.rmtree(self.output, ignore_errors=True)
        self.output.mkdir()
        (self.output / "cache").symlink_to(self.work / "cache")
        fixed = {"model": SIGLIP, "objective": "retrieval", "held_out": "none", "device": "cpu", "dtype": DTYPE}
        return Options(data=data, output=self.output, sampling=sampling, save_every=10**6, **fixed, **RUN, **options)

    def train(self, data: Path, sampling: Sampling, features: Features | None = None, **changes: Any) -> Tensor:
        """Gives the head's weights. Runs on the same data share their models."""
        options = self.new_run(data, sampling, **changes)
        if self._loaded[0] != data:
            self._loaded = data, UnsavedObjective(options, read_pairs(data, "none"), torch.device("cpu"), Ranks(), {})
        objective = self._loaded[1]
        objective.sampling, objective.tower.cache.features = sampling, features or self.features
        (head,) = objective.tower.parameters.values()
        head.detach().copy_(self.untrained)
        Trainer(options, objective, Ranks(), progress=False).run()
        return head.detach().clone()

    def score(
        self, head: Tensor, data: Path, sampling: Sampling, features: Features | None = None, split: str = "test"
    ) -> Result:
        def vector(path: Path) -> Tensor:
            frozen = (features or self.features)(Input(path, sampling))
            return replace(frozen, vectors=F.normalize(frozen.vectors @ head.T)).vector

        labels = read_labels(data)
        template = DEFAULT_TEMPLATE if labels.kind == "label" else "{}"
        texts = texts_of(labels.examples)
        text_vectors = self._encode_text(tuple(template.format(text) for text in texts))
        return rank(labels.kind, labels.of_split(split)[1], vector, dict(zip(texts, text_vectors, strict=True)))


def probe(vector: Callable[[Path], Tensor], data: Path, split: str, penalty: float) -> Result:
    """The usual alternative: logistic regression on frozen vectors. It knows only these classes, and no texts."""
    labels = read_labels(data)
    texts, examples = texts_of(labels.examples), labels.of_split("train")[1]
    x = torch.stack([vector(example.path) for example in examples])
    y, mean = torch.tensor([texts.index(example.text) for example in examples]), x.mean(0)
    weights = torch.zeros(len(texts), x.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy((x - mean) @ weights.T, y) + penalty / 2 * weights.square().sum()
        value.backward()
        return value.detach()

    optimizer.step(loss)
    classes = dict(zip(texts, weights.detach(), strict=True))
    return rank("label", labels.of_split(split)[1], lambda path: vector(path) - mean, classes)


def texts_of(examples: Iterable[Example]) -> list[str]:
    return list(dict.fromkeys(example.text for example in examples))


def rank(kind: str, examples: list[Example], vector: Callable[[Path], Tensor], texts: Mapping[str, Tensor]) -> Result:
    paths, names = list(dict.fromkeys(example.path for example in examples)), list(texts)
    clips, text_vectors = torch.stack(list(map(vector, paths))), torch.stack(list(texts.values()))
    matches = {(paths.index(example.path), names.index(example.text)) for example in examples}
    scores = clips @ text_vectors.T
    best_text, best_clip, hits = scores.argmax(1).tolist(), scores.argmax(0).tolist(), [[] for _ in paths]
    for clip, text in matches:
        hits[clip].append(((clip, best_text[clip]) if kind == "label" else (best_clip[text], text)) in matches)
    score = next(iter(score_vectors(kind, clips, text_vectors, matches).values()))
    return Result(score, torch.tensor([statistics.fmean(each) for each in hits]))


def summary(results: Sequence[Result]) -> dict[str, Any]:
    """The mean over the seeds of the share and of its 95% interval, which is over clips."""
    means = (round(statistics.mean(values), 4) for values in zip(*(result.score for result in results), strict=True))
    return Score(*means)._asdict() | {"seeds": [round(result.score.value, 4) for result in results]}


def difference(ours: Sequence[Result], theirs: Sequence[Result]) -> dict[str, float]:
    """Of the means over the seeds, with a 95% interval from a paired bootstrap over clips."""
    gains = torch.stack([each.hits for each in ours]).mean(0) - torch.stack([each.hits for each in theirs]).mean(0)
    draws = torch.randint(len(gains), (10_000, len(gains)), generator=torch.Generator().manual_seed(0))
    low, high = gains[draws].mean(1).quantile(torch.tensor([0.025, 0.975])).tolist()
    return Score(*(round(value, 4) for value in (gains.mean().item(), low, high)))._asdict()


def choose(candidates: Iterable[float], validate: Callable[[float], Result]) -> tuple[float, dict[str, float]]:
    shares = {candidate: validate(candidate).score.value for candidate in candidates}
    print(f"Validation: {shares}", flush=True)
    return max(shares, key=shares.__getitem__), {str(name): round(share, 4) for name, share in shares.items()}


def write_labels(path: Path, rows: Iterable[tuple[Path, str, str]], kind: str = "label") -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", kind, "split"), *rows])
    return path


def first_captions(data: Path, folder: Path) -> Path:
    """Three for each clip."""
    by_clip = groupby(read_labels(data).examples, lambda example: example.path)
    rows = [(path, each.text, "test") for path, examples in by_clip for each in islice(examples, 3)]
    return write_labels(folder / "captions.csv", rows, "caption")


def validation_split(example: Example, examples: Sequence[Example]) -> str:
    """The last third of each class of the training split is "val"."""
    same = [other for other in examples if (other.text, other.split) == (example.text, "train")]
    return "train" if 3 * same.index(example) < 2 * len(same) else "val"


def probe_results(vector: Callable[[Path], Tensor], data: Path, validation: Path) -> dict[str, Any]:
    penalty, shares = choose(PROBE_PENALTIES, lambda each: probe(vector, validation, "val", each))
    return summary([probe(vector, data, "test", penalty)]) | {"validation": shares}


def choose_rate(bench: Bench, validation: Path, sampling: Sampling) -> tuple[float, dict[str, float]]:
    def validate(rate: float) -> Result:
        return bench.score(bench.train(validation, sampling, learning_rate=rate), validation, sampling, split="val")

    return choose(LEARNING_RATES, validate)


def workouts(bench: Bench, footage: Path) -> dict[str, Any]:
    data, captions = footage / "workouts/labels.csv", first_captions(footage / "captions/labels.csv", bench.work)
    training = read_labels(data).of_split("train")[1]
    rows = ((each.path, each.text, validation_split(each, training)) for each in training)
    validation = write_labels(bench.work / "validation.csv", rows)
    rate, shares = choose_rate(bench, validation, TWO_GROUPS)

    heads = {"zero-shot": [bench.untrained]}
    runs = {"budgeted only": (QUARTER, {}), "free only": (TWO_GROUPS, {}), "toggle": (TWO_GROUPS, TOGGLE)}
    for name, (sampling, options) in runs.items():
        heads[name] = [bench.train(data, sampling, seed=seed, learning_rate=rate, **options) for seed in SEEDS]
    budgeted = sum(json.loads(line)["budgeted"] for line in (bench.output / METRICS).read_text().splitlines())

    results: dict[str, Any] = {"learning_rate": rate, "validation": shares, **TOGGLE}
    results["budgeted_share_of_last_toggle_run"] = round(budgeted / (RUN["steps"] * RUN["batch_size"]), 4)
    results["linear probe"] = probe_results(lambda p: bench.features(Input(p, TWO_GROUPS)).vector, data, validation)
    tests = {"full size": (data, TWO_GROUPS), "quarter": (data, QUARTER), "captions": (captions, TWO_GROUPS)}
    for test, how in tests.items():
        scored = {name: [bench.score(head, *how) for head in each] for name, each in heads.items()}
        pairs = ("free only", "zero-shot"), ("toggle", "free only"), ("toggle", "budgeted only")
        results[test] = {name: summary(each) for name, each in scored.items()}
        results[test] |= {f"{ours} minus {theirs}": difference(scored[ours], scored[theirs]) for ours, theirs in pairs}
        publish("retrieval-workouts", {"dtype": DTYPE, **RUN, **results})  # the captions take a while
    return results


def write_order_clips(footage: Path, folder: Path) -> dict[str, Path]:
    """Four frames of each clip, without loss. Each training clip also comes reversed, with the other label."""
    folder.mkdir(exist_ok=True)
    examples, tables = read_labels(footage / "order/labels.csv").examples, {"both": [], "forward": [], "validation": []}
    for example in examples:
        (other,) = set(texts_of(examples)) - {example.text}
        for step, label in [(1, example.text), (-1, other)][: 2 if example.split == "train" else 1]:
            if not (path := folder / f"{example.path.stem}{step:+}.mkv").exists():
                frames = [frame.pixels for frame in read_frames(example.path, Sampling(num_frames=4))]
                write_video(path, frames[::step], fps=2, codec="ffv1", pixel_format="bgr0")
            tables["both"].append((path, label, example.split))
            if step == 1:
                tables["forward"].append((path, label, example.split))
            if example.split == "train":
                tables["validation"].append((path, label, validation_split(example, examples)))
    return {name: write_labels(folder / f"{name}.csv", rows) for name, rows in tables.items()}


def order(bench: Bench, footage: Path) -> dict[str, Any]:
    # A frame that is encoded alone has one vector in any order, so these two need no more runs of the tower.
    @cache
    def frame_by_frame(source: Input) -> Embedding:
        forward = source.path.with_name(source.path.name.replace("-1", "+1"))
        frames = bench.features(Input(forward, replace(ONE_GROUP, frames_per_group=1)))
        return frames if forward == source.path else replace(frames, vectors=frames.vectors.flip(0))

    @cache
    def shuffled(source: Input) -> Embedding:
        frames = frame_by_frame(source).vectors[random.Random(source.path.name).sample(range(4), 4)].chunk(2, 1)[0]
        motion = motion_weights(torch.arange(4), torch.tensor(4)) @ frames
        return replace(bench.features(source), vectors=torch.cat([F.normalize(frames.mean(0), dim=0), motion])[None])

    tables = write_order_clips(footage, bench.work / "order")
    rate, shares = choose_rate(bench, tables["validation"], ONE_GROUP)
    variants = {
        "one group": (tables["both"], bench.features),
        "shuffled": (tables["both"], shuffled),
        "frame by frame": (tables["both"], frame_by_frame),
        "one group, no reversed clips": (tables["forward"], bench.features),
        "frame by frame, no reversed clips": (tables["forward"], frame_by_frame),
    }
    results: dict[str, Any] = {"learning_rate": rate, "validation": shares}
    results["zero-shot"] = summary([bench.score(bench.untrained, tables["both"], ONE_GROUP)])
    for name, (data, features) in variants.items():
        heads = [bench.train(data, ONE_GROUP, features, seed=seed, learning_rate=rate) for seed in SEEDS]
        results[name] = summary([bench.score(head, data, ONE_GROUP, features) for head in heads])

    def last_minus_first(path: Path) -> Tensor:
        first, *_, last = frame_by_frame(Input(path, ONE_GROUP)).vectors
        return last - first

    results["linear probe"] = probe_results(last_minus_first, tables["both"], tables["validation"])

    # A saved folder, as a user would score it: on the original files, and with no method given.
    train(bench.new_run(tables["both"], ONE_GROUP, learning_rate=rate))
    encoder, sampling = Encoder.from_pretrained(bench.output, dtype=DTYPE), Sampling(num_frames=4, max_patches=100)
    (method,) = evaluate(footage / "order/labels.csv", encoder, sampling, baselines=False).methods
    return results | {"seed 0 through evaluate": method.scores["top-1"]._asdict()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("footage", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench((arguments.work or Path(scratch)).resolve())
        for part in (order, workouts):
            if part.__name__ in arguments.parts or not arguments.parts:
                publish(f"retrieval-{part.__name__}", {"dtype": DTYPE, **RUN, **part(bench, arguments.footage)})
