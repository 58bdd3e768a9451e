"""What an index's defaults lose, against every frame encoded exactly. About 30 minutes on two cores.

The defaults are SigLIP 2, scaled by the decoder, with a row for each frame that changed. The first three parts run
them in float32, `int8` runs them in int8, and `more_needles` in both.
FOOTAGE holds actions/, captions/ and workouts/, each with a labels.csv, and videos in still/. docs/quality.md says
where they come from.

Usage: python benchmarks/quality.py FOOTAGE [labelled] [still] [needles] [int8] [more_needles]
"""

import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from material import THINGS, photo, write_video
from measuring import SIGLIP2, publish
from moonvit3d import Embedding, Encoder, Sampling, read_frames
from moonvit3d.evaluation import read_labels, score_vectors
from moonvit3d.inference.jobs import search_job
from moonvit3d.inference.pipeline import embed_each
from moonvit3d.sampling import search_sampling

WORDINGS = ("{}", "a video of {}", "a photo of {}")
NEEDLE_AREAS, HAYSTACK_FRAMES = (1, 0.1, 0.025), 32
SETS = ("actions", "captions", "workouts")


@cache
def encoder(quantize: str | None = None) -> Encoder:
    return Encoder.from_pretrained(SIGLIP2, device="cpu", quantize=quantize)


def by_default(paths: list[Path], quantize: str | None = None, sampling: Sampling | None = None) -> list[Embedding]:
    model = encoder(quantize).model
    jobs = [search_job(path, search_sampling(sampling, model.config), model.config) for path in paths]
    return [result.embedding for result in embed_each(model, jobs)]


def every_frame(paths: list[Path]) -> list[Embedding]:
    return encoder().encode(paths, Sampling(frames_per_group=1), tokens=False)


def cosines_to_rows(exact: Embedding, rows: Embedding) -> torch.Tensor:
    """Of each frame's exact vector and the row that stands for it."""
    standing_in = torch.searchsorted(rows.start_seconds, exact.start_seconds, right=True) - 1
    return torch.linalg.vecdot(exact.vectors, rows.vectors[standing_in])


def exact_vectors(paths: list[Path]) -> dict[str, torch.Tensor]:
    exact = every_frame(paths)
    return {
        "default": torch.stack([each.vector for each in by_default(paths)]),
        "every frame": torch.stack([each.vector for each in exact]),
        "half of the frames": F.normalize(torch.stack([each.vectors[::2].mean(0) for each in exact])),
    }


def labelled(folder: Path, vectors_by_method: Callable[[list[Path]], dict] = exact_vectors) -> dict[str, Any]:
    results = {}
    for name in SETS:
        labels = read_labels(folder / name / "labels.csv")
        examples = labels.of_split(None)[1]
        paths, texts = (list(dict.fromkeys(getattr(each, field) for each in examples)) for field in ("path", "text"))
        matches = [(paths.index(each.path), texts.index(each.text)) for each in examples]
        vectors, results[name] = vectors_by_method(paths), {"clips": len(paths)}
        for wording in WORDINGS:
            queries = encoder().encode_text(texts, template=wording)
            scores = {method: score_vectors(labels.kind, each, queries, matches) for method, each in vectors.items()}
            results[name][wording] = {method: str(next(iter(each.values()))) for method, each in scores.items()}
    return results


def still(folder: Path) -> dict[str, Any]:
    paths, results = sorted((folder / "still").glob("*.mp4")), {}
    for path, exact, rows in zip(paths, every_frame(paths), by_default(paths), strict=True):
        cosines = cosines_to_rows(exact, rows)
        results[path.stem] = {"frames": len(cosines), "rows": len(rows.vectors)}
        results[path.stem]["cosine"] = {"mean": cosines.mean().item(), "min": cosines.min().item()}
    return results


def hide_photos(haystack: Path, area: float, path: Path, seed: str = "") -> list[float]:
    """Writes the video with each of eight photos in one frame, and gives their times."""
    rng = random.Random(f"{haystack.name} {area}{seed}")
    frames = [Image.fromarray(each.pixels) for each in read_frames(haystack, Sampling(end_seconds=HAYSTACK_FRAMES / 2))]
    places = rng.sample(range(len(frames)), len(THINGS))
    for place, file in zip(places, THINGS.values(), strict=True):
        size = [round(side * area**0.5) for side in frames[place].size]
        corner = [rng.randint(0, whole - part) for whole, part in zip(frames[place].size, size, strict=True)]
        frames[place].paste(ImageOps.fit(photo(file), size), corner)
    write_video(path, map(np.asarray, frames), fps=2, options={"preset": "veryfast"})
    return [place / 2 for place in places]


def count_needles(folder: Path, area: float, methods: dict[str, Callable], seeds: Sequence[str] = ("",)) -> dict:
    """A needle is found if it is the first hit for its name."""
    haystacks = list(product(sorted((folder / "still").glob("*.mp4")), seeds))
    found: dict[str, Any] = {"hidden": len(haystacks) * len(THINGS)}
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch) / f"{number}.mp4" for number in range(len(haystacks))]
        times = [hide_photos(video, area, path, seed) for (video, seed), path in zip(haystacks, paths, strict=True)]
        for method, encode in methods.items():
            videos, found[method] = encode(paths), {}
            for wording in WORDINGS:
                queries = encoder().encode_text(list(THINGS), template=wording)
                best = torch.stack([each.start_seconds[(each.vectors @ queries.T).argmax(0)] for each in videos])
                found[method][wording] = int((best == torch.tensor(times)).sum())
    return found


def needles(folder: Path, methods: dict[str, Callable] | None = None) -> dict[str, Any]:
    methods = methods or {"default": by_default, "every frame": every_frame}
    return {f"{area} of the frame": count_needles(folder, area, methods) for area in NEEDLE_AREAS}


def more_needles(folder: Path) -> dict[str, Any]:
    """The smallest needles, where near ties are common, in three further placements."""
    methods = {"float32": by_default, "int8": partial(by_default, quantize="int8")}
    return count_needles(folder, min(NEEDLE_AREAS), methods, seeds=("a", "b", "c"))


def int8(folder: Path) -> dict[str, Any]:
    """The scores stand beside the "default" ones of `labelled` and `needles`. Cosines are to the rows in float32."""
    quantized = partial(by_default, quantize="int8")
    clips = [path for name in SETS for path in sorted((folder / name).glob("*.mp4"))[::4]]
    samples = [(clips, Sampling(num_frames=1)), (sorted((folder / "still").glob("*.mp4")), Sampling(num_frames=10))]
    exact, rounded = (
        torch.cat([each.vectors for paths, sampling in samples for each in by_default(paths, quantize, sampling)])
        for quantize in (None, "int8")
    )
    cosines = torch.linalg.vecdot(exact, rounded)
    return {
        "encoder": repr(encoder("int8")),
        "cosine": {"frames": len(cosines), "mean": cosines.mean().item(), "min": cosines.min().item()},
        "needles": needles(folder, {"default": quantized}),
        "labelled": labelled(
            folder, lambda paths: {"default": torch.stack([each.vector for each in quantized(paths)])}
        ),
    }


if __name__ == "__main__":
    for part in (still, needles, labelled, int8, more_needles):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            results = {"encoder": repr(encoder()), **part(Path(sys.argv[1]))}
            publish(f"quality-{part.__name__}", results, per_cpu=part in (int8, more_needles))
